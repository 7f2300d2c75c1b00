"""Publisher and Subscriber."""
