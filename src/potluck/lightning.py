"""Lightning on Potluck's devices and pools: `Trainer(strategy=PotluckStrategy())`."""

from potluck.integrations.lightning.strategy import PotluckStrategy

__all__ = ["PotluckStrategy"]
