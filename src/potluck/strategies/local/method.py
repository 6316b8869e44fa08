"""Local sync as a step sees it: a meeting that is heard some steps later, and a turn for the stacks that are due."""

import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from potluck.connect import at_clean_end, duplicate
from potluck.errors import PoolEndedError
from potluck.group import Group, Meeting
from potluck.halt import Halt
from potluck.hardware.memory import on_the_host
from potluck.pacing import forecast
from potluck.pacing.probe import LinkSpeed
from potluck.strategies.local.cadence import Cadence, Report
from potluck.strategies.local.exchange import Exchange
from potluck.strategies.local.stacks import Trained, stacks_of

_REPORT = struct.Struct("<ff??")


@dataclass
class _Step:
    #: The step at which all ranks act on it.
    due: int
    meeting: Meeting
    reports: Sequence[Report] = ()
    headers: Sequence[bytes] = ()


class LocalSync:
    def __init__(self, group: Group, link: LinkSpeed, hear: Callable[[list[bytes]], object], halt: Halt) -> None:
        """`hear` takes in every rank's header for a step, at the same later step on all ranks."""
        #: The replicas differ; and there were steps since the last flush.
        self.is_apart = self.has_unsent = False
        #: All that this rank has trained on under local sync.
        self.samples = 0.0
        self._group = group
        self._link = link
        self._hear = hear
        self._halt = halt
        self._cadence = Cadence(link)
        self._exchange = Exchange(duplicate(group), link.star_rate(group.size))
        self._keys: set[int] = set()
        self._unread: deque[_Step] = deque()
        self._read: deque[_Step] = deque()
        self._recent_samples: deque[float] = deque(maxlen=forecast.ROUND_STEPS)
        self._steps = self._flushed_at = self._merges_then = 0
        self._credit = self._worked = self._mark = 0.0
        self._others_ask_to_stop = False
        at_clean_end(group, self._exchange.channel.join)

    @property
    def lead(self) -> int:
        """The steps after which all ranks have surely got past this one."""
        return self._cadence.lead(self._steps)

    def knows(self, key: int) -> bool:
        return key in self._keys

    def adopt(self, weights: dict[int, Trained]) -> None:
        """Before their first update, while they are the same on all ranks."""
        self._keys.update(weights)
        self._exchange.add(stacks_of(list(weights.values())))

    def step(self, header: bytes, weight: float) -> None:
        """After a step's backward, and before its update."""
        exchange, halt, now = self._exchange, self._halt, self._working_time()
        seconds = now - self._mark if self.is_apart else 0.0
        if not self.is_apart:
            self._unpark()
            exchange.open()
            now = self._working_time()
        self.is_apart = self.has_unsent = True
        self._steps, self._mark, self._worked = self._steps + 1, now, self._worked + seconds
        self._recent_samples.append(weight)
        self.samples, exchange.samples = self.samples + weight, fmean(self._recent_samples)
        asks = bool(halt.asked or halt.regroup_asked)
        report = Report(seconds, exchange.shortest_round, asks, asks or self._others_ask_to_stop)
        meeting = self._group.begin("run.backward", _REPORT.pack(*report) + header)
        self._unread.append(_Step(self._steps + self.lead, meeting))
        self._hear_despite_loss(report.is_ready_to_stop)
        exchange.poll()
        if self._cadence.step:
            turns = len(exchange.stacks) * self._cadence.step / self._cadence.round_seconds
            self._credit = min(self._credit, 1 + turns) + turns
            while self._credit >= 1 and exchange.send_next(self._cadence.round_seconds):
                self._credit -= 1

    def agree(self, label: str, thorough: bool) -> None:
        """Give all ranks the same weights. What has not been sent is set aside until the next step."""
        exchange = self._exchange
        rounds = (exchange.merges - self._merges_then) / max(len(exchange.stacks), 1)
        # Without a flush, passes that are shorter than a turn would never merge anything.
        is_behind = rounds < 1 and self._steps - self._flushed_at >= 2 * forecast.ROUND_STEPS
        is_cheap = 50 * (exchange.seconds_for(8) + 4 * self._link.delay) < self._worked
        meeting = self._group.begin(label, bytes([is_behind or is_cheap]))
        exchange.stop()
        self._hear_steps(until=None)
        _, (host_wants_flush,) = meeting.wait()[0]
        exchange.drain()
        if thorough or host_wants_flush:
            self._unpark()
            least = exchange.seconds_for(forecast.LEAST_BITS - exchange.bits_a_value)
            exchange.flush(max(forecast.flush_seconds(self._worked, self._cadence.round_seconds), least))
            self._flushed_at, self._merges_then, self._worked = self._steps, exchange.merges, 0.0
            self.has_unsent = not thorough
        with self._group.usage.spent_coding(), on_the_host():
            for stack in exchange.stacks:
                stack.park()
        self.is_apart = False

    def _unpark(self) -> None:
        with self._group.usage.spent_coding(), on_the_host():
            for stack in self._exchange.stacks:
                # Weights that were loaded in place of finished ones owe nothing to those.
                stack.unpark(unless_replaced=not self.has_unsent)

    def _hear_despite_loss(self, is_ready_to_stop: bool) -> None:
        """This step needs nobody else, so a pool's host can finish it before it saves."""
        usage, halt = self._group.usage, self._halt
        if not halt.can_put_off_loss or halt.has_lost_a_rank:
            return self._hear_due(is_ready_to_stop)
        on_loss, usage.on_loss = usage.on_loss, None
        try:
            self._hear_due(is_ready_to_stop)
        except PoolEndedError:
            halt.has_lost_a_rank = True
        finally:
            usage.on_loss = on_loss

    def _hear_due(self, is_ready_to_stop: bool) -> None:
        # A rank that knows of a wish to stop waits for each step's meeting. So the first step at which all know of it
        # is found by all at once, however far apart they were.
        while self._unread and (is_ready_to_stop or self._unread[0].meeting.done()):
            self._read_next()
        all_are_ready = is_ready_to_stop and all(report.is_ready_to_stop for report in self._read[-1].reports)
        self._hear_steps(until=None if all_are_ready else self._steps)

    def _hear_steps(self, until: int | None) -> None:
        while (steps := self._read or self._unread) and (until is None or steps[0].due <= until):
            if not self._read:
                self._read_next()
            step = self._read.popleft()
            self._cadence.hear(step.reports)
            self._hear(list(step.headers))

    def _read_next(self) -> None:
        step = self._unread.popleft()
        cards = [card for _, card in step.meeting.wait()]
        step.reports = [Report(*_REPORT.unpack_from(card)) for card in cards]
        step.headers = [card[_REPORT.size :] for card in cards]
        self._read.append(step)
        self._others_ask_to_stop = any(report.asks_to_stop for report in step.reports)

    def _working_time(self) -> float:
        usage = self._group.usage
        return time.perf_counter() - usage.waited - usage.saving
