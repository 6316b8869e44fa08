"""Moves a little work from a rank that has fallen behind under local sync, until it has caught up.

There the ranks wait for each other's total time, not for each step. `Balancer` goes by typical steps and whole samples,
so it misses a small lasting difference, or the rare long texts that sorted batches always give to one rank.
"""

from collections.abc import Sequence
from math import ceil, fsum

from potluck.parallel.balancing.timing import StepTiming

#: The part of the smaller share that moves. A share under that many samples cannot move so finely.
_MOVED, _LEAST_SAMPLES = 1 / 16, 8
#: Timings arrive some steps late, so a move goes on for too long. A lag under a step, or these seconds, is left alone.
_LEAST_LAG_SECONDS = 0.5
#: A lag cannot grow beyond about this many times the least, because the other ranks then wait.
_MOST_LAG = 6
_SMOOTHING = 0.05


class LagCorrector:
    def __init__(self, ranks: int) -> None:
        #: Each rank's seconds behind the one that is furthest ahead.
        self._lags = [0.0] * ranks
        self._step = 0.0

    def update(self, timings: Sequence[StepTiming], usual: tuple[float, ...]) -> tuple[float, ...]:
        """The proportions for the next steps."""
        working = [rank for rank, part in enumerate(usual) if part]
        seconds = max(timings[rank].busy for rank in working)
        self._step += (_SMOOTHING if self._step else 1) * (seconds - self._step)
        least = max(_LEAST_LAG_SECONDS, self._step)
        totals = {rank: self._lags[rank] + timings[rank].busy for rank in working}
        ahead, behind = min(working, key=totals.__getitem__), max(working, key=totals.__getitem__)
        self._lags = [
            min(totals.get(rank, totals[ahead]) - totals[ahead], _MOST_LAG * least) for rank in range(len(usual))
        ]
        smaller, samples = min(usual[ahead], usual[behind]), timings[ahead].total / fsum(usual)
        moved = _MOVED * smaller
        fits = ceil((usual[ahead] + moved) * samples) <= timings[ahead].limit
        if self._lags[behind] < least or round(smaller * samples) < _LEAST_SAMPLES or not fits:
            return usual
        return tuple(part + moved * ((rank == ahead) - (rank == behind)) for rank, part in enumerate(usual))
