"""How long a pool's host keeps a machine waiting, so that one which comes and goes cannot stall the others."""

import time
from collections import Counter

from potluck.distributed.pool.channel import SILENCE_SECONDS

_FACTOR, _LONGEST_SECONDS = 4, 600.0


class Backoff:
    def __init__(self, first_seconds: float) -> None:
        self._first_seconds = first_seconds
        self._faults: Counter[str] = Counter()
        self._latest: dict[str, float] = {}

    def count(self, machine: str) -> None:
        now = time.monotonic()
        if now - self._latest.get(machine, now) > 3 * _LONGEST_SECONDS:
            del self._faults[machine]
        self._faults[machine] += 1
        self._latest[machine] = now

    def seconds_for(self, machine: str) -> float:
        faults = min(self._faults[machine], 10)
        return min(self._first_seconds * float(_FACTOR) ** (faults - 1), _LONGEST_SECONDS) if faults else 0.0


def after_a_loss() -> Backoff:
    return Backoff(SILENCE_SECONDS / 2)


def after_slowing_the_run() -> Backoff:
    return Backoff(SILENCE_SECONDS * 2)
