"""After a collective, one of gloo's threads enters Python to free its tensors.

A child that is forked just then hangs (CPython gh-112275), and a process that is exiting aborts.
"""

import os
import sys
import time


def wait():
    if "torch.distributed" in sys.modules and os.path.isdir("/proc/self/task"):
        for thread in os.listdir("/proc/self/task"):
            while _is_at_work(thread):
                time.sleep(0.001)


def _is_at_work(thread):
    try:
        with open(f"/proc/self/task/{thread}/stat", "rb") as status:
            return b"gloo_runloop) R" in status.read()
    except OSError:  # it has ended
        return False
