"""How much local sync sends with each step, and how many steps later that is merged.

Every rank runs this on the same reports, and reaches the same answers.
"""

from collections.abc import Sequence
from typing import NamedTuple

from potluck.pacing.laps import Lap
from potluck.pacing.probe import LinkSpeed

#: The part of the link, and of a step's time, that exchanging may take.
_LINK_USE, _CODING_USE = 0.7, 0.03
#: Exchanging more often than this only costs the CPU, unless the replicas drift too far.
_SHORTEST_INTERVAL = 8
#: A replica's change may be this large, against the weights' norm, before the interval shrinks at the cost of waiting.
MOST_DRIFT = 0.1
FIRST_INTERVAL = 64.0
_SMOOTHING = 0.1


class Report(NamedTuple):
    """What a rank says of itself with each step."""

    #: All that it has trained on under local sync.
    samples: float
    #: The interval in steps at which it would drift as far as is allowed.
    longest_interval: float
    #: Seconds since its last report that it waited for changes to arrive.
    stalled: float
    #: Seconds that it spends on each byte sent.
    coding: float


class Cadence:
    def __init__(self, link: LinkSpeed) -> None:
        self._link = link
        self._rate = link.rate
        self._step = 0.0
        self._laps = 0
        self._stalled: list[float] = []
        self._coding = 0.0
        self._longest = FIRST_INTERVAL

    def hear(self, laps: Sequence[Lap], reports: Sequence[Report]) -> None:
        self._longest = min(report.longest_interval for report in reports)
        self._coding = max(report.coding for report in reports)
        if all(lap.total for lap in laps):
            self._laps += 1
            # Capped, so that a step with an evaluation in it does not flood the link.
            seconds = min(max(lap.busy for lap in laps), 3 * self._step or float("inf"))
            self._step += max(_SMOOTHING, 1 / self._laps) * (seconds - self._step)
        before = self._stalled or [0.0] * len(reports)
        self._stalled = [old + _SMOOTHING * (new.stalled - old) for old, new in zip(before, reports, strict=True)]
        # When even the slowest rank waits, the link is the cause.
        is_congested = min(self._stalled) > 0.02 * self._step
        self._rate = min(max(self._rate * (0.98 if is_congested else 1.01), self._link.rate / 16), self._link.rate)

    def bytes_a_step(self, total: int) -> float:
        return min(max(min(self._hidden(), total / _SHORTEST_INTERVAL), total / self._longest), total / 2)

    def is_held_back_by_drift(self, total: int) -> bool:
        return self._longest < FIRST_INTERVAL and self._laps > 0 and total / self._longest > 1.5 * self._hidden()

    def interval(self, total: int) -> float:
        return total / self.bytes_a_step(total) if total else 1.0

    def delay(self, total: int) -> int:
        """Enough for the trip, and with a long interval some more, which evens out short and long steps."""
        trip = round(self._link.delay / self._step) if self._step else 0
        interval = self.interval(total)
        slack = min(int(max(interval / 6, (interval - 12) / 1.5)), 12)
        return min(2 + trip + slack, 256)

    def _hidden(self) -> float:
        """Bytes a step that keep nobody waiting."""
        return self._step * min(_LINK_USE * self._rate, _CODING_USE / max(self._coding, 1e-12))
