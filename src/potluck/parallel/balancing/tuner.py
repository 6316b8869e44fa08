"""Acts on every rank's timings: moves the shares, settles `--sync auto`, and says what it did."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from potluck.config.sync_methods import DEFAULT_SYNC
from potluck.data.shares import Proportions
from potluck.distributed import launcher_client
from potluck.distributed.communicator import Communicator
from potluck.parallel.balancing import choice
from potluck.parallel.balancing.balance import Balancer, typical
from potluck.parallel.balancing.forecast import JobLength, Traffic, forecast
from potluck.parallel.balancing.lag import LagCorrector
from potluck.parallel.balancing.probe import LinkSpeed, probe_link
from potluck.parallel.balancing.timing import StepTimer, StepTiming
from potluck.parallel.balancing.topology import Topology
from potluck.parallel.balancing.trial import ShareTrial
from potluck.utils.log import Notes, debug
from potluck.utils.units import as_time

_STEPS_TO_CHOOSE = 4
_STEPS_SHOWN = 20
#: A shorter job could end before a trial of shares.
_STEPS_FOR_A_TRIAL = 100


class AutoTuner:
    """Every rank runs it on the same timings, so all choose the same shares and the same sync method."""

    def __init__(
        self,
        comm: Communicator,
        topology: Topology,
        timer: StepTimer,
        proportions: Proportions,
        sync: str,
        notes: Notes,
    ) -> None:
        self.timer = timer
        self.method = DEFAULT_SYNC if sync == "auto" else sync
        #: The latest steps, each with every rank's timing.
        self.recent: deque[Sequence[StepTiming]] = deque(maxlen=_STEPS_SHOWN)
        self._comm = comm
        self.topology = topology
        self._proportions = proportions
        self._notes = notes
        self._is_auto = self._is_choosing = sync == "auto"
        self._link: LinkSpeed | None = None
        self._load: Traffic | None = None
        #: Says how long the job is.
        self.job: Callable[[], JobLength] = JobLength
        #: The first backward must be timed before anything is exchanged.
        self.awaits_first_backward = False
        self.has_shares = True
        self._owes_forecast = False
        self._trial: ShareTrial | None = None
        self._lags: LagCorrector | None = None
        self._balancer = Balancer(proportions.current, topology.look_alike) if topology.follows_speed else None

    def freeze(self) -> None:
        """For a divided model: sync is exact, and no device can be spared or given more."""
        self.method, self._is_choosing, self._balancer = DEFAULT_SYNC, False, None

    def fix_shares(self) -> None:
        """For a loop in which each rank makes its own batch."""
        self._balancer, self.has_shares = None, False

    def regroup(self, topology: Topology, method: str, has_newcomers: bool) -> None:
        """Start again with a pool's new members, from rank 0's `method`."""
        self.topology, self.method, self._proportions.current = topology, method, topology.first_shares
        self._balancer = Balancer(topology.first_shares, topology.look_alike) if topology.follows_speed else None
        self.recent.clear()
        self._lags = None
        self._load, self._trial, self._owes_forecast, self.awaits_first_backward = None, None, False, False
        if has_newcomers:
            # Under local sync the optimizers' states differ, so there is no way back to the other methods.
            self._link, self._is_choosing = None, self._is_auto and method != "local"
            self.method = DEFAULT_SYNC if self._is_choosing else method

    def link(self, largest: int) -> LinkSpeed:
        """Measured at the first call, which all ranks must make together."""
        if self._link is None:
            stats, started = self._comm.stats, time.perf_counter()
            waited = stats.waited
            self._link = probe_link(self._comm, largest)
            stats.waited = waited + time.perf_counter() - started
            debug(f"the link carries {self._link.rate * 8e-6:,.1f} Mbit/s, with a delay of {as_time(self._link.delay)}")
        return self._link

    def method_for_step(self, bytes_per_step: Callable[[str], int]) -> str:
        """Once a step. `bytes_per_step` gives the size of the named method's message."""
        if self._trial is not None:
            self._proportions.current = self._trial.next_proportions()
        if self._is_choosing and self._load is None:
            whole, compressed = bytes_per_step("exact"), bytes_per_step("compressed")
            self._load = Traffic(self.link(whole), self._comm.size, whole, compressed)
            self.awaits_first_backward = self._load.exact_transfer > choice.BEARABLE_SECONDS
        return self.method

    def method_after_first_backward(self) -> str:
        """Later steps are no slower than the first. If even it cannot hide an exchange, there is nothing to time."""
        load, self.awaits_first_backward = self._load, False
        assert load is not None
        first = choice.for_work(load, max(self._comm.all_gather_json("run.backward", self.timer.seconds_so_far)))
        if first.method == "local":
            self.method, self._is_choosing, self._owes_forecast = "local", False, True
            self._notes.once(first.explain(load, is_first_step=True))
        elif 2 * load.compressed_bytes <= load.gradient_bytes:
            self.method = "compressed"
            self._notes.once(
                f"sync auto: exact would need {load.exact_transfer:.1f} s a step on this link, so steps are "
                "compressed while it times them. That can cost a little accuracy."
            )
        return self.method

    def update(self, timings: Sequence[StepTiming]) -> None:
        if not all(timing.total for timing in timings):
            return
        self.recent.append(timings)
        if self._load is not None and len(self.recent) >= _STEPS_TO_CHOOSE:
            if self._is_choosing:
                self._choose(self._load)
            if self._owes_forecast:
                self._forecast_local(self._load, timings)
        if self._trial is not None or not timings[0].limit:
            return
        if self._balancer is not None and self._balancer.update(timings):
            self._proportions.current = self._balancer.proportions
            debug(f"shares change to {', '.join(f'{part:.2f}' for part in self._balancer.proportions)}")
            self._notes.once("shares now follow each device's measured speed. To fix them, pass --shares.")
            self._report_stragglers(self._balancer.idle)
        if self._balancer is not None and self.method == "local" and self.topology.is_pool and not self._owes_forecast:
            self._lags = self._lags or LagCorrector(self._comm.size)
            self._proportions.current = self._lags.update(timings, self._balancer.proportions)

    def forget_lags(self) -> None:
        """After a flush, in which the ranks have waited for each other."""
        if self._lags is not None and self._balancer is not None and not self._comm.lost:
            self._lags, self._proportions.current = None, self._balancer.proportions

    def _choose(self, load: Traffic) -> None:
        timings = typical(self.recent)
        alone = choice.seconds_alone(timings, self.topology.machines)
        chosen = choice.choose(load, timings, alone, self.method)
        self.method, self._is_choosing, self._owes_forecast = chosen.method, False, chosen.method == "local"
        expected = forecast(load, self.job(), self.method, chosen.steps[self.method], alone)
        self._notes.once(chosen.explain(load) + ("" if self._owes_forecast else f" {expected.text}"))

    def _forecast_local(self, load: Traffic, latest: Sequence[StepTiming]) -> None:
        """At once if the pool gains nothing anyway. Otherwise after a trial, which begins when the shares are set."""
        trial, job = self._trial, self.job()
        if trial is not None:
            trial.update(latest)
            if not trial.is_over:
                return
            self._proportions.current = trial.next_proportions()
        timings = typical(self.recent) if trial is None else trial.timings()
        step = choice.LOCAL_OVERHEAD * choice.seconds_of_work(timings)
        expected = forecast(load, job, "local", step, choice.seconds_alone(timings, self.topology.machines))
        is_long = latest[0].limit and (job.steps is None or job.steps >= _STEPS_FOR_A_TRIAL)
        if trial is None and self._balancer and expected.gain > 1 and is_long and ShareTrial.is_possible(timings):
            self._trial = ShareTrial(self._proportions.current) if self._balancer.windows else None
        else:
            self._trial, self._owes_forecast = None, False
            self._notes.once(f"sync auto's forecast: {expected.text}")

    def _report_stragglers(self, idle: frozenset[int]) -> None:
        topology = self.topology
        for ranks in topology.machines:
            is_whole = idle.issuperset(ranks) and topology.is_pool
            if is_whole and ranks.start > 0 and self._comm.rank == 0:
                launcher_client.report(launcher_client.STRAGGLER, status=ranks.start)
            if not is_whole:
                fix = "Leave it out, as with CUDA_VISIBLE_DEVICES"
            else:
                fix = "Host the pool on a faster machine" if ranks.start == 0 else "The pool is faster without it"
            for rank in sorted(idle.intersection(ranks)):
                self._notes.once(
                    f"{topology.describe(rank)} only slows the run: one sample takes it longer than the whole batch "
                    f"takes the others. It is left idle, with no share. {fix}."
                )
