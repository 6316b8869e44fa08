"""Train one ordinary PyTorch loop on whatever hardware you have.

The public names are those in `__all__`. So are `potluck.accelerate`, `potluck.transformers`, `potluck.lightning` and
`potluck.keras`, with theirs. Every other submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from potluck.errors import PotluckError

if TYPE_CHECKING:
    from potluck.integrations.notebook import host, join, launch
    from potluck.run import Run
    from potluck.savers.loss import linear_cross_entropy

__all__ = ["PotluckError", "Run", "host", "join", "launch", "linear_cross_entropy"]
__version__ = "0.1.0"

_HOMES = {"Run": "run", "linear_cross_entropy": "savers.loss"}
_HOMES |= dict.fromkeys(("host", "join", "launch"), "integrations.notebook")


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line and the relay start without torch.
    if name in _HOMES:
        return getattr(importlib.import_module(f"potluck.{_HOMES[name]}"), name)
    if name in ("accelerate", "keras", "lightning", "transformers"):
        return importlib.import_module(f"potluck.{name}")
    raise AttributeError(f"module 'potluck' has no attribute {name!r}")
