"""Runs first in each process that a test starts."""

import atexit
import gc
import sys

import fork_client

fork_client.hand_over()
# Collecting garbage is 40% of what importing torch and exiting cost.
gc.set_threshold(200_000)
# Triton lists each of its objects that is left at the end.
atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())
