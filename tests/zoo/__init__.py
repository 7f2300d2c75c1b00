"""Real third-party libraries, each stopped, restored and compared bit for bit with a run that never stopped.

`harness.py` holds the check, and `tables.py` every exception to it. Each `test_*.py` lists one family of members.
Members marked `quick` run by default, and `pytest -m slow` runs the rest.
"""
