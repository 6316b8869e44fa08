"""In place of `accelerate.tracking`."""

from potluck.integrations.accelerate.absent import lookup_for
from potluck.integrations.accelerate.trackers import GeneralTracker, on_main_process

__all__ = ["GeneralTracker", "on_main_process"]
__getattr__ = lookup_for(__name__)
