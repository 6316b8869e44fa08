"""Deals batches by index: rank 0 draws them as the plain loader would, and each rank gets a share."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import RandomSampler

from potluck import wire
from potluck.data.shares import Share, cut, span
from potluck.errors import PotluckError
from potluck.group import Group


class Deal:
    """One pass over a sampler.

    Batches are drawn `lead` at a time, and always from the script's own loop, so that the ranks meet at the same
    batch however far their DataLoader workers read ahead.
    """

    def __init__(self, source: Iterable[Any], group: Group, proportions: tuple[float, ...], lead: int) -> None:
        self._source = source
        self._group = group
        self._proportions = proportions
        self._lead = lead
        self._draws: Iterator[Any] = iter(())
        self._waiting: deque[Any] = deque()
        self._sizes: deque[tuple[int, ...]] = deque()
        self._drawn = 0
        self._taken = 0
        self._ended = False
        self._unspent: tuple[Any, Tensor] | None = None

    def start(self, whole: bool) -> Iterator[Any]:
        """This rank's indices for each batch; or, if `whole`, each draw uncut."""
        if self._group.rank == 0:
            # Not lazily: a sampler that shuffles in __iter__ must do so before the loader draws its seed.
            self._draws = iter(self._source)
        return self._hand_out(whole)

    def next_share(self) -> Share:
        """The share of the batch that the loader has just returned."""
        self._taken += 1
        while not self._ended and self._drawn < self._taken + self._lead:
            self._draw()
        return Share(self._sizes.popleft(), self._group.rank, self._ended and self._taken == self._drawn)

    def abandon(self) -> None:
        """Leave a shuffling sampler's own generator where a plain loop that stops early leaves it."""
        if self._unspent is not None:
            self._unspent[0].set_state(self._unspent[1])

    def _hand_out(self, whole: bool) -> Iterator[Any]:
        while True:
            if not self._waiting and not self._ended:
                self._draw()
            if not self._waiting:
                self._unspent = None
                return
            batch = self._waiting.popleft()
            if not whole and not hasattr(batch, "__len__"):
                batch = list(batch)
            sizes = () if whole else cut(len(batch), self._proportions)
            self._sizes.append(sizes)
            if whole or self._group.size == 1:
                yield batch
            else:
                yield batch[span(sizes, self._group.rank)]

    def _draw(self) -> None:
        wanted = max(self._lead, 1)
        batches = [self._kept(batch) for batch in itertools.islice(self._draws, 1)]
        sampler = getattr(self._source, "sampler", self._source)
        if not self._drawn and type(sampler) is RandomSampler and sampler.generator and not sampler.replacement:
            self._unspent = sampler.generator, sampler.generator.get_state()
        batches += [self._kept(batch) for batch in itertools.islice(self._draws, wanted - 1)]
        if self._group.size > 1:
            try:
                message = wire.encode(batches)
            except PotluckError as error:
                raise PotluckError(f"the sampler's indices must reach every rank, but {error}") from None
            batches = wire.decode(self._group.share("the start of a loader's batches", message))
        self._waiting.extend(batches)
        self._drawn += len(batches)
        self._ended = len(batches) < wanted

    def _kept(self, batch: Any) -> Any:
        """A copy, since some samplers refill one list."""
        if not self._lead or isinstance(batch, str | bytes | tuple | dict | Tensor | np.ndarray):
            return batch
        return list(batch) if isinstance(batch, Iterable) else batch


class Dealer:
    """Stands in for a DataLoader's sampler. Persistent workers keep it, so it outlives each deal."""

    deal: Deal

    def __init__(self, source: Any, whole: bool) -> None:
        self._source = source
        self._whole = whole

    def __iter__(self) -> Iterator[Any]:
        return self.deal.start(self._whole)

    def __len__(self) -> int:
        return len(self._source)
