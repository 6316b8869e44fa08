"""What `run.log` has been given, until it can be written: in order, and without a wait for the other ranks."""

import math
import struct
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from potluck.connect import at_clean_end
from potluck.data.cursor import Pass, Watcher
from potluck.errors import Notes, PotluckError
from potluck.group import Group, Meeting
from potluck.report.trackers import Tracker, flatten

#: A checksum of the names, and the weight. A meeting's card holds that and so many numbers.
_START, _NUMBERS_A_CARD = struct.Struct("<Id"), 40


class PendingMeans:
    """The ranks' weighted means of some named numbers, on their way."""

    def __init__(self, group: Group, label: str, numbers: Mapping[str, float], weight: float) -> None:
        self._group = group
        self._label = label
        self._names = sorted(numbers)
        start, values = _START.pack(zlib.crc32(repr(self._names).encode()), weight), [numbers[n] for n in self._names]
        parts = [values[first : first + _NUMBERS_A_CARD] for first in range(0, len(values) or 1, _NUMBERS_A_CARD)]
        self._meetings = [group.begin(label, start + struct.pack(f"<{len(part)}d", *part)) for part in parts]

    def done(self) -> bool:
        return all(map(Meeting.done, self._meetings))

    def wait(self) -> dict[str, float]:
        means: list[float] = []
        for meeting in self._meetings:
            cards = self._group.one_a_lane([card for _, card in meeting.wait()])
            checksums, weights = zip(*map(_START.unpack_from, cards), strict=True)
            if len(set(checksums)) > 1:
                raise PotluckError(f"{self._label} got different names on different ranks. Pass the same on all.")
            for values in zip(*(memoryview(card[_START.size :]).cast("d") for card in cards), strict=True):
                # Left out, not multiplied by zero: the mean of nothing is NaN.
                total = sum(weight * value for weight, value in zip(weights, values, strict=True) if weight)
                means.append(total / sum(weights) if any(weights) else math.nan)
        return dict(zip(self._names, means, strict=True))


class _Entry(NamedTuple):
    step: int
    values: dict[str, Any]
    means: PendingMeans | None


class Logbook(Watcher):
    def __init__(self, trackers: Sequence[Tracker], group: Group, notes: Notes) -> None:
        self._trackers = trackers
        self._group = group
        self._notes = notes
        self._entries: deque[_Entry] = deque()
        if group.size > 1:
            at_clean_end(group, self.flush)

    def add(self, values: Mapping[str, Any], step: int, weight: float | None, waits: bool) -> None:
        """With a `weight`, the numbers are averaged over the ranks."""
        averages = weight is not None and self._group.size > 1
        if not self._trackers and not averages:
            return
        flat, means = flatten(values), None
        if weight is not None and averages:
            numbers = {name: value for name, value in flat.items() if type(value) in (int, float)}
            means = PendingMeans(self._group, "run.log", numbers, weight)
        self._entries.append(_Entry(step, flat, means))
        self.flush(waits)

    def flush(self, waits: bool = True) -> None:
        entries = self._entries
        while entries and (waits or entries[0].means is None or entries[0].means.done()):
            step, values, means = entries.popleft()
            for name, mean in ({} if means is None else means.wait()).items():
                # One that is the same on all ranks, such as the epoch, stays as it was.
                values[name] = values[name] if math.isclose(values[name], mean, rel_tol=1e-14) else mean
            for tracker in self._trackers:
                try:
                    tracker(values, step)
                except OSError as error:
                    self._notes.once(f"run.log could not write ({error}). Training goes on.")

    def batch_wanted(self, loop: Pass) -> None:
        self.flush(waits=False)

    def pass_ended(self, loop: Pass) -> None:
        if loop.is_finished:
            self.flush()

    def epochs_ended(self, finished: bool) -> None:
        if finished:
            self.flush()

    def about_to_save(self) -> None:
        self.flush()
