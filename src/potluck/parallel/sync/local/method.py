"""Local sync as a step sees it: headers that are read some steps later, and a turn for the stacks that are due."""

import struct
import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from torch import Tensor

from potluck.distributed.communicator import HeaderExchange
from potluck.distributed.pool.side_line import SideLine
from potluck.distributed.process_group import at_clean_end, duplicate
from potluck.hardware.memory import in_cpu_memory
from potluck.parallel.balancing import forecast
from potluck.parallel.batchnorm import average_statistics
from potluck.parallel.sync.base import Gradients, StepInfo, SyncContext, SyncMethod
from potluck.parallel.sync.local.exchange import DeltaExchange
from potluck.parallel.sync.local.following import Follower, LoneLeader
from potluck.parallel.sync.local.schedule import Report, SyncSchedule
from potluck.parallel.sync.local.stacks import TrainedWeight, WeightStack, scratch_bytes, stacks_of
from potluck.utils import wire
from potluck.utils.errors import PoolEndedError, PotluckError
from potluck.utils.log import debug

_REPORT, _AGREEMENT = struct.Struct("<ff??"), struct.Struct("<Q?")
#: Fewer trained weights reach a new machine in a short pause.
_LEAST_FOLLOWED_BYTES = 2 << 20


@dataclass
class _Steps:
    """Those that share a header exchange."""

    #: The step at which all ranks act on them.
    due: int
    exchange: HeaderExchange
    count: int
    #: For each step, every rank's.
    reports: list[list[Report]] = field(default_factory=list)
    headers: list[list[bytes]] = field(default_factory=list)


class LocalSync(SyncMethod):
    name = "local"
    global_gradients = False
    defers_headers = True

    def __init__(self, context: SyncContext) -> None:
        super().__init__(context)
        self._comm = context.comm
        self._stop_signal = context.stop_signal
        self._has_started = False
        #: There were steps since the last complete flush.
        self._has_unsent = False
        #: All that this rank has trained on under local sync.
        self._samples = 0.0
        #: The batches done and in all in the loader's loop, at whose end the ranks flush.
        self._progress: tuple[int, int] | None = None
        self._keys: set[int] = set()
        #: An earlier group's stacks, which hold what this rank had not sent.
        self._inherited: list[WeightStack] = []
        self._followers: list[Follower] = []
        self._lone_leader: LoneLeader | None = None
        self._unsent: list[bytes] = []
        self._unread: deque[_Steps] = deque()
        self._read: deque[_Steps] = deque()
        self._recent_samples: deque[float] = deque(maxlen=forecast.ROUND_STEPS)
        self._steps = self._flushed_at = self._merges_then = 0
        self._credit = self._worked = self._mark = 0.0
        self._others_ask_to_stop = False

    @classmethod
    def device_bytes(cls, trained: Sequence[Tensor], embeddings: Collection[int], ranks: int) -> int:
        return sum(p.nbytes for p in trained) + scratch_bytes([p.numel() for p in trained])

    @property
    def lead(self) -> int:
        return self._schedule.lead(self._steps) if self._has_started else 0

    @property
    def steps_per_exchange(self) -> int:
        return self._schedule.steps_per_exchange(self._steps) if self._has_started else 1

    def before_backward(self, step: StepInfo) -> None:
        if not self._has_started:
            self._link = self.context.measure_link()
            self._schedule = SyncSchedule(self._link)
            self._exchange = DeltaExchange(
                duplicate(self._comm), self._link.star_rate(self._comm.size), self._followers
            )
            at_clean_end(self._comm, self._exchange.channel.join)
            self._has_started = True

    def after_backward(self, step: StepInfo) -> Gradients:
        if len(self._keys) < len(self.context.registry.parameters):
            self._add_new_weights()
        if step.slot == 0:
            self._step(step.header, step.weight)
        return self.context.registry.take_gradients()

    def add_follower(self, line: SideLine, parameters: Sequence[Tensor]) -> None:
        if self.bytes_per_step(self.context.registry) < _LEAST_FOLLOWED_BYTES:
            return super().add_follower(line, parameters)
        self._followers.append(Follower(line, parameters))

    def serve_followers(self) -> None:
        self._followers[:] = [follower for follower in self._followers if not follower.is_gone]
        if self._followers and self._comm.size == 1:
            self._lone_leader = self._lone_leader or LoneLeader(self.context.registry)
            self._lone_leader.take_a_turn(self._followers)
        else:
            self._lone_leader = None

    def before_regroup(self) -> None:
        if self._has_started:
            # The peers wait for what its threads have yet to send.
            self._exchange.channel.join()
        if self._lone_leader is not None and any(follower.is_caught_up for follower in self._followers):
            for stack in self._lone_leader.stacks:
                stack.stash()
            self._inherited += self._lone_leader.stacks
        for follower in self._followers:
            follower.before_regroup()

    def take_over(self, earlier: SyncMethod) -> None:
        assert isinstance(earlier, LocalSync)
        self._inherited, self._followers = earlier._inherited, earlier._followers
        if earlier._has_started:
            earlier._unstash()
            for stack in earlier._exchange.stacks:
                stack.stash()
            self._inherited += earlier._exchange.stacks
        if self._comm.size == 1:
            self._add_inherited_changes()

    def recover(self) -> bool:
        for stack in self._exchange.stacks if self.has_diverged else ():
            stack.drop_bad_values()
        for optimizer in self.context.registry.optimizers:
            parts = (part for state in optimizer.state.values() if isinstance(state, dict) for part in state.values())
            if not all(part.isfinite().all() for part in parts if isinstance(part, Tensor) and not part.is_sparse):
                optimizer.state.clear()
        return True

    def on_batch_end(self, done: int, length: int) -> None:
        if self._has_started:
            self._progress = done, length

    def flush(self, label: str, complete: bool) -> None:
        if not (self.has_diverged or (complete and self._has_unsent)):
            return
        self._flush_weights(label, complete)
        if own := self.context.norms.running_statistics(only_training=False):
            messages = self._comm.all_gather_bytes(label, wire.encode([self._samples, own]))
            average_statistics(own, *zip(*map(wire.decode, messages), strict=True))

    def _add_new_weights(self) -> None:
        """Before their first update, while they are the same on all ranks."""
        registry = self.context.registry
        new = {key: p for key, p in enumerate(registry.parameters) if key not in self._keys and p.requires_grad}
        if not new:
            return
        groups = (group for optimizer in registry.optimizers for group in optimizer.param_groups)
        adaptive = {id(p) for group in groups if "betas" in group or "eps" in group for p in group["params"]}
        self._keys.update(new)
        with self._comm.stats.spent_coding():
            weights = [TrainedWeight(p, key in registry.embeddings, id(p) in adaptive) for key, p in new.items()]
            self._exchange.add(stacks_of(weights))
            self._add_inherited_changes()

    def _add_inherited_changes(self) -> None:
        while self._inherited:
            self._inherited.pop().add_stashed_change()

    def _step(self, header: bytes, weight: float) -> None:
        """After a step's backward, and before its update."""
        exchange, stop_signal, now = self._exchange, self._stop_signal, self._working_time()
        seconds = now - self._mark if self.has_diverged else 0.0
        if not self.has_diverged:
            self._unstash()
            exchange.open()
            now = self._working_time()
        self.has_diverged = self._has_unsent = True
        self._steps, self._mark, self._worked = self._steps + 1, now, self._worked + seconds
        self._recent_samples.append(weight)
        self._samples, exchange.samples = self._samples + weight, fmean(self._recent_samples)
        asks = bool(stop_signal.asked or stop_signal.restart_asked)
        report = Report(seconds, exchange.coding.shortest_round, asks, asks or self._others_ask_to_stop)
        self._unsent.append(_REPORT.pack(*report) + header)
        if len(self._unsent) >= self.steps_per_exchange:
            headers = self._comm.exchange_headers("run.backward", b"".join(self._unsent))
            self._unread.append(_Steps(self._steps + self.lead, headers, len(self._unsent)))
            self._unsent.clear()
            self._read_despite_lost_peer(report.is_ready_to_stop)
        exchange.coding.step = self._schedule.step
        exchange.poll()
        if self._schedule.step and not self._is_late():
            round_seconds = self._round_seconds
            turns = len(exchange.stacks) * self._schedule.step / round_seconds
            self._credit = min(self._credit, 1 + turns) + turns
            while self._credit >= 1 and exchange.send_next(round_seconds):
                self._credit -= 1

    def _flush_weights(self, label: str, complete: bool) -> None:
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
        self._process_steps(until=None)
        steps, (host_wants_flush, *_) = zip(*(_AGREEMENT.unpack(header) for _, header in headers.wait()), strict=True)
        if len(set(steps)) > 1:
            raise PotluckError(
                f"the ranks reached {label} after different numbers of steps ({', '.join(map(str, steps))}). "
                "Every rank must call run.backward equally often: decide when to stop or skip from a `run.mean` value."
            )
        exchange.drain()
        if complete or host_wants_flush:
            self._unstash()
            least = exchange.seconds_for(forecast.LEAST_BITS - exchange.bits_a_value)
            debug(f"local sync flushes at {label}, after {self._steps} steps and {exchange.merges} merges")
            exchange.flush(max(forecast.flush_seconds(self._worked, self._round_seconds), least))
            self._flushed_at, self._merges_then, self._worked = self._steps, exchange.merges, 0.0
            self._has_unsent = not complete
        with self._comm.stats.spent_coding(), in_cpu_memory():
            for stack in exchange.stacks:
                stack.stash()
        self.has_diverged, self._progress = False, None

    @property
    def _round_seconds(self) -> float:
        return self._schedule.round_seconds(self._exchange.link_seconds)

    def _is_late(self) -> bool:
        """Whether the end of the loop would have to wait for a turn that starts now. Most of a loop never is."""
        if self._progress is None:
            return False
        done, length = self._progress
        return length - done - 1 < min(self._exchange.turn_seconds / self._schedule.step, length // 10)

    def _unstash(self) -> None:
        with self._comm.stats.spent_coding(), in_cpu_memory():
            for stack in self._exchange.stacks:
                # Weights that were loaded in place of finished ones owe nothing to those.
                stack.unstash(unless_replaced=not self._has_unsent)

    def _read_despite_lost_peer(self, is_ready_to_stop: bool) -> None:
        """This step needs nobody else, so a pool's host can finish it before it saves."""
        stats, stop_signal = self._comm.stats, self._stop_signal
        if not stop_signal.can_defer_peer_loss or stop_signal.has_lost_a_rank:
            return self._process_due(is_ready_to_stop)
        on_peer_lost, stats.on_peer_lost = stats.on_peer_lost, None
        try:
            self._process_due(is_ready_to_stop)
        except PoolEndedError:
            stop_signal.has_lost_a_rank = True
        finally:
            stats.on_peer_lost = on_peer_lost

    def _process_due(self, is_ready_to_stop: bool) -> None:
        # A rank that knows of a wish to stop waits for each exchange. So the first one at which all know of it
        # is found by all at once, however far apart they were.
        while self._unread and (is_ready_to_stop or self._unread[0].exchange.done()):
            self._read_next()
        all_are_ready = is_ready_to_stop and all(report.is_ready_to_stop for report in self._read[-1].reports[-1])
        self._process_steps(until=None if all_are_ready else self._steps)

    def _process_steps(self, until: int | None) -> None:
        while (steps := self._read or self._unread) and (until is None or steps[0].due <= until):
            if not self._read:
                self._read_next()
            processed = self._read.popleft()
            for reports, headers in zip(processed.reports, processed.headers, strict=True):
                self._schedule.update(reports)
                self.context.on_headers(headers)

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
