"""`--sync auto`: the most exact method that keeps the devices busy."""

from collections.abc import Sequence
from dataclasses import dataclass

from potluck.errors import as_time
from potluck.pacing.balance import best_seconds
from potluck.pacing.laps import Lap
from potluck.pacing.probe import LinkSpeed

#: A device counts as busy while a step takes at most this much longer than its work, or this many seconds.
_BUSY, _NO_WAIT_SECONDS = 1.08, 0.025
#: A wait a step that is worth bearing while measuring, or when no method would gain anything.
_BEARABLE_SECONDS = 0.25
#: A smaller gain than this may be only noise, and is not worth any accuracy.
_NOISE_SECONDS = 0.005
LOCAL_OVERHEAD = 1.05
#: What compression costs on one CPU core, for each byte of gradient, until it has been measured.
_CODING_SECONDS = 1.5e-9
_COSTS = {
    "exact": "",
    "compressed": " It shrinks gradients, which can cost a little accuracy; --sync exact does not.",
    "local": " Its machines take steps apart, which can cost accuracy; --sync compressed is safer, and exact is safe.",
}


@dataclass(frozen=True)
class Load:
    """What one step would put on the link."""

    link: LinkSpeed
    ranks: int
    gradient_bytes: int
    compressed_bytes: int

    @property
    def exact_transfer(self) -> float:
        """More than two ranks sum at the host, which sends less than passing on each one's message would."""
        return self.gradient_bytes / self.link.rate * (1 if self.ranks == 2 else 2 / (self.ranks - 1))


def keeps_busy(step: float, work: float) -> bool:
    return step <= max(_BUSY * work, work + _NO_WAIT_SECONDS)


def while_measuring(load: Load) -> str:
    is_bearable = load.exact_transfer <= _BEARABLE_SECONDS or 2 * load.compressed_bytes > load.gradient_bytes
    return "exact" if is_bearable else "compressed"


def choose(load: Load, laps: Sequence[Lap], machines: Sequence[range], running: str) -> tuple[str, str]:
    """The method, and what to tell the user. `laps` were measured under `running`; `machines` gives their ranks."""
    bare = [lap._replace(coding=0.0) for lap in laps]
    work = best_seconds(bare)
    steps = {
        "exact": work + load.exact_transfer + 2 * load.link.delay,
        "compressed": work + _CODING_SECONDS * load.gradient_bytes + load.link.seconds_for(load.compressed_bytes),
        "local": work * LOCAL_OVERHEAD,
    }
    if running == "compressed":
        # While the shares are uneven, the slowest rank finds the others' bytes there already, and the rest wait for it.
        waits = [lap.waited for lap in laps]
        wait = max(min(waits), min(max(waits), load.link.seconds_for(load.compressed_bytes)))
        steps[running] = best_seconds(laps) + wait
    method = next(name for name, step in steps.items() if keeps_busy(step, work))
    alone = min(best_seconds([bare[rank]._replace(limit=bare[0].total) for rank in ranks]) for ranks in machines)
    if alone <= _BUSY * steps[method] + _NOISE_SECONDS and steps["exact"] - work <= _BEARABLE_SECONDS:
        method = "exact"
    if alone > steps[method]:
        gain = f"Expect {alone / steps[method]:.1f} times the speed of the fastest machine alone."
    else:
        gain = (
            f"The fastest machine alone would be faster, by {steps[method] / alone:.1f} times: "
            "train there with `potluck launch`, or use a larger batch."
        )
    return method, (
        f"sync auto: {method}. A step computes for {as_time(work)}, and would take "
        f"{', '.join(f'{as_time(step)} {name}' for name, step in steps.items())} "
        f"({load.link.rate * 8e-6:,.1f} Mbit/s, {as_time(2 * load.link.delay)} round trip). {gain}{_COSTS[method]}"
    )
