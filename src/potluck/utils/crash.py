"""A script that has failed: whether it has, and what to advise."""

import sys
from types import TracebackType

from potluck.utils.log import say


def has_crashed() -> bool:
    """Exit handlers ask this, since a rank that failed must not wait for the others."""
    return getattr(sys, "last_value", None) is not None


def record_crash(error: BaseException) -> None:
    """For an exception that a worker catches. Python records an uncaught one in the same place."""
    sys.last_value = error


def advice_on(error: BaseException) -> str | None:
    """What to change, for a failure whose own message does not say."""
    if isinstance(error, RuntimeError) and "mixed torch.Tensor and DTensor" in str(error):
        return (
            "a sharded weight was used outside its own block's forward. Under shard, call the prepared model itself, "
            "not its parts or other methods. For an average of the weights, copy the model before run.prepare, and "
            "prepare both."
        )
    if isinstance(error, AssertionError) and "No inf checks were recorded" in str(error):
        return "Potluck holds the gradients back until a step ends. Remove the GradScaler, and use --precision fp16."
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    is_torchs = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    if not is_torchs and not isinstance(error, MemoryError):
        return None
    return (
        "out of memory. Halve the loader's batch_size and double --accumulate, which keeps a step's size; or use "
        "--micro-batches, --activation-checkpointing, --precision auto, or more devices with --strategy auto. "
        "`potluck plan` says what fits."
    )


def advise_on_uncaught_errors() -> None:
    """Under a launcher, the worker does this itself."""
    earlier = sys.excepthook

    def advise(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier(kind, error, trace)
        if advice := advice_on(error):
            say(advice)

    if getattr(earlier, "__module__", None) != __name__:
        sys.excepthook = advise
