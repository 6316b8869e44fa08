"""The prepared loader: the user's DataLoader, yielding this rank's share of each batch, on the device."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from potluck.data import alignment, micro, randomness, streams
from potluck.data.batch_sampler import Deal, Dealer
from potluck.data.epoch_tracker import Course
from potluck.data.loop_tracker import Bookmark, Cursor, Pass
from potluck.data.samplers import EpochTeller, OwnState
from potluck.data.shares import Proportions, Share
from potluck.distributed.communicator import Group
from potluck.utils import wire
from potluck.utils.errors import Notes


@dataclass(frozen=True)
class Table:
    """What all of a run's loaders have in common."""

    group: Group
    device: torch.device
    proportions: Proportions
    cursor: Cursor
    course: Course
    notes: Notes
    #: Accumulation must know which batch is the last before the loop asks for another.
    marks_last: bool
    micro_batches: micro.MicroBatches
    #: Puts a batch on the device.
    feed: Callable[[Any, Pass], Any]


def read_ahead(loader: DataLoader[Any]) -> int:
    return loader.num_workers * (loader.prefetch_factor or 0)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


class PreparedLoader(DataLoader[Any]):
    """Reads like the loader that it was made from: `len`, `dataset`, `batch_size` and `sampler` are the global ones."""

    def __init__(self, loader: DataLoader[Any], table: Table, most_read_ahead: int, persists: bool = False) -> None:
        """`persists`: some rank keeps its workers from pass to pass."""
        # No `super().__init__`: this is a DataLoader only so that libraries which check the type accept it.
        self._plain = loader
        self._table = table
        self._epochs = EpochTeller(loader)
        self._own_state = OwnState(loader)
        self._name = table.course.enrol(self)
        self._lead = 256 + most_read_ahead if table.group.size > 1 else int(table.marks_last)
        self._ahead = most_read_ahead
        self._persists = persists
        self._slicer: streams.SlicingCollate | None = None
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._ready_made = loader.batch_sampler is None
        self._source = loader.sampler if self._ready_made else loader.batch_sampler
        self._dealer = Dealer(self._source, whole=self._ready_made)
        self._has_seeded_workers = False
        # A copy keeps a subclass, workers, pinning and every other option. DataLoader forbids setting its samplers.
        self._inner = copy.copy(loader)
        changes: dict[str, Any] = {"_iterator": None, "in_order": True}
        if self._is_stream or self._ready_made:
            compared = self._is_stream and table.group.size > 1
            changes["collate_fn"] = self._slicer = streams.SlicingCollate(
                loader.collate_fn, table.proportions.current, table.group.lane, self._ready_made, compared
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

    def capture(self) -> dict[str, Any]:
        return {"own": self._own_state.capture(), "epoch": self._epochs.capture(), "seeded": self._has_seeded_workers}

    def restore(self, state: dict[str, Any]) -> None:
        self._own_state.restore(state["own"])
        self._epochs.restore(state["epoch"])
        self._has_seeded_workers = state["seeded"]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        course = self._table.course
        if not course.awaits(self._name):
            self._epochs.notice_script()
            return self._open(Bookmark(self.capture(), randomness.get_states()), resumes=False)
        start = course.take_bookmark(self._name)
        if start is None:
            course.restore_random(in_pass=False)
            return iter(())
        batches = self.go_on_from(start)
        course.restore_random(in_pass=True)
        return batches

    def go_on_from(self, start: Bookmark) -> Iterator[Any]:
        """The rest of an earlier pass. The caller must then put the random generators right."""
        self.restore(start.loader)
        randomness.set_states(start.at_open)
        return self._open(start, resumes=True)

    def _open(self, start: Bookmark, resumes: bool) -> Iterator[Any]:
        table, deal = self._table, None
        self._epochs.begin_pass()
        # Workers cut with their own copy of the slicer, made when they start.
        if self._slicer is not None and not (self._persists and self._has_seeded_workers):
            self._slicer.proportions, self._slicer.rank = table.proportions.current, table.group.lane
        if self._is_stream:
            batches = self._open_stream(start)
        else:
            randomness.part_from_main(table.group)
            assert self._source is not None
            deal = self._dealer.deal = Deal(
                self._source, table.group, table.proportions, self._lead, start, self._ahead
            )
            batches = self._with_shares(self._start_inner(), deal)
            if resumes and not deal.catch_up():
                table.notes.once(
                    "a loader's order is not the one in the checkpoint, so this epoch may repeat or miss samples. "
                    "Keep the data the same, and let the sampler shuffle a fresh list for each epoch."
                )
        loop = Pass(self._name, start, length_of(self._plain), table.cursor.moment)
        loop.batches, loop.samples, loop.has_trained = start.batches, start.samples, start.batches > 0
        return self._loop(batches, loop, deal, resumes)

    def _start_inner(self) -> Iterator[Any]:
        """Persistent workers draw their seed once in a run, so a resumed run must not draw it again."""
        inner, generator = self._inner, self._inner.generator
        if self._has_seeded_workers and inner._iterator is None:
            inner.generator = torch.Generator().manual_seed(self._table.course.epoch * 1000 + self._table.group.rank)
        try:
            return iter(inner)
        finally:
            inner.generator = generator
            self._has_seeded_workers = inner._iterator is not None

    def _with_shares(self, batches: Iterator[Any], deal: Deal) -> Iterator[tuple[Any, Share]]:
        for batch in batches:
            share = deal.next_share()
            if self._ready_made:
                batch, share.sizes = batch[0], tuple(batch[1])
            yield batch, share

    def _open_stream(self, start: Bookmark) -> Iterator[tuple[Any, Share]]:
        group, generator = self._table.group, self._plain.generator
        if group.size > 1:
            mine = randomness.get_states(), generator.get_state() if generator else None
            states, generator_state = wire.decode(group.share("the start of a stream", wire.encode(mine)))
            randomness.set_states(states)
            if generator:
                generator.set_state(generator_state)
        stream = streams.Stream(self._start_inner(), start.samples)
        randomness.part_from_main(group)
        return stream.read_alone(self._table.marks_last) if group.size == 1 else stream.read_together(group)

    def _update_slicer(self, slicer: streams.SlicingCollate, loop: Pass) -> None:
        proportions = self._table.proportions
        if not self._ahead:
            slicer.proportions = proportions.current
        elif loop.has_trained and slicer.proportions != proportions.current:
            when = "never change: turn persistent_workers off" if self._persists else "change at the next pass"
            self._table.notes.once(f"this loader's workers cut its batches, so its shares {when}.")

    def _loop(
        self, batches: Iterator[tuple[Any, Share]], loop: Pass, deal: Deal | None, resumes: bool
    ) -> Iterator[Any]:
        table, cursor, watchers = self._table, self._table.cursor, self._table.cursor.watchers
        moves = table.device.type != "cpu"
        on_load, on_want = cursor.hooks("batch_loaded"), cursor.hooks("batch_wanted")
        cursor.begin(loop)
        try:
            for batch, share in batches:
                for hook in on_load:
                    hook(loop)
                if table.group.lane_width > 1:
                    batch = alignment.align(batch, table.group, table.device)
                cursor.advance(loop, share)
                if table.micro_batches.count > 1:
                    for piece in table.micro_batches.cut(batch, loop):
                        yield table.feed(piece, loop) if moves else piece
                else:
                    yield table.feed(batch, loop) if moves else batch
                loop.batch_is_spent = True
                if self._slicer is not None:
                    self._update_slicer(self._slicer, loop)
                for hook in on_want:
                    hook(loop)
            randomness.adopt_main_generator(table.group, "the end of a loader")
            loop.is_finished = True
        finally:
            cursor.close(loop)
            was_a_peek = loop.batches == loop.start.batches + 1 and not (loop.is_finished or loop.batch_is_spent)
            self._epochs.end_pass(was_a_peek)
            if deal is not None and not loop.is_finished:
                deal.abandon()
            if was_a_peek and resumes:
                loop.has_trained = False
                table.course.put_back(self._name, loop.start)
            for watcher in watchers:
                watcher.pass_ended(loop)
