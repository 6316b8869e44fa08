"""Train one ordinary PyTorch loop on whatever hardware you have.

The public names are those in `__all__`. So are `potluck.accelerate`, `potluck.transformers`, `potluck.lightning` and
`potluck.keras`, with theirs. Every other submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from potluck.utils.errors import PotluckError
from potluck.utils.version import VERSION

if TYPE_CHECKING:
    from potluck.integrations.notebook import host, join, launch
    from potluck.parallel.memory.loss import linear_cross_entropy
    from potluck.training.run import Run

__all__ = ["PotluckError", "Run", "host", "join", "launch", "linear_cross_entropy"]
__version__ = VERSION

_HOMES = {"Run": "training.run", "linear_cross_entropy": "parallel.memory.loss"}
_HOMES |= dict.fromkeys(("host", "join", "launch"), "integrations.notebook")


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line and the relay start without torch.
    if name in _HOMES:
        return getattr(importlib.import_module(f"potluck.{_HOMES[name]}"), name)
    if name in ("accelerate", "keras", "lightning", "transformers"):
        return importlib.import_module(f"potluck.{name}")
    raise AttributeError(f"module 'potluck' has no attribute {name!r}")
