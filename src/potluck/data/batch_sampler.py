"""Divides batches by index: rank 0 draws them as the plain loader would, and each rank gets a share."""

import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import RandomSampler

from potluck.data import randomness
from potluck.data.fingerprint import digest
from potluck.data.loader_pass import LoaderPosition
from potluck.data.shares import Proportions, Share, cut, span
from potluck.distributed.communicator import Communicator
from potluck.utils import wire
from potluck.utils.errors import PotluckError


class SamplerPass:
    """One pass over a sampler.

    Batches are drawn `lead` at a time, and always from the script's own loop. So the ranks exchange them at the
    same batch, however far their DataLoader workers read ahead.
    """

    def __init__(
        self,
        source: Iterable[Any],
        comm: Communicator,
        proportions: Proportions,
        lead: int,
        start: LoaderPosition,
        ahead: int = 0,
        whole: bool = False,
    ) -> None:
        """`ahead` is the most batches that any rank's workers read ahead. `whole` leaves each draw uncut."""
        self._source = source
        self._comm = comm
        self._proportions = proportions
        # Fixed so far ahead that no rank has cut that batch yet.
        self._coming = deque([proportions.current] * (ahead + 1))
        self._lead = lead
        self._start = start
        self._whole = whole
        self._looks_ahead = bool(lead or whole)
        self._same_order: bool | None = None
        self._draws: Iterator[Any] = iter(())
        self._waiting: deque[Any] = deque()
        self._shares: deque[Share] = deque()
        self._drawn = 0
        self._taken = 0
        self._ended = False
        self._unspent: tuple[Any, Tensor] | None = None

    def start(self) -> Iterator[Any]:
        """This rank's indices for each batch."""
        if self._comm.rank == 0:
            # Not lazily: a sampler that shuffles in __iter__ must do so before the loader draws its seed.
            self._draws = iter(self._source)
        return self._hand_out() if self._looks_ahead else self._pass_on()

    def catch_up(self) -> bool:
        """Make the first draw, and skip what `start` has done. Says whether the order is the saved one."""
        if self._same_order is not None or self._comm.rank > 0:
            return self._same_order is not False
        start = self._start
        if start.at_draw is None:
            start.at_draw = randomness.get_states()
        else:
            randomness.set_states(start.at_draw)
        head = [self._listed(batch) for batch in itertools.islice(self._draws, 1)]
        first = digest(head[0] if self._whole else list(head[0])[:1])[0] if head else 0
        self._same_order, start.first = start.first in (None, first), first
        sampler = getattr(self._source, "sampler", self._source)
        if type(sampler) is RandomSampler and sampler.generator and not sampler.replacement:
            self._unspent = sampler.generator, sampler.generator.get_state()
        self._draws = itertools.chain(head, self._draws)
        # By samples, so that the batch size may change between a save and a load.
        left = start.batches if self._whole else start.samples
        while left > 0 and (batch := next(self._draws, None)) is not None:
            batch = self._listed(batch)
            left -= 1 if self._whole else len(batch)
            if left < 0:
                self._draws = itertools.chain([batch[left:]], self._draws)
        return self._same_order

    @property
    def next_share(self) -> Callable[[], Share]:
        """A function that gives the share of the batch that the loader has just returned."""
        return self._look_ahead if self._looks_ahead else self._shares.popleft

    def _look_ahead(self) -> Share:
        self._taken += 1
        while not self._ended and self._drawn < self._taken + self._lead:
            self._draw()
        if self._comm.size > 1:
            self._coming.append(self._proportions.current)
        share = self._shares.popleft()
        share.is_last = self._ended and self._taken == self._drawn
        return share

    def abandon(self) -> None:
        """Leave a shuffling sampler's own generator where a plain loop that stops early leaves it."""
        if self._unspent is not None:
            self._unspent[0].set_state(self._unspent[1])

    def _pass_on(self) -> Iterator[Any]:
        """One rank, with no need to look ahead. This is most of what a step costs there, so it does little."""
        self.catch_up()
        for batch in self._draws:
            batch = batch if type(batch) is list else self._listed(batch)
            self._shares.append(Share((len(batch),), 0, False, batch))
            yield batch
        self._unspent = None

    def _hand_out(self) -> Iterator[Any]:
        while True:
            if not self._waiting and not self._ended:
                self._draw()
            if not self._waiting:
                self._unspent = None
                return
            batch = self._waiting.popleft()
            proportions = self._coming.popleft() if self._comm.size > 1 else (1.0,)
            sizes = () if self._whole else cut(len(batch), proportions)
            self._shares.append(Share(sizes, self._comm.data_parallel_rank, False, batch))
            if self._whole or self._comm.size == 1:
                yield batch
            else:
                yield batch[span(sizes, self._comm.data_parallel_rank)]

    def _draw(self) -> None:
        wanted = max(self._lead, 1)
        if not self._drawn:
            self.catch_up()
            # The first batch would call for the next draw at once.
            wanted += self._lead * (self._comm.size > 1)
        batches = list(map(self._listed, itertools.islice(self._draws, wanted)))
        if self._comm.size > 1:
            try:
                message = zlib.compress(wire.encode(batches), 1)
            except PotluckError as error:
                raise PotluckError(f"the sampler's indices must reach every rank, but {error}") from None
            message = self._comm.broadcast_bytes("the start of a loader's batches", message)
            batches = wire.decode(zlib.decompress(message))
        self._waiting.extend(batches)
        self._drawn += len(batches)
        self._ended = len(batches) < wanted

    def _listed(self, batch: Any) -> Any:
        """A copy, since some samplers refill one list."""
        if type(batch) is not list and isinstance(batch, str | bytes | tuple | dict | Tensor | np.ndarray):
            return batch
        return list(batch) if hasattr(batch, "__iter__") else batch
