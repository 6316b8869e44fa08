"""The prepared loader: the user's DataLoader, yielding this rank's share of each batch, on the device."""

import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from potluck.data import alignment, batch_dims, randomness, streams, workers
from potluck.data.batch_sampler import SamplerPass
from potluck.data.context import LoaderContext
from potluck.data.loader_pass import LoaderPass, LoaderPosition
from potluck.data.loader_proxy import LoaderProxy
from potluck.data.members import Members
from potluck.data.samplers import EpochSetter, SamplerState
from potluck.data.shares import Share
from potluck.utils import wire
from potluck.utils.compat import torch_compat

_Batches = Generator[tuple[Any, Share], None, None]


def read_ahead(loader: DataLoader[Any]) -> int:
    return loader.num_workers * (loader.prefetch_factor or 0)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


class PreparedLoader(LoaderProxy):
    """Reads like the loader that it was made from: `len`, `dataset`, `batch_size` and `sampler` are the global ones."""

    def __init__(
        self,
        loader: DataLoader[Any],
        context: LoaderContext,
        most_read_ahead: int,
        persists: bool = False,
        batch_dim: Any = None,
    ) -> None:
        """`persists`: some rank keeps its workers from pass to pass."""
        super().__init__(loader)
        self._context = context
        self._epochs = EpochSetter(loader)
        self._local_state = SamplerState(loader)
        self._name = context.epoch_tracker.register(self)
        self._ready_made = loader.batch_sampler is None
        self._batch_dim = batch_dim
        self._has_seeded_workers = False
        self._passes = 0
        self._fit_to_ranks(most_read_ahead, persists)

    def _fit_to_ranks(self, most_read_ahead: int, persists: bool) -> None:
        loader, context = self._plain, self._context
        self._lead = 256 + most_read_ahead if context.comm.size > 1 else int(context.marks_last)
        self._ahead = most_read_ahead
        self._persists = persists
        self._slicer: streams.SlicingCollate | None = None
        self._fitted_at = self._members_now()
        changes: dict[str, Any] = {"worker_init_fn": workers.ignoring_ctrl_c(loader)}
        if self._is_stream or self._ready_made:
            compared = self._is_stream and context.comm.size > 1
            changes["collate_fn"] = self._slicer = streams.SlicingCollate(
                loader.collate_fn,
                context.proportions.current,
                context.comm.data_parallel_rank,
                self._ready_made,
                compared,
                self._batch_dim,
            )
        if not self._is_stream and context.comm.rank > 0:
            changes["generator"] = None
        self._inner = self._copy_loader(**changes)

    def _members_now(self) -> object:
        members = self._context.members
        return members and (members().changes, self._context.comm.lost)

    def __len__(self) -> int:
        return len(self._plain)

    def capture(self) -> dict[str, Any]:
        return {
            "own": self._local_state.capture(),
            "epoch": self._epochs.capture(),
            "seeded": self._has_seeded_workers,
            "passes": self._passes,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._local_state.restore(state["own"])
        self._epochs.restore(state["epoch"])
        self._has_seeded_workers = state["seeded"]
        self._passes = state.get("passes", 0)

    def diverge_from_main(self, batches_done: int = 0) -> None:
        """Seed this rank for the pass that has just opened. A resumed run gets the same seed."""
        place = self._name, self._context.epoch_tracker.epoch, self._passes, batches_done
        randomness.diverge_from_main(self._context.comm, place)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        epoch_tracker = self._context.epoch_tracker
        if not epoch_tracker.awaits(self._name):
            self._epochs.notice_script()
            return self._open(LoaderPosition(self.capture(), randomness.get_states()), resumes=False)
        start = epoch_tracker.take_position(self._name)
        if start is None:
            epoch_tracker.restore_random(in_pass=False)
            return iter(())
        batches = self.resume_from(start)
        epoch_tracker.restore_random(in_pass=True)
        return batches

    def resume_from(self, start: LoaderPosition) -> Iterator[Any]:
        """The rest of an earlier pass. The caller must then put the random generators right."""
        self.restore(start.loader)
        randomness.set_states(start.at_open)
        return self._open(start, resumes=True)

    def _open(self, start: LoaderPosition, resumes: bool) -> Iterator[Any]:
        context = self._context
        loop = LoaderPass(self._name, start, length_of(self._plain), context.loop_tracker.moment)
        loop.batches, loop.samples, loop.has_trained = start.batches, start.samples, start.batches > 0
        batches = self._batches_from(start, loop, resumes)
        if context.members is not None:
            batches = self._through_changes(batches, loop, context.members())
        return self._loop(batches, loop, resumes)

    def _batches_from(self, start: LoaderPosition, loop: LoaderPass, resumes: bool) -> _Batches:
        context = self._context
        if self._fitted_at != self._members_now():
            mine = read_ahead(self._plain), self._plain.persistent_workers
            ahead, persists = zip(*context.comm.all_gather_json("a loader's new ranks", mine), strict=True)
            self._fit_to_ranks(max(ahead), any(persists))
        self._epochs.begin_pass()
        self._passes += 1
        # Workers cut with their own copy of the slicer, made when they start.
        if self._slicer is not None and not (self._persists and self._has_seeded_workers):
            self._slicer.proportions, self._slicer.rank = context.proportions.current, context.comm.data_parallel_rank
        if self._is_stream:
            return self._open_stream(start)
        self.diverge_from_main()
        sampler_pass = SamplerPass(
            self._source, context.comm, context.proportions, self._lead, start, self._ahead, self._ready_made
        )
        loop.abandon = sampler_pass.abandon
        batches = self._with_shares(self._load(sampler_pass.start), sampler_pass.next_share)
        if resumes and not sampler_pass.catch_up():
            context.notes.once(
                "a loader's order is not the one in the checkpoint, so this epoch may repeat or miss samples. "
                "Keep the data the same, and let the sampler shuffle a fresh list for each epoch."
            )
        return batches

    def _through_changes(self, batches: _Batches, loop: LoaderPass, members: Members) -> _Batches:
        """When a pool's members change, every rank opens the pass again at its position, as a newcomer does."""
        can_cut = not (self._is_stream or self._ready_made)
        while True:
            if not members.before_batch(loop, can_cut):
                if (loaded := next(batches, None)) is None:
                    return
                if not members.is_stale(loop, loaded[1]):
                    yield loaded
                    continue
            batches.close()
            generators = members.change(loop)
            start = dataclasses.replace(loop.start, batches=loop.batches, samples=loop.samples)
            self.restore(start.loader)
            randomness.set_states(start.at_open)
            self._fitted_at = None
            batches = self._batches_from(start, loop, resumes=True)
            # At its start, the pass has just drawn what it drew the first time.
            if loop.samples:
                randomness.restore_rank(generators, self._context.device)
                self.diverge_from_main(loop.batches)

    def _load(self, indices: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if not self._inner.num_workers:
            self._own_sampler.start = indices
            return self._start_inner()
        in_flight = workers.IndicesInFlight(indices)
        self._own_sampler.start = in_flight.start

        def load_here() -> Iterator[Any]:
            self._own_sampler.start = in_flight.rest
            # Its own generator, or it would draw a seed that an unbroken run does not.
            changes = {"num_workers": 0, "timeout": 0, "persistent_workers": False, "generator": torch.Generator()}
            return iter(self._copy_loader(collate_fn=self._inner.collate_fn, **changes))

        return in_flight.outliving_workers(self._start_inner(), self._context.stop_signal.is_wanted, load_here)

    def _start_inner(self) -> Iterator[Any]:
        """Persistent workers draw their seed once in a run, so a resumed run must not draw it again."""
        inner, generator = self._inner, self._inner.generator
        if self._has_seeded_workers and not torch_compat.has_persistent_workers(inner):
            inner.generator = torch.Generator().manual_seed(
                self._context.epoch_tracker.epoch * 1000 + self._context.comm.rank
            )
        try:
            return iter(inner)
        finally:
            inner.generator = generator
            self._has_seeded_workers = torch_compat.has_persistent_workers(inner)

    def _with_shares(self, batches: Iterator[Any], next_share: Callable[[], Share]) -> _Batches:
        for batch in batches:
            share = next_share()
            if self._ready_made:
                batch, share.sizes = batch[0], tuple(batch[1])
            yield batch, share

    def _open_stream(self, start: LoaderPosition) -> _Batches:
        comm, generator = self._context.comm, self._plain.generator
        if comm.size > 1:
            mine = randomness.get_states(), generator.get_state() if generator else None
            states, generator_state = wire.decode(comm.broadcast_bytes("the start of a stream", wire.encode(mine)))
            randomness.set_states(states)
            if generator:
                generator.set_state(generator_state)
        stream = streams.Stream(self._start_inner(), start.samples)
        self.diverge_from_main()
        return stream.read_alone(self._context.marks_last) if comm.size == 1 else stream.read_together(comm)

    def _update_slicer(self, slicer: streams.SlicingCollate, loop: LoaderPass) -> None:
        proportions = self._context.proportions
        if not self._ahead:
            slicer.proportions = proportions.current
        elif loop.has_trained and slicer.proportions != proportions.current:
            when = "never change: turn persistent_workers off" if self._persists else "change at the next pass"
            self._context.notes.once(f"this loader's workers cut its batches, so its shares {when}.")

    def _voice_doubt(self, batch: Any, share: Share) -> None:
        if doubt := batch_dims.doubt_about(batch, max(share.size, 1), self._context.micro_batches.models):
            self._context.notes.warn(doubt)

    def _loop(self, batches: _Batches, loop: LoaderPass, resumes: bool) -> Iterator[Any]:
        context, loop_tracker, callbacks = (
            self._context,
            self._context.loop_tracker,
            self._context.loop_tracker.callbacks,
        )
        moves = context.device.type != "cpu"
        guesses_cut = self._ready_made and self._slicer is not None and self._slicer.batch_dim is None
        on_load, on_want = loop_tracker.hooks("on_batch_start"), loop_tracker.hooks("on_batch_end")
        loop_tracker.begin(loop)
        try:
            for batch, share in batches:
                for hook in on_load:
                    hook(loop)
                if context.comm.ranks_per_share > 1:
                    batch = alignment.align(batch, context.comm, context.device)
                loop_tracker.advance(loop, share)
                if guesses_cut and loop.batches == loop.start.batches + 1 and len(share.sizes) > 1:
                    self._voice_doubt(batch, share)
                if context.micro_batches.count > 1:
                    for piece in context.micro_batches.cut(batch, loop):
                        yield context.batch_to_device(piece, loop) if moves else piece
                else:
                    yield context.batch_to_device(batch, loop) if moves else batch
                loop.batch_is_spent = True
                if self._slicer is not None:
                    self._update_slicer(self._slicer, loop)
                for hook in on_want:
                    hook(loop)
            randomness.adopt_main_generators(context.comm, context.device, "the end of a loader")
            loop.is_finished = True
        finally:
            loop_tracker.close(loop)
            was_a_peek = loop.batches == loop.start.batches + 1 and not (loop.is_finished or loop.batch_is_spent)
            self._epochs.end_pass(was_a_peek)
            self._passes -= was_a_peek
            abandon, loop.abandon = loop.abandon, None
            if abandon is not None and not loop.is_finished:
                abandon()
            if was_a_peek and resumes:
                loop.has_trained = False
                context.epoch_tracker.put_back(self._name, loop.start)
            for callback in [] if loop_tracker.is_finalizing() else callbacks:
                callback.on_pass_end(loop)
