"""The prepared loader: the user's DataLoader, yielding this rank's share of each batch, on the device."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from potluck import wire
from potluck.data import randomness, streams, tree
from potluck.data.cursor import Cursor, Pass
from potluck.data.dealer import Deal, Dealer
from potluck.data.samplers import EpochTeller
from potluck.data.shares import Share
from potluck.group import Group


@dataclass(frozen=True)
class Table:
    """What all of a run's loaders have in common."""

    group: Group
    device: torch.device
    proportions: tuple[float, ...]
    cursor: Cursor
    #: Accumulation must know which batch is the last before the loop asks for another.
    marks_last: bool


def read_ahead(loader: DataLoader[Any]) -> int:
    return loader.num_workers * (loader.prefetch_factor or 0)


class PreparedLoader(DataLoader[Any]):
    """Reads like the loader that it was made from: `len`, `dataset`, `batch_size` and `sampler` are the global ones."""

    def __init__(self, loader: DataLoader[Any], table: Table, most_read_ahead: int) -> None:
        # No `super().__init__`: this is a DataLoader only so that libraries which check the type accept it.
        self._plain = loader
        self._table = table
        self._epochs = EpochTeller(loader)
        self._lead = 256 + most_read_ahead if table.group.size > 1 else int(table.marks_last)
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._ready_made = loader.batch_sampler is None
        self._source = loader.sampler if self._ready_made else loader.batch_sampler
        self._dealer = Dealer(self._source, whole=self._ready_made)
        # A copy keeps a subclass, workers, pinning and every other option. DataLoader forbids setting its samplers.
        self._inner = copy.copy(loader)
        changes: dict[str, Any] = {"_iterator": None, "in_order": True}
        if self._is_stream or self._ready_made:
            compared = self._is_stream and table.group.size > 1
            changes["collate_fn"] = streams.SlicingCollate(
                loader.collate_fn, table.proportions, table.group.rank, self._ready_made, compared
            )
        if not self._is_stream:
            changes["sampler" if self._ready_made else "batch_sampler"] = self._dealer
            if table.group.rank > 0:
                changes["generator"] = None
        vars(self._inner).update(changes)

    def __getattr__(self, name: str) -> Any:
        if name == "_plain":
            raise AttributeError(name)
        return getattr(self._plain, name)

    def __len__(self) -> int:
        return len(self._plain)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._epochs.begin_pass()
        if self._is_stream:
            return self._loop(self._open_stream(), None)
        randomness.part_from_main(self._table.group)
        assert self._source is not None
        deal = self._dealer.deal = Deal(self._source, self._table.group, self._table.proportions, self._lead)
        return self._loop(self._with_shares(iter(self._inner), deal), deal)

    def _with_shares(self, batches: Iterator[Any], deal: Deal) -> Iterator[tuple[Any, Share]]:
        for batch in batches:
            share = deal.next_share()
            if self._ready_made:
                batch, share.sizes = batch[0], tuple(batch[1])
            yield batch, share

    def _open_stream(self) -> Iterator[tuple[Any, Share]]:
        group, generator = self._table.group, self._plain.generator
        if group.size == 1:
            return streams.read_alone(iter(self._inner), self._table.marks_last)
        mine = randomness.get_states(), generator.get_state() if generator else None
        states, generator_state = wire.decode(group.share("the start of a stream", wire.encode(mine)))
        randomness.set_states(states)
        if generator:
            generator.set_state(generator_state)
        batches, shared = iter(self._inner), randomness.SharedStates()
        randomness.part_from_main(group)
        return streams.read_together(batches, group, shared)

    def _loop(self, batches: Iterator[tuple[Any, Share]], deal: Deal | None) -> Iterator[Any]:
        table, loop, count, finished = self._table, Pass(), 0, False
        moves = table.device.type != "cpu"
        try:
            for batch, share in batches:
                count += 1
                table.cursor.advance(loop, share)
                yield tree.to_device(batch, table.device) if moves else batch
            finished = True
        finally:
            table.cursor.close(loop, finished)
            self._epochs.end_pass(was_a_peek=count == 1 and not finished)
            if deal is not None and not finished:
                deal.abandon()
        randomness.adopt_main_generator(table.group, "the end of a loader")
