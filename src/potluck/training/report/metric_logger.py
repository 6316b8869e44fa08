"""What `run.log` has been given, until it can be written: in order, and without a wait for the other ranks."""

import math
import struct
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from potluck.data.callback import Callback
from potluck.data.loader_pass import LoaderPass
from potluck.distributed.communicator import Communicator, HeaderExchange
from potluck.distributed.process_group import at_clean_end
from potluck.training.report.trackers import Tracker, flatten
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes

#: A checksum of the names. A header holds that and so many numbers.
_CHECKSUM, _NUMBERS_PER_HEADER = struct.Struct("<Q"), 46

#: Some named numbers, and what they count for on this rank.
Row = tuple[Mapping[str, float], float]


class PendingMeans:
    """The ranks' weighted means of some rows, on their way."""

    def __init__(self, comm: Communicator, label: str, rows: Sequence[Row]) -> None:
        self._comm = comm
        self._label = label
        self._names = [sorted(numbers) for numbers, _ in rows]
        checksum = _CHECKSUM.pack(zlib.crc32(repr(self._names).encode()))
        values = [value for numbers, weight in rows for value in (weight, *(numbers[n] for n in sorted(numbers)))]
        parts = [values[first : first + _NUMBERS_PER_HEADER] for first in range(0, len(values), _NUMBERS_PER_HEADER)]
        self._exchanges = [
            comm.exchange_headers(label, checksum + struct.pack(f"<{len(part)}d", *part)) for part in parts
        ]

    def done(self) -> bool:
        return all(map(HeaderExchange.done, self._exchanges))

    def wait(self) -> list[dict[str, float]]:
        columns: deque[tuple[float, ...]] = deque()
        for exchange in self._exchanges:
            headers = self._comm.one_per_share([header for _, header in exchange.wait()])
            if len(set(map(_CHECKSUM.unpack_from, headers))) > 1:
                raise PotluckError(f"{self._label} got different names on different ranks. Pass the same on all.")
            columns.extend(zip(*(memoryview(header[_CHECKSUM.size :]).cast("d") for header in headers), strict=True))
        rows = []
        for names in self._names:
            weights = columns.popleft()
            rows.append({name: _mean(columns.popleft(), weights) for name in names})
        return rows


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    # Left out, not multiplied by zero: the mean of nothing is NaN.
    total = sum(weight * value for weight, value in zip(weights, values, strict=True) if weight)
    return total / sum(weights) if any(weights) else math.nan


class _Entry(NamedTuple):
    step: int
    values: dict[str, Any]
    is_averaged: bool


class MetricLogger(Callback):
    def __init__(
        self, trackers: Sequence[Tracker], comm: Communicator, notes: Notes, spacing: Callable[[], int]
    ) -> None:
        """`spacing` gives the batches whose means may travel together."""
        self._trackers = trackers
        self._comm = comm
        self._notes = notes
        self._spacing = spacing
        self._entries: deque[_Entry] = deque()
        # The means of those entries that are averaged, from the latest to the earliest.
        self._unsent: list[Row] = []
        self._pending: deque[PendingMeans] = deque()
        self._arrived: deque[dict[str, float]] = deque()
        self._batches_since_sending = 0
        if comm.may_have_peers:
            at_clean_end(comm, self.flush)

    def add(self, values: Mapping[str, Any], step: int, weight: float | None, waits: bool) -> None:
        """With a `weight`, the numbers are averaged over the ranks."""
        averages = weight is not None and self._comm.size > 1
        if not self._trackers and not averages:
            return
        self._entries.append(_Entry(step, flat := flatten(values), averages))
        if weight is not None and averages:
            self._unsent.append(({name: value for name, value in flat.items() if type(value) in (int, float)}, weight))
            if waits or self._spacing() == 1:
                self._send()
        self._write(waits)

    def flush(self) -> None:
        """On all ranks."""
        self._send()
        self._write(waits=True)

    def _send(self) -> None:
        if self._unsent:
            rows, self._unsent, self._batches_since_sending = self._unsent, [], 0
            self._pending.append(PendingMeans(self._comm, "run.log", rows))

    def _write(self, waits: bool) -> None:
        while self._pending and (waits or self._pending[0].done()):
            self._arrived.extend(self._pending.popleft().wait())
        while self._entries and (self._arrived or not self._entries[0].is_averaged):
            step, values, is_averaged = self._entries.popleft()
            for name, mean in (self._arrived.popleft() if is_averaged else {}).items():
                # One that is the same on all ranks, such as the epoch, stays as it was.
                values[name] = values[name] if math.isclose(values[name], mean, rel_tol=1e-14) else mean
            for tracker in self._trackers:
                try:
                    tracker(values, step)
                except OSError as error:
                    self._notes.once(f"run.log could not write ({error}). Training goes on.")

    def on_batch_end(self, loop: LoaderPass) -> None:
        self._batches_since_sending += 1
        if self._unsent and self._batches_since_sending >= self._spacing():
            self._send()
        if self._entries:
            self._write(waits=False)

    def on_pass_end(self, loop: LoaderPass) -> None:
        if loop.is_finished:
            self.flush()

    def on_train_end(self, finished: bool) -> None:
        if finished:
            self.flush()

    def on_regroup(self, state: None) -> None:
        self._batches_since_sending = 0

    def on_save(self, label: str) -> None:
        self.flush()
