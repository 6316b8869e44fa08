"""Local sync as a step sees it: a meeting that is heard some steps later, and a turn for the stacks that are due."""

import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from torch import Tensor

from potluck.distributed.communicator import Communicator, HeaderExchange
from potluck.distributed.process_group import at_clean_end, duplicate
from potluck.distributed.stop_signal import StopSignal
from potluck.hardware.memory import in_cpu_memory
from potluck.parallel.balancing import forecast
from potluck.parallel.balancing.probe import LinkSpeed
from potluck.parallel.sync.local.exchange import DeltaExchange
from potluck.parallel.sync.local.schedule import Report, SyncSchedule
from potluck.parallel.sync.local.stacks import TrainedWeight, stacks_of
from potluck.utils.errors import PoolEndedError, PotluckError

_REPORT, _AGREEMENT = struct.Struct("<ff??"), struct.Struct("<Q?")


@dataclass
class _Steps:
    """Those that share a meeting."""

    #: The step at which all ranks act on them.
    due: int
    exchange: HeaderExchange
    count: int
    #: For each step, every rank's.
    reports: list[list[Report]] = field(default_factory=list)
    headers: list[list[bytes]] = field(default_factory=list)


class LocalSync:
    def __init__(
        self, comm: Communicator, link: LinkSpeed, hear: Callable[[list[bytes]], object], stop_signal: StopSignal
    ) -> None:
        """`hear` takes in every rank's header for a step, at the same later step on all ranks."""
        #: The replicas differ; and there were steps since the last flush.
        self.has_diverged = self.has_unsent = False
        #: All that this rank has trained on under local sync.
        self.samples = 0.0
        #: The batches done and in all in the loader's loop, at whose end the ranks agree.
        self.progress: tuple[int, int] | None = None
        self._comm = comm
        self._link = link
        self._hear = hear
        self._stop_signal = stop_signal
        self._schedule = SyncSchedule(link)
        self._exchange = DeltaExchange(duplicate(comm), link.star_rate(comm.size))
        self._keys: set[int] = set()
        self._unsent: list[bytes] = []
        self._unread: deque[_Steps] = deque()
        self._read: deque[_Steps] = deque()
        self._recent_samples: deque[float] = deque(maxlen=forecast.ROUND_STEPS)
        self._steps = self._flushed_at = self._merges_then = 0
        self._credit = self._worked = self._mark = 0.0
        self._others_ask_to_stop = False
        at_clean_end(comm, self._exchange.channel.join)

    @property
    def lead(self) -> int:
        """The steps after which all ranks have surely got past this one."""
        return self._schedule.lead(self._steps)

    @property
    def steps_per_exchange(self) -> int:
        return self._schedule.steps_per_exchange(self._steps)

    def newly_trained(self, parameters: Sequence[Tensor]) -> dict[int, Tensor]:
        """Those that have yet to be adopted, by key."""
        if len(self._keys) == len(parameters):
            return {}
        return {key: p for key, p in enumerate(parameters) if key not in self._keys and p.requires_grad}

    def adopt(self, weights: dict[int, TrainedWeight]) -> None:
        """Before their first update, while they are the same on all ranks."""
        self._keys.update(weights)
        self._exchange.add(stacks_of(list(weights.values())))

    def step(self, header: bytes, weight: float) -> None:
        """After a step's backward, and before its update."""
        exchange, stop_signal, now = self._exchange, self._stop_signal, self._working_time()
        seconds = now - self._mark if self.has_diverged else 0.0
        if not self.has_diverged:
            self._unpark()
            exchange.open()
            now = self._working_time()
        self.has_diverged = self.has_unsent = True
        self._steps, self._mark, self._worked = self._steps + 1, now, self._worked + seconds
        self._recent_samples.append(weight)
        self.samples, exchange.samples = self.samples + weight, fmean(self._recent_samples)
        asks = bool(stop_signal.asked or stop_signal.restart_asked)
        report = Report(seconds, exchange.shortest_round, asks, asks or self._others_ask_to_stop)
        self._unsent.append(_REPORT.pack(*report) + header)
        if len(self._unsent) >= self.steps_per_exchange:
            headers = self._comm.exchange_headers("run.backward", b"".join(self._unsent))
            self._unread.append(_Steps(self._steps + self.lead, headers, len(self._unsent)))
            self._unsent.clear()
            self._read_despite_lost_peer(report.is_ready_to_stop)
        exchange.step = self._schedule.step
        exchange.poll()
        if self._schedule.step and not self._is_late():
            round_seconds = self._round_seconds
            turns = len(exchange.stacks) * self._schedule.step / round_seconds
            self._credit = min(self._credit, 1 + turns) + turns
            while self._credit >= 1 and exchange.send_next(round_seconds):
                self._credit -= 1

    def flush(self, label: str, complete: bool) -> None:
        """Give all ranks the same weights. What has not been sent is set aside until the next step."""
        exchange = self._exchange
        rounds = (exchange.merges - self._merges_then) / max(len(exchange.stacks), 1)
        # Without a flush, passes that are shorter than a turn would never merge anything.
        is_behind = rounds < 1 and self._steps - self._flushed_at >= 2 * forecast.ROUND_STEPS
        is_cheap = 50 * (exchange.seconds_for(8) + 4 * self._link.delay) < self._worked
        headers = self._comm.exchange_headers(label, _AGREEMENT.pack(self._steps, is_behind or is_cheap))
        # Only timings are dropped: a wish to stop is repeated with each step.
        self._unsent.clear()
        exchange.stop()
        self._hear_steps(until=None)
        steps, (host_wants_flush, *_) = zip(*(_AGREEMENT.unpack(header) for _, header in headers.wait()), strict=True)
        if len(set(steps)) > 1:
            raise PotluckError(
                f"the ranks reached {label} after different numbers of steps ({', '.join(map(str, steps))}). "
                "Every rank must call run.backward equally often: decide when to stop or skip from a `run.mean` value."
            )
        exchange.drain()
        if complete or host_wants_flush:
            self._unpark()
            least = exchange.seconds_for(forecast.LEAST_BITS - exchange.bits_a_value)
            exchange.flush(max(forecast.flush_seconds(self._worked, self._round_seconds), least))
            self._flushed_at, self._merges_then, self._worked = self._steps, exchange.merges, 0.0
            self.has_unsent = not complete
        with self._comm.stats.spent_coding(), in_cpu_memory():
            for stack in exchange.stacks:
                stack.park()
        self.has_diverged, self.progress = False, None

    @property
    def _round_seconds(self) -> float:
        return self._schedule.round_seconds(self._exchange.link_seconds)

    def _is_late(self) -> bool:
        """Whether the end of the loop would have to wait for a turn that starts now. Most of a loop never is."""
        if self.progress is None:
            return False
        done, length = self.progress
        return length - done - 1 < min(self._exchange.turn_seconds / self._schedule.step, length // 10)

    def _unpark(self) -> None:
        with self._comm.stats.spent_coding(), in_cpu_memory():
            for stack in self._exchange.stacks:
                # Weights that were loaded in place of finished ones owe nothing to those.
                stack.unpark(unless_replaced=not self.has_unsent)

    def _read_despite_lost_peer(self, is_ready_to_stop: bool) -> None:
        """This step needs nobody else, so a pool's host can finish it before it saves."""
        stats, stop_signal = self._comm.stats, self._stop_signal
        if not stop_signal.can_defer_peer_loss or stop_signal.has_lost_a_rank:
            return self._hear_due(is_ready_to_stop)
        on_peer_lost, stats.on_peer_lost = stats.on_peer_lost, None
        try:
            self._hear_due(is_ready_to_stop)
        except PoolEndedError:
            stop_signal.has_lost_a_rank = True
        finally:
            stats.on_peer_lost = on_peer_lost

    def _hear_due(self, is_ready_to_stop: bool) -> None:
        # A rank that knows of a wish to stop waits for each meeting. So the first one at which all know of it
        # is found by all at once, however far apart they were.
        while self._unread and (is_ready_to_stop or self._unread[0].exchange.done()):
            self._read_next()
        all_are_ready = is_ready_to_stop and all(report.is_ready_to_stop for report in self._read[-1].reports[-1])
        self._hear_steps(until=None if all_are_ready else self._steps)

    def _hear_steps(self, until: int | None) -> None:
        while (steps := self._read or self._unread) and (until is None or steps[0].due <= until):
            if not self._read:
                self._read_next()
            heard = self._read.popleft()
            for reports, headers in zip(heard.reports, heard.headers, strict=True):
                self._schedule.hear(reports)
                self._hear(headers)

    def _read_next(self) -> None:
        steps = self._unread.popleft()
        headers = [header for _, header in steps.exchange.wait()]
        size = len(headers[0]) // steps.count
        for start in range(0, len(headers[0]), size):
            steps.reports.append([Report(*_REPORT.unpack_from(header, start)) for header in headers])
            steps.headers.append([header[start + _REPORT.size : start + size] for header in headers])
        self._read.append(steps)
        self._others_ask_to_stop = any(report.asks_to_stop for report in steps.reports[-1])

    def _working_time(self) -> float:
        stats = self._comm.stats
        return time.perf_counter() - stats.waited - stats.saving
