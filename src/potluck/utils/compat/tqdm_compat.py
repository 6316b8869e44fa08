"""tqdm's private names."""

import sys


def has_visible_bar() -> bool:
    """It does not import tqdm."""
    bars = getattr(getattr(sys.modules.get("tqdm"), "tqdm", None), "_instances", ())
    return any(not getattr(bar, "disable", True) for bar in bars)
