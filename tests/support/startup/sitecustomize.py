"""Python runs this first in each process that a test starts, since conftest.py puts this folder on their path.

The collector stays on, but runs less often. At its usual pace, it takes a quarter of the time of importing torch.
"""

import atexit
import gc

import gloo_threads

gc.set_threshold(100_000)
atexit.register(gloo_threads.wait)
