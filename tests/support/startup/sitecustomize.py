"""Runs first in each process that a test starts."""

import atexit
import gc

import fork_client

fork_client.hand_over()
# Collecting garbage is 40% of what importing torch and exiting cost.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
