"""Local sync: each rank steps on its own share, and the ranks merge their changes of weight while they go on.

The weights are cut into slices that take turns. Each step sends as many as the link carries meanwhile, and they are
merged a few steps later. So the link is evenly loaded, and a change is only those few steps late, however long the
interval between a slice's turns.
"""

import math
import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from potluck.errors import Notes
from potluck.group import Group, Meeting, Parcel
from potluck.pacing.laps import Lap
from potluck.pacing.probe import LinkSpeed
from potluck.strategies.cadence import FIRST_INTERVAL, MOST_DRIFT, Cadence, Report
from potluck.strategies.slices import Slice, slices_of

_REPORT = struct.Struct("<dfff")
#: Above this, a merge overshoots too far in directions on which the ranks agree.
_MOST_RATE = 1.5
_BYTES_A_PARCEL = 1 << 20


def merge_factors(samples: Sequence[float], is_adaptive: bool) -> list[float]:
    """What each rank's change counts for.

    Under SGD that is its part of the samples. Adam divides by the gradient's noise, which on a part w of the batch is
    larger by 1 / sqrt(w); so a rank's step is too short by sqrt(w), and its factor is w / sqrt(w).
    """
    total = math.fsum(samples)
    parts = [count / total if total else 1 / len(samples) for count in samples]
    if not is_adaptive:
        return parts
    roots = list(map(math.sqrt, parts))
    return [root * min(1.0, _MOST_RATE / math.fsum(roots)) for root in roots]


class _Flight(NamedTuple):
    due: int
    meeting: Meeting
    slices: list[Slice]
    parcel: Parcel | None


class LocalSync:
    def __init__(
        self, group: Group, link: LinkSpeed, hear: Callable[[list[bytes]], Sequence[Lap]], notes: Notes
    ) -> None:
        """`hear` takes in every rank's header for a step, and gives their laps."""
        #: The replicas differ; and some change has yet to be merged, though it may be set aside.
        self.is_apart = self.has_unsent = False
        self._group = group
        self._hear = hear
        self._notes = notes
        self._cadence = Cadence(link)
        self._slices: list[Slice] = []
        self._keys: set[int] = set()
        self._flights: deque[_Flight] = deque()
        self._total = self._turn = self._steps = self._thorough_at = self._cycle_began = 0
        self._credit = self.samples = self._stalled = 0.0
        self._coding_seconds, self._coded_bytes = 0.0, 1.0
        self._drift = [0.0, 0.0]
        self._longest = FIRST_INTERVAL

    def knows(self, key: int) -> bool:
        return key in self._keys

    def adopt(self, key: int, parameter: Tensor, is_embedding: bool, is_adaptive: bool) -> None:
        """Before the parameter's first update, while it is the same on all ranks."""
        self._keys.add(key)
        for piece in slices_of(parameter, is_embedding, is_adaptive):
            self._slices.append(piece)
            self._total += piece.size

    @property
    def thorough_is_cheap(self) -> bool:
        return 50 * self._cadence.interval(self._total) <= self._steps - self._thorough_at

    def step(self, header: bytes, weight: float) -> None:
        """After a step's backward, and before its update."""
        if not self.is_apart:
            with self._group.usage.spent_coding():
                for piece in self._slices:
                    piece.unpark()
        self.is_apart = self.has_unsent = True
        self._steps += 1
        while self._flights and self._flights[0].due <= self._steps:
            self._land(self._flights.popleft())
        report = Report(self.samples, self._longest, self._stalled, self._coding_seconds / self._coded_bytes)
        meeting = self._group.begin("run.backward", _REPORT.pack(*report) + header)
        self.samples, self._stalled = self.samples + weight, 0.0
        slices = self._next_slices()
        parcel = self._send(slices, thorough=False) if slices else None
        self._flights.append(_Flight(self._steps + self._cadence.delay(self._total), meeting, slices, parcel))

    def land_all(self) -> None:
        while self._flights:
            self._land(self._flights.popleft())

    def agree(self, label: str, thorough: bool) -> None:
        """Give all ranks the same weights. Unless it is `thorough`, what was not sent yet is only set aside."""
        if thorough:
            samples = self._group.meet_json(label, self.samples)
            groups: list[list[Slice]] = [[]]
            for piece in self._slices:
                if sum(other.size for other in groups[-1]) >= _BYTES_A_PARCEL:
                    groups.append([])
                groups[-1].append(piece)
            for slices, parcel in [(slices, self._send(slices, thorough=True)) for slices in groups]:
                self._merge(slices, parcel.wait(), samples)
            self.has_unsent, self._thorough_at = False, self._steps
        with self._group.usage.spent_coding():
            for piece in self._slices:
                piece.park()
        self.is_apart = False

    def _next_slices(self) -> list[Slice]:
        allowance, slices = self._cadence.bytes_a_step(self._total), []
        self._credit += allowance
        while self._slices and self._credit >= (piece := self._slices[self._turn % len(self._slices)]).size:
            if piece.is_in_flight:
                self._credit = min(self._credit, piece.size + allowance)
                break
            piece.is_in_flight, self._credit = True, self._credit - piece.size
            slices.append(piece)
            self._turn = (self._turn + 1) % len(self._slices)
            if self._turn == 0:
                self._end_cycle()
        return slices

    def _end_cycle(self) -> None:
        steps, drift = self._steps - self._cycle_began, math.sqrt(self._drift[0] / max(self._drift[1], 1e-30))
        self._cycle_began, self._drift = self._steps, [0.0, 0.0]
        if math.isfinite(drift):
            self._longest = max(2.0, min(2 * self._longest, 1e6, steps * MOST_DRIFT / max(drift, 1e-9)))
        if self._cadence.is_held_back_by_drift(self._total):
            self._notes.once("the replicas drift apart quickly, so local sync exchanges more often, and may wait.")

    def _send(self, slices: list[Slice], thorough: bool) -> Parcel:
        started, parts = time.perf_counter(), []
        with self._group.usage.spent_coding():
            for piece in slices:
                raw, change, weights = piece.encode(thorough)
                parts.append(raw)
                self._coded_bytes += len(raw)
                self._drift = [self._drift[0] + change, self._drift[1] + weights]
        self._coding_seconds += time.perf_counter() - started
        return self._group.post(b"".join(parts), same_size=not thorough)

    def _land(self, flight: _Flight) -> None:
        started = time.perf_counter()
        cards = [card for _, card in flight.meeting.wait()]
        reports = [Report(*_REPORT.unpack_from(card)) for card in cards]
        self._cadence.hear(self._hear([card[_REPORT.size :] for card in cards]), reports)
        messages = [] if flight.parcel is None else flight.parcel.wait()
        self._stalled += time.perf_counter() - started
        self._merge(flight.slices, messages, [report.samples for report in reports])

    def _merge(self, slices: list[Slice], raws: Sequence[bytes], samples: Sequence[float]) -> None:
        started, messages = time.perf_counter(), [memoryview(raw) for raw in raws]
        with self._group.usage.spent_coding():
            for piece in slices:
                then = piece.samples_then or [0.0] * len(samples)
                since = [now - before for now, before in zip(samples, then, strict=True)]
                piece.merge(messages, merge_factors(since, piece.is_adaptive), self._group.rank)
                piece.is_in_flight, piece.samples_then = False, samples
        self._coding_seconds += time.perf_counter() - started
