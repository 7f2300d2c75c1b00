"""Keeps the processes that work for a job alive through the signals that tell it to save and stop."""
