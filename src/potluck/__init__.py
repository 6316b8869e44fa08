"""Train one ordinary PyTorch loop on whatever hardware you have.

The public names are those in `__all__`. Every submodule is private.
"""

from typing import TYPE_CHECKING, Any

from potluck.errors import PotluckError

if TYPE_CHECKING:
    from potluck.run import Run
    from potluck.savers.loss import linear_cross_entropy

__all__ = ["PotluckError", "Run", "linear_cross_entropy"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line and the relay start without torch.
    if name == "Run":
        from potluck.run import Run

        return Run
    if name == "linear_cross_entropy":
        from potluck.savers.loss import linear_cross_entropy

        return linear_cross_entropy
    raise AttributeError(f"module 'potluck' has no attribute {name!r}")
