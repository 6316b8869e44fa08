"""Loaders whose batches cannot be divided by index. Every rank reads each global batch, and keeps its slice."""

import itertools
import struct
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from potluck.data import batch_dims, fingerprint
from potluck.data.randomness import SharedStates
from potluck.data.shares import Share, cut, span
from potluck.distributed.communicator import Communicator, HeaderExchange
from potluck.utils.errors import PotluckError, RankMismatchError

_REPORT = struct.Struct("<qQdd")
_ENDED = -1


@dataclass
class SlicingCollate:
    """Runs in the DataLoader's workers. Gives this rank's share, all the shares' sizes, and the batch's digest."""

    collate: Callable[[Any], Any]
    proportions: tuple[float, ...]
    rank: int
    #: The data set yields whole batches (`batch_size=None`).
    ready_made: bool
    with_digest: bool
    #: For a ready-made batch: the dimension that holds its samples, or one for each field.
    batch_dim: Any = None

    def __call__(self, samples: Any) -> tuple[Any, tuple[int, ...], fingerprint.Digest]:
        digest = fingerprint.digest(samples) if self.with_digest else (0, 0.0, 0.0)
        if not self.ready_made:
            sizes = cut(len(samples), self.proportions)
            return self.collate(samples[span(sizes, self.rank)]), sizes, digest
        batch = self.collate(samples)
        size = batch_dims.count_samples(batch, self.batch_dim)
        if len(self.proportions) == 1:
            return batch, (size or 1,), digest
        if size is None:
            raise PotluckError(
                f"a loader with batch_size=None gave a {type(batch).__name__} that cannot be divided among ranks. "
                "Yield tensors or lists with one entry a sample, or yield single samples and set batch_size."
            )
        sizes = cut(size, self.proportions)
        return batch_dims.take(batch, self.batch_dim, size, span(sizes, self.rank)), sizes, digest


class Stream:
    """One pass over a stream. It draws from generators of its own, so its order does not depend on the loop."""

    def __init__(self, batches: Iterator[Any], samples_done: int) -> None:
        self._batches = batches
        self._states = SharedStates()
        while samples_done > 0 and (item := self._read()) is not None:
            samples_done -= sum(item[1])
            if samples_done < 0:
                self._batches = itertools.chain([item], batches)

    def read_alone(self, look_ahead: bool) -> Generator[tuple[Any, Share], None, None]:
        current = self._read()
        try:
            while current is not None:
                following = self._read() if look_ahead else None
                yield current[0], Share(tuple(current[1]), 0, look_ahead and following is None, current[2])
                current = following if look_ahead else self._read()
        finally:
            self._states.hand_back()

    def read_together(self, comm: Communicator) -> Generator[tuple[Any, Share], None, None]:
        """Reads one batch ahead, so that the ranks can compare it while they work on the one before."""

        def read() -> tuple[Any, HeaderExchange]:
            item = self._read()
            report = (_ENDED, 0, 0.0, 0.0) if item is None else (sum(item[1]), *item[2])
            return item, comm.exchange_headers("a stream's next batch", _REPORT.pack(*report))

        current, exchange = read()
        try:
            for number in itertools.count(1):
                _compare([_REPORT.unpack(report) for _, report in exchange.wait()], number)
                if current is None:
                    return
                following, exchange = read()
                yield current[0], Share(tuple(current[1]), comm.data_parallel_rank, following is None, current[2])
                current = following
        finally:
            self._states.hand_back()

    def _read(self) -> Any:
        with self._states.in_use():
            return next(self._batches, None)


def _compare(reports: list[tuple[Any, ...]], number: int) -> None:
    main = reports[0]
    for rank, report in enumerate(reports):
        if report[0] != main[0] or not fingerprint.agree(report[1:], main[1:]):
            ended = [str(who) for who, sent in ((0, main), (rank, report)) if sent[0] == _ENDED]
            what = f"ended before batch {number} on rank {ended[0]} alone" if ended else f"differs at batch {number}"
            raise RankMismatchError(
                f"different data on ranks 0 and {rank}: a stream {what}. Every rank must read the same whole stream, "
                "which Potluck then divides: copy the same files, seed its shuffling, and do not shard it by rank.",
                rank,
            )
