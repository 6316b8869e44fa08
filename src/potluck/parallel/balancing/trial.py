"""Finds how much of a step does not shrink with the share, which equal shares cannot show.

For a few steps, the ranks take turns at a larger and a smaller share. Under local sync nobody waits for that.
"""

import itertools
from collections.abc import Sequence
from math import fsum
from statistics import median

from potluck.parallel.balancing.balance import typical
from potluck.parallel.balancing.timing import StepTiming

_TILT, _LEAST_SAMPLES = 0.25, 4
_SWINGS, _MOST_STEPS = 8, 48


class ShareTrial:
    def __init__(self, proportions: tuple[float, ...]) -> None:
        self._usual = proportions
        self._steps: list[Sequence[StepTiming]] = []
        self._swings = 0
        # Two steps each way: the loader cuts batches ahead, so an accumulated step may hold some of both.
        self._tilts = itertools.cycle([_TILT, -_TILT, -_TILT, _TILT])

    @staticmethod
    def is_possible(timings: Sequence[StepTiming]) -> bool:
        return all(_LEAST_SAMPLES <= timing.size <= timing.limit / (1 + 2 * _TILT) for timing in timings)

    @property
    def is_over(self) -> bool:
        return self._swings >= _SWINGS or len(self._steps) >= _MOST_STEPS

    def next_proportions(self) -> tuple[float, ...]:
        """Call it once a step. Timings do not come in every step, so following them would load one rank more."""
        tilt = 0.0 if self.is_over else next(self._tilts)
        return tuple(part * (1 + tilt * (-1) ** rank) for rank, part in enumerate(self._usual))

    def update(self, timings: Sequence[StepTiming]) -> None:
        self._swings += bool(self._steps) and timings[0].size != self._steps[-1][0].size
        self._steps.append(timings)

    def timings(self) -> list[StepTiming]:
        """A typical one for each rank, in which `scaling` holds only what grows with the share."""
        size = self._steps[0][0].total / len(self._usual)
        # The fixed part, as so many samples' worth.
        extra = min([0.0, *(size * 0.02 * 1.15**power for power in range(45))], key=self._spread)
        extra = extra if self._swings >= _SWINGS else 0.0

        def split(timing: StepTiming) -> StepTiming:
            fixed = timing.scaling * extra / (extra + timing.size)
            return timing._replace(scaling=timing.scaling - fixed, fixed=timing.fixed + fixed)

        return typical([list(map(split, timings)) for timings in self._steps])

    def _spread(self, extra: float) -> float:
        """How much the ranks' relative speeds vary from step to step, if that is the fixed part."""
        costs = [[max(timing.scaling, 1e-9) / (extra + timing.size) for timing in timings] for timings in self._steps]
        ranks = zip(*([cost / fsum(step) for cost in step] for step in costs), strict=True)
        return fsum(abs(part - median(parts)) for parts in ranks for part in parts)
