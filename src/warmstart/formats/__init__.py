"""File formats. A reader turns untrusted bytes into a checked index; the engine moves the data."""
