"""What becomes of the share of a machine that is lost in the middle of a batch.

In training, the step is void: the optimizer is held back, and the loader yields the step's batches again. In an
evaluation, the batch ends before the lost share, and its rest comes as the next batch. So each sample counts once, and
in its order.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from potluck.data import randomness
from potluck.data.context import LoaderContext
from potluck.data.loader_pass import LoaderPass
from potluck.distributed import launcher_client
from potluck.training.pool.buffers import BufferCopies


@dataclass
class _StepStart:
    loop: LoaderPass
    batches: int
    samples: int
    generators: dict[str, Any]
    updates: object


class LostShares:
    def __init__(
        self,
        context: LoaderContext,
        updates: Callable[[], object],
        restart: Callable[[], NoReturn],
        lost_names: Callable[[], str],
    ) -> None:
        """`updates` changes whenever the weights do. `restart` is for a loss that cannot be made up for."""
        self._context = context
        self._updates = updates
        self._restart = restart
        self._lost_names = lost_names
        #: The loaders whose passes have trained.
        self._trained: set[str] = set()
        self._start: _StepStart | None = None
        self._is_void = self._is_lacking = False
        self._buffers = BufferCopies()
        self._can_cut: dict[str, bool] = {}
        #: The batch for which results were last joined, and the shares that were left out of them.
        self._joined: tuple[int, frozenset[int]] = -1, frozenset()
        #: An evaluation's pass, and the samples at the end of its batch that must come again.
        self._rest: tuple[LoaderPass, int] | None = None

    def is_training(self, loop: LoaderPass) -> bool:
        """Before a pass's first backward, that is a guess."""
        return loop.has_trained or (loop.name in self._trained and torch.is_grad_enabled() and loop.batches <= 1)

    def end_batch(self, loop: LoaderPass, can_cut: bool) -> bool:
        """Before each of a pass's batches is loaded. Says whether the pass has been set back."""
        self._can_cut[loop.name] = can_cut
        self._trained.update([loop.name] if loop.has_trained else [])
        if self._is_void:
            assert self._start is not None
            if self._start.updates != self._updates():
                # The script has changed the weights in the void step.
                self._is_void = False
                self._restart()
            if self._start.loop is not loop:
                return False
            self._is_void, is_set_back = False, True
        elif is_set_back := self._rest is not None and self._rest[0] is loop:
            assert self._rest is not None
            loop.samples -= self._rest[1]
            self._rest = None
        elif self._is_lacking:
            self._note_lack()
        self._is_lacking = launcher_client.may_lack_results = False
        return is_set_back

    def begin_step(self, loop: LoaderPass, generators: dict[str, Any], may_be_void: bool) -> None:
        self._start = _StepStart(loop, loop.batches, loop.samples, generators, self._updates()) if may_be_void else None
        self._buffers.take(self._context.micro_batches.models if may_be_void else ())

    def generators_at(self, loop: LoaderPass) -> dict[str, Any] | None:
        """If the pass stands at the start of a step that has begun before."""
        start = self._start
        is_there = start is not None and start.loop is loop and start.samples == loop.samples
        return start.generators if start is not None and is_there else None

    def void_step(self) -> None:
        start, tracker = self._start, self._context.loop_tracker
        if start is None or tracker.open != [start.loop] or start.updates != self._updates():
            self._restart()
        self._buffers.put_back()
        start.loop.batches, start.loop.samples = start.batches, start.samples
        randomness.restore_rank(start.generators, self._context.device)
        self._is_void = launcher_client.may_lack_results = True
        self._rest = None

    def end_pass(self, loop: LoaderPass) -> None:
        if self._is_void and self._start is not None and self._start.loop is loop:
            self._is_void = False
            self._context.notes.warn("the loop ended in a step that lost a machine, so that step was never made.")
        elif self._is_lacking or (self._rest is not None and self._rest[0] is loop):
            self._note_lack()
        self._is_lacking, self._rest = False, None

    def left_out(self) -> Container[int]:
        """After the exchange in `run.gather` or `run.mean`: the ranks whose values do not count."""
        lost, tracker = self._context.comm.lost, self._context.loop_tracker
        loop = tracker.latest()
        if loop is None or not loop.is_open or loop.share is None:
            if lost:
                self._note_lack()
            return lost
        sizes = loop.share.sizes
        missing = frozenset(rank for rank in lost if sizes[rank])
        launcher_client.may_lack_results |= bool(missing)
        if self.is_training(loop):
            self._is_lacking |= bool(missing)
            return lost
        if self._joined[0] == tracker.moment and self._joined[1] != missing:
            # The script holds rows of this batch that the next result would not match.
            self._restart()
        self._joined = tracker.moment, missing
        if not missing:
            return lost
        if not self._can_cut[loop.name] or not any(sizes[: min(missing)]) or self._context.micro_batches.count > 1:
            self._is_lacking = True
            return lost
        self._rest = loop, sum(sizes[min(missing) :])
        return lost.union(range(min(missing), len(sizes)))

    def _note_lack(self) -> None:
        self._context.notes.once(
            f"{self._lost_names()} was lost, so one result of run.gather or run.mean lacks its samples. "
            "The weights do not depend on that, unless the script decides something by it."
        )
