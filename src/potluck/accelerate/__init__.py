"""Accelerate's interface on Potluck: in a script's imports, write `potluck.accelerate` for `accelerate`.

The names in `state` and `utils` are here too.
"""

from potluck.accelerate import data_loader, logging, state, tracking, utils
from potluck.accelerate.state import *  # noqa: F403
from potluck.accelerate.utils import *  # noqa: F403
from potluck.integrations.accelerate.absent import lookup_for
from potluck.integrations.accelerate.accelerator import Accelerator
from potluck.integrations.accelerate.helpers import notebook_launcher
from potluck.integrations.accelerate.skipping import skip_first_batches

__all__ = [
    "Accelerator",
    "data_loader",
    "logging",
    "notebook_launcher",
    "skip_first_batches",
    "state",
    "tracking",
    "utils",
]
__all__ += state.__all__
__all__ += utils.__all__
__getattr__ = lookup_for(__name__)
