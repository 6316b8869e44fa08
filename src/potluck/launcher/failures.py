"""The ways in which a launcher's run can end badly."""

import contextlib
import signal
from collections.abc import Iterator

from potluck.utils import log
from potluck.utils.errors import PotluckError, SettingError


class RunFailedError(PotluckError):
    def __init__(self, message: str, status: int = 1, culprit: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        #: The rank whose model or data is not rank 0's, if that is the cause.
        self.culprit = culprit


class RunStoppedError(RunFailedError):
    """The user asked for it, so it is no error to report and no reason to restart."""

    @classmethod
    def by(cls, signal_number: int) -> "RunStoppedError":
        return cls("interrupted." if signal_number == signal.SIGINT else "terminated.", 128 + signal_number)


class RestartError(RunFailedError):
    """A pool's workers have ended so that they can start again with other members."""

    def __init__(self) -> None:
        super().__init__("the pool's members changed.")


@contextlib.contextmanager
def logging_failure() -> Iterator[None]:
    """Around a whole run. One that fails leaves a log, unless it was stopped or never got past its settings."""
    log.start_history()
    try:
        yield
    except (RunStoppedError, SettingError):
        raise
    except PotluckError as failure:
        log.leave_log(failure)
        raise
