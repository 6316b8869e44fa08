"""How Potluck speaks to its user: errors that name the fix, and one-line notes."""

import os
import sys
from types import FrameType, TracebackType

_PACKAGE = sys.modules["potluck"].__path__[0] + os.sep
_LIBRARIES = (
    _PACKAGE,
    os.path.dirname(os.__file__) + os.sep,
    "<frozen ",
    "<string>",
)
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


class PotluckError(RuntimeError):
    """A request that cannot be honoured. The message names the cause and the fix."""


class SettingError(PotluckError, ValueError):
    """A setting or an argument with a value that is not allowed."""


class PeerLostError(PotluckError):
    """Another rank went away. Its own failure is the cause, so this is shown only as a last resort."""


class PoolEndedError(PeerLostError):
    """The launcher has cut this rank off from the others."""

    def __init__(self) -> None:
        super().__init__("the pool has ended.")


def say(message: str) -> None:
    """Print one note. Standard output is left to the user's script."""
    sys.stderr.write(f"potluck: {message}\n")
    sys.stderr.flush()


def printable(text: object, limit: int = 2000) -> str:
    """Another machine's words, made safe for this one's terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text)[:limit])


class Notes:
    """Says each distinct note once, and only in the process that speaks for its machine."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._said: set[str] = set()

    def once(self, message: str) -> None:
        if self._speaks and message not in self._said:
            self._said.add(message)
            say(message)


def is_users_file(path: str) -> bool:
    return not path.startswith(_LIBRARIES) and not any(part in path for part in _INSTALLED)


def users_line(frame: FrameType | None) -> str:
    """`file:line` of the innermost frame, from `frame` outwards, that is the user's own code."""
    while frame is not None:
        if is_users_file(frame.f_code.co_filename):
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def as_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def as_time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def advice_on(error: BaseException) -> str | None:
    """What to change, for a failure whose own message does not say."""
    if isinstance(error, RuntimeError) and "mixed torch.Tensor and DTensor" in str(error):
        return (
            "a sharded weight was used outside its own block's forward. Under shard, call the prepared model itself, "
            "not its parts or other methods; or use --strategy split, which allows that."
        )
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
