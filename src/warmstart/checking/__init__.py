"""`warmstart check`: starts a script twice unbroken and once resumed, and compares what it computes.

`check.py` has the course of a check. `startup.py` is where its part inside the script's processes begins.
"""
