"""Potluck's messages, on the standard `potluck` logger.

Notes have the level INFO, and diagnostics DEBUG. The latest of both are also kept whatever the level, so that a run
that fails can leave a log.
"""

import logging
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable

from potluck.utils.text import printable

logger = logging.getLogger("potluck")
_FORMATTER = logging.Formatter("%(asctime)s.%(msecs)03d %(message)s", "%H:%M:%S")
_history: deque[str] = deque(maxlen=5000)
#: Takes each line for the log. A worker sends its lines to its launcher instead.
keep: Callable[[str], None] = _history.append
#: What a worker's diagnostics begin with.
prefix = ""


class _Console(logging.Handler):
    """Standard output is left to the script. `sys.stderr` is looked up each time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        text = _FORMATTER.format(record) if record.levelno == logging.DEBUG else record.getMessage()
        sys.stderr.write(f"potluck: {text}\n")
        sys.stderr.flush()


class _AsDiagnostics(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f" ({record.exc_info[1]!r})" if record.exc_info else ""
        debug(f"{record.name}: {printable(record.getMessage() + cause, 300)}")


logger.addHandler(_Console())
# A script's own handlers on the root logger would print every note a second time.
logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def say(message: str) -> None:
    """Print one note."""
    _log(logging.INFO, message)


def debug(message: str) -> None:
    """Log a diagnostic, which `--verbose` shows. It must hold no secret, such as an invite or a room's name."""
    _log(logging.DEBUG, prefix + message)


def _log(level: int, message: str) -> None:
    record = logger.makeRecord(logger.name, level, "", 0, message, (), None)
    keep(_FORMATTER.format(record))
    # Not `logger.log`: `dictConfig` and `logging.disable` switch off loggers that a script never meant to silence.
    if level >= logger.level:
        logger.callHandlers(record)


def is_verbose() -> bool:
    return logger.level <= logging.DEBUG


def set_verbose(wanted: bool = True) -> None:
    if wanted:
        logger.setLevel(logging.DEBUG)


def library_logger(name: str) -> logging.Logger:
    """For another library to log to. Its records become diagnostics; its own DEBUG ones would show the traffic."""
    own = logging.Logger(name, logging.INFO)
    own.addHandler(_AsDiagnostics())
    return own


def start_history() -> None:
    """A notebook makes several runs in one process."""
    _history.clear()


def leave_log(failure: BaseException) -> None:
    """Write the kept lines to a file that only this user can read, and say where it is. With none, do nothing."""
    if not _history:
        return
    lines = [*_history, f"error: {failure}"]
    name = time.strftime("potluck-%Y%m%d-%H%M%S-")
    try:
        with tempfile.NamedTemporaryFile(
            "w", prefix=name, suffix=".log", delete=False, encoding="utf-8", errors="replace"
        ) as file:
            file.writelines(f"{line}\n" for line in lines)
    except OSError:
        # The failure itself matters more, and a full disk may be its cause.
        return
    say(f"this run's log is {file.name}")


class Notes:
    """Says each distinct note once, and only in the process that speaks for its machine."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._said: set[str] = set()
        #: Kept on every rank, for `potluck check`.
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        """A note that the result may not be the plain script's."""
        if message not in self.warnings:
            self.warnings.append(message)
            self.once(message)

    def once(self, message: str) -> None:
        if self._speaks and message not in self._said:
            self._said.add(message)
            say(message)
