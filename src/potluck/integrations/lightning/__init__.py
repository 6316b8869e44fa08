"""A Lightning strategy. Lightning comes under two names, whose classes do not mix, so `pl` is the script's one."""

import importlib.util
import sys
from typing import Any

from potluck.utils.optional import require


def _name() -> str:
    is_old_name = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    has_only_old = importlib.util.find_spec("lightning") is None and importlib.util.find_spec("pytorch_lightning")
    return "pytorch_lightning" if is_old_name or has_only_old else "lightning.pytorch"


pl: Any = require(_name(), "potluck.lightning", "lightning")
