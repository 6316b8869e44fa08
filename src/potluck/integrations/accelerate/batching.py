"""Accelerate's batching: a loader's batches go to the ranks in turn, and a short last global batch is filled up."""

import enum
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from potluck.data.shares import cut


class LastBatch(enum.Enum):
    """What becomes of a last global batch that is short."""

    #: It is filled with the first one's samples, up to whole batches; or only until it divides evenly.
    REPEAT, REPEAT_FEW = enum.auto(), enum.auto()
    #: It stays short, and a rank with no samples gets a filler that does not count; or gets nothing.
    FILLER, UNEVEN = enum.auto(), enum.auto()


@dataclass(frozen=True)
class GlobalBatch:
    #: The global batch, and each rank's number of its samples.
    samples: list[Any]
    sizes: tuple[int, ...]
    #: How many of the samples are no repeats.
    real: int


@dataclass(frozen=True)
class BatchingRules:
    ranks: int
    #: None where batches have no set size.
    batch_size: int | None
    drop_last: bool
    #: Each batch is a global batch.
    splits: bool
    ending: LastBatch

    def count(self, batches: int, rank: int) -> int:
        """A rank's number of batches, given the loader's length."""
        if self.splits:
            return batches
        whole, spare = divmod(batches, self.ranks)
        return whole + (not self.drop_last and spare > (rank if self.ending is LastBatch.UNEVEN else 0))

    def global_batches(self, batches: Iterable[list[Any]]) -> Iterator[GlobalBatch]:
        width, source = 1 if self.splits else self.ranks, iter(batches)
        first = group = list(itertools.islice(source, width))
        while group:
            following = list(itertools.islice(source, width))
            is_short = len(group) < width or len(group[-1]) < (self.batch_size or 0)
            if following or not is_short or self.ranks == 1:
                yield self._as_it_is(group)
            elif not self.drop_last:
                yield self._filled(group, first)
            group = following

    def _as_it_is(self, group: list[list[Any]]) -> GlobalBatch:
        samples = _joined(group)
        if self.splits and self.ending is LastBatch.UNEVEN and self.batch_size:
            each = self.batch_size // self.ranks
            sizes = tuple(len(samples[rank * each : (rank + 1) * each]) for rank in range(self.ranks))
        elif self.splits:
            sizes = cut(len(samples), (1.0,) * self.ranks)
        else:
            sizes = (*map(len, group), *[0] * (self.ranks - len(group)))
        return GlobalBatch(samples, sizes, len(samples))

    def _filled(self, group: list[list[Any]], first: list[list[Any]]) -> GlobalBatch:
        samples = _joined(group)
        if self.ending in (LastBatch.FILLER, LastBatch.UNEVEN):
            return self._as_it_is(group)
        if self.batch_size is None:
            group = group + list(itertools.islice(itertools.cycle(first), self.ranks - len(group)))
            return GlobalBatch(_joined(group), tuple(map(len, group)), len(samples))
        each = self.batch_size // self.ranks if self.splits else self.batch_size
        each = -(-len(samples) // self.ranks) if self.ending is LastBatch.REPEAT_FEW else each
        repeats = itertools.islice(itertools.cycle(_joined(first)), each * self.ranks - len(samples))
        return GlobalBatch([*samples, *repeats], (each,) * self.ranks, len(samples))


def _joined(batches: list[list[Any]]) -> list[Any]:
    return [sample for batch in batches for sample in batch]
