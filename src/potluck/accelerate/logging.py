"""In place of `accelerate.logging`."""

from potluck.integrations.accelerate.absent import lookup_for
from potluck.integrations.accelerate.helpers import get_logger

__all__ = ["get_logger"]
__getattr__ = lookup_for(__name__)
