"""How long a round of local sync lasts, and how far the ranks may be apart.

Every rank runs this on the same reports, and reaches the same answers.
"""

from collections.abc import Sequence
from typing import NamedTuple

from potluck.parallel.balancing.forecast import ROUND_STEPS
from potluck.parallel.balancing.probe import LinkSpeed

#: A roomy link shortens a round to this many steps, to stay near exact. Costly coding may stretch it to that many.
_LEAST_ROUND_STEPS, _MOST_ROUND_STEPS = 2, 64
#: A rank may run this far ahead of the slowest, which evens out stalls and long batches.
_LEAD_SECONDS, _LEAST_LEAD, _MOST_LEAD = 3.0, 8, 256
_SMOOTHING, _FIRST_STEPS = 0.1, 3
#: Short steps share a header exchange, which costs up to a millisecond. A header holds this many steps' reports.
_EXCHANGE_SECONDS, _MOST_STEPS_PER_EXCHANGE, _SINGLE_STEPS = 0.35, 6, 120


class Report(NamedTuple):
    """What a rank says of itself with each step."""

    #: Seconds that it worked on its last step; 0 if unknown.
    step: float
    #: The seconds that a round must last for its coding.
    shortest_round: float
    #: It wants all ranks to stop at one step; and it knows that some rank does.
    asks_to_stop: bool
    is_ready_to_stop: bool


class SyncSchedule:
    def __init__(self, link: LinkSpeed) -> None:
        #: The slowest rank's seconds a step; 0 until it is known.
        self.step = 0.0
        self._delay = link.delay
        self._reports_seen = 0
        self._first_steps: list[float] = []
        self._shortest_round = 0.0

    def update(self, reports: Sequence[Report]) -> None:
        self._shortest_round = max(report.shortest_round for report in reports)
        if not all(report.step for report in reports):
            return
        # A step that seems too long floods the link. So the slow first ones are left out, and a stall is capped.
        seconds = max(report.step for report in reports)
        if self.step:
            self._reports_seen += 1
            self.step += max(_SMOOTHING, 1 / (1 + self._reports_seen)) * (min(seconds, 3 * self.step) - self.step)
        else:
            self._first_steps.append(seconds)
            self.step = min(self._first_steps) if len(self._first_steps) >= _FIRST_STEPS else 0.0

    def round_seconds(self, for_link: float) -> float:
        """At least a few round trips, since a stack has only one turn under way."""
        for_coding = min(self._shortest_round, _MOST_ROUND_STEPS * self.step)
        for_link = min(for_link, ROUND_STEPS * self.step)
        return max(_LEAST_ROUND_STEPS * self.step, for_link, for_coding, 6 * self._delay)

    def steps_per_exchange(self, steps: int) -> int:
        """One at first, when shares and `auto` need each step's timings soon."""
        if steps < _SINGLE_STEPS or not self.step:
            return 1
        return min(max(int(_EXCHANGE_SECONDS / self.step), 1), _MOST_STEPS_PER_EXCHANGE)

    def lead(self, steps: int) -> int:
        """Steps until a step's headers are waited for. Few at first, when shares and `auto` need the timings."""
        wanted = int((_LEAD_SECONDS + self._delay) / self.step) if self.step else 0
        trip = int(2 * self._delay / self.step) if self.step else 0
        return min(max(wanted, _LEAST_LEAD), 2 + trip + steps // 4, _MOST_LEAD)
