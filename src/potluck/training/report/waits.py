"""Notices when `run.mean` holds training up."""

import time

from potluck.utils.log import Notes

_TOO_MUCH, _LEAST_SECONDS, _LEAST_CALLS = 0.05, 1.0, 5


class MeanWaits:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._since: float | None = None
        self._waited, self._calls, self._has_spoken = 0.0, 0, False

    def add(self, waited: float) -> None:
        """For each call inside a training loop. The first only starts the clock."""
        if self._since is None:
            self._since = time.perf_counter()
            return
        self._waited, self._calls = self._waited + waited, self._calls + 1
        part = self._waited / (time.perf_counter() - self._since)
        if part > _TOO_MUCH and self._waited > _LEAST_SECONDS and self._calls >= _LEAST_CALLS and not self._has_spoken:
            self._has_spoken = True
            self._notes.once(
                f"run.mean waits for the other ranks, which has taken {part:.0%} of the time. Call it less often, or "
                "log with run.log({'loss': loss}, mean=True), which does not wait."
            )
