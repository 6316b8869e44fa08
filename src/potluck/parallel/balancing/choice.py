"""`--sync auto`: the most exact method that keeps the devices busy."""

from collections.abc import Sequence
from typing import NamedTuple

from potluck.parallel.balancing.balance import best_seconds
from potluck.parallel.balancing.forecast import Traffic
from potluck.parallel.balancing.timing import StepTiming
from potluck.utils.units import as_time

#: A device counts as busy while a step takes at most this much longer than its work, or this many seconds.
_BUSY, _NO_WAIT_SECONDS = 1.08, 0.025
#: A wait a step that is worth bearing while measuring, or when no method would gain anything.
BEARABLE_SECONDS = 0.25
#: A smaller gain than this may be only noise, and is not worth any accuracy.
_NOISE_SECONDS = 0.005
LOCAL_OVERHEAD = 1.03
#: What compression costs on one CPU core, for each byte of gradient, until it has been measured.
_CODING_SECONDS = 1.5e-9
_COSTS = {
    "exact": "",
    "compressed": " It shrinks gradients, which can cost a little accuracy; --sync exact does not.",
    "local": " Its machines take steps apart, which can cost accuracy; --sync compressed is safer, and exact is safe.",
}


class SyncChoice(NamedTuple):
    method: str
    #: Seconds of computing in a step, and of a whole step under each method.
    work: float
    steps: dict[str, float]

    def explain(self, load: Traffic, is_first_step: bool = False) -> str:
        return (
            f"sync auto: {self.method}. {'The first' if is_first_step else 'A'} step computes for "
            f"{as_time(self.work)}, and would take "
            f"{', '.join(f'{as_time(step)} {name}' for name, step in self.steps.items())} "
            f"({load.link.star_rate(load.ranks) * 8e-6:,.1f} Mbit/s, {as_time(2 * load.link.delay)} round trip)."
            f"{_COSTS[self.method]}"
        )


def for_work(load: Traffic, work: float, measured: dict[str, float] | None = None) -> SyncChoice:
    steps = {
        "exact": work + load.exact_transfer + 2 * load.link.delay,
        "compressed": work + _CODING_SECONDS * load.gradient_bytes + load.link.seconds_for(load.compressed_bytes),
        "local": work * LOCAL_OVERHEAD,
    } | (measured or {})
    longest = max(_BUSY * work, work + _NO_WAIT_SECONDS)
    return SyncChoice(next(name for name, step in steps.items() if step <= longest), work, steps)


def choose(load: Traffic, timings: Sequence[StepTiming], alone: float | None, running: str = "exact") -> SyncChoice:
    """`timings` were measured under `running`. `alone` is a step's seconds on one machine, if one can hold the job."""
    measured = {}
    if running == "compressed":
        # While the shares are uneven, the slowest rank finds the others' bytes there already, and the rest wait for it.
        waits = [timing.waited for timing in timings]
        wait = max(min(waits), min(max(waits), load.link.seconds_for(load.compressed_bytes)))
        measured[running] = best_seconds(timings) + wait
    choice = for_work(load, seconds_of_work(timings), measured)
    gains_nothing = alone is not None and alone <= _BUSY * choice.steps[choice.method] + _NOISE_SECONDS
    if gains_nothing and choice.steps["exact"] - choice.work <= BEARABLE_SECONDS:
        return choice._replace(method="exact")
    return choice


def seconds_of_work(timings: Sequence[StepTiming]) -> float:
    return best_seconds([timing._replace(coding=0.0) for timing in timings])


def seconds_alone(timings: Sequence[StepTiming], machines: Sequence[range]) -> float:
    """A step on the fastest machine. `machines` gives each one's ranks."""
    return min(
        seconds_of_work([timings[rank]._replace(limit=timings[0].total) for rank in ranks]) for ranks in machines
    )
