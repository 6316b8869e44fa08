"""Shares that make all ranks finish a step together.

Every rank runs this on the same timings and must reach the same answer on any platform, so it uses plain arithmetic.
"""

from collections import deque
from collections.abc import Sequence
from math import fsum
from statistics import median

from potluck.data.shares import cut
from potluck.parallel.balancing.timing import StepTiming

_LEAST_STEPS, _MOST_STEPS, _LEAST_SECONDS = 4, 15, 1.0
#: A change must save this part of a step, and this many seconds: twice running, unless the ranks are plainly unequal.
_WORTHWHILE, _WORTHWHILE_SECONDS = 0.025, 0.001
#: Devices that look alike keep equal shares, and so repeatable bits, unless they lose this much twice running.
_PLAINLY_UNEQUAL, _PLAINLY_UNEQUAL_SECONDS = 0.15, 0.005
#: A move is undone if the ranks' times follow it by less than this part. The next then waits for some windows.
_LEAST_RESPONSE, _FIRST_PAUSE, _LONGEST_PAUSE = 0.3, 4, 128
#: Windows until a move must have shown in the shares. A loader's workers may hold it back for good.
_PATIENCE = 8
_STRAGGLER_FACTOR, _STRAGGLER_SECONDS, _STRAGGLER_WINDOWS = 1.2, 0.01, 3


def seconds_with(timing: StepTiming, samples: float) -> float:
    return timing.fixed + timing.coding + timing.scaling * samples / timing.size


def best_sizes(timings: Sequence[StepTiming]) -> list[float]:
    """At least one sample each, since a filler costs as much, and no more than fits."""
    total = timings[0].total
    limits = [float(max(timing.limit, 1)) for timing in timings]
    if fsum(limits) < total:
        return [limit * total / fsum(limits) for limit in limits]

    def sizes_within(seconds: float) -> list[float]:
        fitting = (
            (seconds - timing.fixed - timing.coding) * timing.size / max(timing.scaling, 1e-9) for timing in timings
        )
        return [min(max(size, 1.0), limit) for size, limit in zip(fitting, limits, strict=True)]

    low, high = 0.0, max(seconds_with(timing, total) for timing in timings) + 1e-6
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if fsum(sizes_within(middle)) < total else (low, middle)
    return sizes_within(high)


def whole_sizes(timings: Sequence[StepTiming]) -> list[float]:
    """A sample that is left over goes to whoever would finish first with it, which a slow device rarely does."""
    ideal = best_sizes(timings)
    sizes = [float(int(size)) for size in ideal]
    for _ in range(timings[0].total - int(fsum(sizes))):
        roomy = [rank for rank, timing in enumerate(timings) if sizes[rank] < timing.limit]
        if not roomy:
            return ideal
        sizes[min(roomy, key=lambda rank: seconds_with(timings[rank], sizes[rank] + 1))] += 1
    return sizes


def best_seconds(timings: Sequence[StepTiming]) -> float:
    return max(map(seconds_with, timings, best_sizes(timings)))


def typical(steps: Sequence[Sequence[StepTiming]]) -> list[StepTiming]:
    """A timing for each rank, from several steps. Long and short batches count alike, and a stall does not count."""
    total = round(median(timings[0].total for timings in steps))
    costs = [[max(timing.scaling, 1e-9) / timing.size for timing in timings] for timings in steps]
    scale = median(map(fsum, costs))
    result = []
    for rank, own in enumerate(zip(*steps, strict=True)):
        size = max(1, round(median(timing.size * total / timing.total for timing in own)))
        cost = scale * median(step[rank] / fsum(step) for step in costs)
        others = (median(getattr(timing, name) for timing in own) for name in ("fixed", "coding", "waited"))
        result.append(StepTiming(size, total, own[-1].limit, cost * size, *others))
    return result


def response(before: Sequence[StepTiming], after: Sequence[StepTiming]) -> float | None:
    """How far the ranks' times have followed their shares: 1 if in proportion. None if the shares are as they were."""

    def parts(seconds: list[float]) -> list[float]:
        return [part / fsum(seconds) for part in seconds]

    start, seen = (parts([timing.scaling for timing in timings]) for timings in (before, after))
    due = parts([old.scaling * new.size / old.size for old, new in zip(before, after, strict=True)])
    square = fsum((d - s) * (d - s) for s, d in zip(start, due, strict=True))
    return fsum((d - s) * (o - s) for s, d, o in zip(start, due, seen, strict=True)) / square if square > 1e-6 else None


class Balancer:
    def __init__(self, proportions: tuple[float, ...], look_alike: bool) -> None:
        self.proportions = tuple(part / fsum(proportions) for part in proportions)
        #: Ranks that hold the others up even with a single sample.
        self.idle: frozenset[int] = frozenset()
        self._doubts = 2 if look_alike else 0
        self._steps: deque[Sequence[StepTiming]] = deque(maxlen=_MOST_STEPS)
        self._seconds = 0.0
        self._straggles = [0] * len(proportions)
        self._has_moved = self._was_worthwhile = False
        #: Windows of steps weighed so far.
        self.windows = 0
        #: The proportions and the timings before the latest move, until it has been judged.
        self._before_move: tuple[tuple[float, ...], list[StepTiming]] | None = None
        self._moved_at = self._paused_until = 0
        self._pause = _FIRST_PAUSE

    def update(self, timings: Sequence[StepTiming]) -> bool:
        """Says whether the proportions have changed."""
        self._steps.append(timings)
        self._seconds += max(timing.busy for timing in timings)
        if len(self._steps) < _LEAST_STEPS or self._seconds < _LEAST_SECONDS:
            return False
        usual, before = typical(self._steps), self.proportions
        self._steps.clear()
        self._seconds = 0.0
        self.windows += 1
        self._judge_move(usual)
        self._rebalance(usual)
        return self.proportions != before

    def _judge_move(self, timings: list[StepTiming]) -> None:
        """Where time hardly depends on the share, each move would seem to call for another."""
        if self._before_move is None:
            return
        proportions, earlier = self._before_move
        followed = response(earlier, timings)
        if followed is not None and followed < _LEAST_RESPONSE:
            self.proportions, self._paused_until = proportions, self.windows + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if followed is not None or self.windows > self._moved_at + _PATIENCE:
            self._before_move = None

    def _rebalance(self, timings: list[StepTiming]) -> None:
        was_idle, self.idle = self.idle, self._find_stragglers(timings)
        working = [timing for rank, timing in enumerate(timings) if rank not in self.idle]
        sizes = whole_sizes(working)
        parts = [part for rank, part in enumerate(self.proportions) if rank not in self.idle]
        present = cut(timings[0].total, tuple(parts) if any(parts) else (1.0,) * len(parts))
        now = max(seconds_with(timing, max(1, size)) for timing, size in zip(working, present, strict=True))
        saved = now - max(map(seconds_with, working, sizes))
        is_plain = saved > max(_PLAINLY_UNEQUAL * now, _PLAINLY_UNEQUAL_SECONDS)
        is_worthwhile = saved >= max(_WORTHWHILE * now, _WORTHWHILE_SECONDS)
        is_sure, self._was_worthwhile = is_worthwhile and (is_plain or self._was_worthwhile), is_worthwhile
        if self._doubts and self.idle == was_idle:
            self._doubts = self._doubts - 1 if is_plain else 2
            if self._doubts:
                return
        is_urgent = self.idle != was_idle or any(timing.size > timing.limit for timing in timings)
        must_wait = self._before_move is not None or self.windows < self._paused_until
        if not is_urgent and (must_wait or not is_sure):
            return
        self._before_move, self._moved_at = None if is_urgent else (self.proportions, timings), self.windows
        # Half way, so that one odd second does not throw the shares about.
        is_near = all(abs(size - held) <= 1 for size, held in zip(sizes, present, strict=True))
        pull = 1.0 if is_urgent or is_near or not self._has_moved else 0.5
        moved = iter([part + pull * (size / fsum(sizes) - part) for part, size in zip(parts, sizes, strict=True)])
        self.proportions = tuple(0.0 if rank in self.idle else next(moved) for rank in range(len(timings)))
        self._has_moved = True

    def _find_stragglers(self, timings: list[StepTiming]) -> frozenset[int]:
        for rank, timing in enumerate(timings):
            others = timings[:rank] + timings[rank + 1 :]
            is_needed = sum(other.limit for other in others) < timing.total
            is_straggler = (
                not is_needed
                and seconds_with(timing, 1) > _STRAGGLER_FACTOR * best_seconds(others) + _STRAGGLER_SECONDS
            )
            self._straggles[rank] = self._straggles[rank] + 1 if is_straggler else 0
        return frozenset(rank for rank, windows in enumerate(self._straggles) if windows >= _STRAGGLER_WINDOWS)
