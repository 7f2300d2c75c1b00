"""Moves all bytes between memory and files, whatever the format and the device."""
