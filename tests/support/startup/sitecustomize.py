"""Runs first in each process that a test starts. Collecting garbage is 40% of what importing torch and exiting cost."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
