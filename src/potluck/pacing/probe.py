"""Times the link between the ranks."""

import time
from typing import NamedTuple

from potluck.group import Group

_FIRST_BYTES, _MOST_BYTES, _ENOUGH_SECONDS = 1 << 16, 1 << 24, 0.3


class LinkSpeed(NamedTuple):
    #: Seconds in which every rank gets a short message from every other: half a round trip between two.
    delay: float
    #: The size of message that every rank can get to every other in a second.
    rate: float

    def seconds_for(self, size: float) -> float:
        return self.delay + size / self.rate

    def star_rate(self, ranks: int) -> float:
        """Between the host and each other rank, when the host need not pass on everyone's message."""
        return self.rate * (ranks - 1)


def probe_link(group: Group, largest: int) -> LinkSpeed:
    """The same answer on every rank. It sends no message larger than `largest`, give or take."""
    group.meet("measuring the link")
    delay = min(_time_rounds(group, 1, 2) for _ in range(2))
    size = _FIRST_BYTES
    while True:
        seconds = max(_time_rounds(group, size, 1) - delay, 1e-5)
        # Only the longest counts, since a link may let a short burst through at any speed.
        if size >= min(largest, _MOST_BYTES) or seconds >= _ENOUGH_SECONDS * (1 if size > _FIRST_BYTES else 4):
            return LinkSpeed(delay, size / seconds)
        size *= 4 if seconds < _ENOUGH_SECONDS / 2 else 2


def _time_rounds(group: Group, size: int, rounds: int) -> float:
    """The ranks' mean, since one that starts late finishes sooner by as much as the other finishes later."""
    message, started = bytes(size), time.perf_counter()
    for _ in range(rounds):
        group.post(message, same_size=True).wait()
    times = group.meet_json("measuring the link", (time.perf_counter() - started) / rounds)
    return float(sum(sorted(times)) / len(times))
