"""How a whole job in a pool compares with the fastest machine alone, counting its start and its end."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from potluck.parallel.balancing.probe import LinkSpeed
from potluck.utils.units import as_time

#: Steps in a round of local sync, in which every weight has one turn, if the link is thin.
ROUND_STEPS = 16
#: A flush makes up what a job has sent to this many bits a weight. With less, a short job would lose its training.
LEAST_BITS = 0.25
#: Accuracy has been measured down to about twice this many bits a weight and step.
_THIN_BITS = 0.004


@dataclass(frozen=True)
class Traffic:
    """What one step would put on the link."""

    link: LinkSpeed
    ranks: int
    gradient_bytes: int
    compressed_bytes: int

    @property
    def exact_transfer(self) -> float:
        """More than two ranks sum at the host, in two trips."""
        return self.gradient_bytes / self.link.star_rate(self.ranks) * (1 if self.ranks == 2 else 2)

    def seconds_for(self, bits_a_weight: float) -> float:
        return self.gradient_bytes / 32 * bits_a_weight / self.link.star_rate(self.ranks)


class JobLength(NamedTuple):
    #: None if the script does not show how long it is.
    steps: int | None = None
    epochs: int = 1


class Forecast(NamedTuple):
    #: The pool's speed over that of the fastest machine alone.
    gain: float
    text: str


def flush_seconds(worked: float, round_seconds: float) -> float:
    """The link's time for a flush: a few rounds' worth, and little beside the work since the last one."""
    return max(0.3, min(0.01 * worked, 4 * round_seconds))


def forecast(load: Traffic, job: JobLength, method: str, step: float, alone: float) -> Forecast:
    """`step` and `alone` are the seconds of a step in the pool, and on the fastest machine alone."""
    link, work = load.link, (job.steps or 0) * step
    # Measuring the link, and the header exchanges around each epoch.
    extra = (14 + 6 * job.epochs) * link.delay + min(0.3, 1.3 * load.gradient_bytes / link.rate)
    if method == "local":
        flush = min(flush_seconds(work, ROUND_STEPS * step), load.seconds_for(8))
        extra += 3 * link.delay + max(flush, load.seconds_for(LEAST_BITS) - work)
    gain = job.steps * alone / (work + extra) if job.steps else alone / step
    if gain <= 1:
        return Forecast(
            gain,
            f"The fastest machine alone would be faster, by {1 / max(gain, 1e-6):.1f} times: train there with `potluck "
            "launch`. A pool gains more from a larger batch, a longer job, or fewer trained weights, as with LoRA.",
        )
    text = f"Expect {gain:.1f} times the speed of the fastest machine alone"
    if job.steps:
        text += f" over {job.steps:,} steps, with {as_time(extra)} to start and end."
    else:
        text += f". Starting and ending take {as_time(extra)}, so a job of under "
        text += f"{max(2, math.ceil(extra / (alone - step))):,} steps is better run on one machine."
    if method == "local" and step < load.seconds_for(_THIN_BITS):
        text += (
            " This link carries so little of each step that one machine may reach a better accuracy. "
            "LoRA or a larger batch would change that."
        )
    return Forecast(gain, text)
