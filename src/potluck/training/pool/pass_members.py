"""Where in a prepared loader's pass a pool's members change.

A lost machine first leaves a gap: collectives end without it, and batches are cut among the others. Before the next
training batch, all ranks form a new group.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from potluck.data import randomness
from potluck.data.callback import Callback
from potluck.data.loader_pass import LoaderPass
from potluck.data.shares import Share
from potluck.training.pool.group_change import GroupChange
from potluck.training.pool.lost_shares import LostShares
from potluck.training.runtime import Runtime


class PassMembers(Callback):
    """A subclass says where its steps end, and what newcomers get."""

    def __init__(self, runtime: Runtime, updates: Callable[[], object]) -> None:
        """`updates` changes whenever the weights do."""
        self._runtime = runtime
        self._comm = runtime.comm
        self._group = GroupChange(runtime, self._restart)
        self._lost_shares = LostShares(runtime.context, updates, self._restart, self._lost_names)
        #: The generators before the latest batch was loaded, if they were captured.
        self._generators: dict[str, Any] = {}
        runtime.members = self
        runtime.loop_tracker.callbacks.append(self)

    def _has_ended_a_step(self) -> bool:
        raise NotImplementedError

    def _regroup(self, admits: bool) -> None:
        raise NotImplementedError

    def _restart(self) -> NoReturn:
        raise NotImplementedError

    @property
    def changes(self) -> int:
        return self._group.count

    def before_batch(self, loop: LoaderPass, can_cut: bool) -> bool:
        runtime = self._runtime
        is_set_back = self._lost_shares.end_batch(loop, can_cut)
        again = self._lost_shares.generators_at(loop) if is_set_back else None
        # Under local sync no step is done again, and this would be a tenth of what Potluck adds to a short one.
        is_spared = runtime.reducer.method.has_diverged and not (self._comm.lost or runtime.stop_signal.restart_agreed)
        self._generators = again or ({} if is_spared else randomness.capture_rank(runtime.device))
        if self._group.must_enter and loop.has_trained:
            return True
        if not is_set_back:
            self._mark_step_start(loop)
        return is_set_back

    def is_stale(self, loop: LoaderPass, share: Share) -> bool:
        return any(share.sizes[rank] for rank in self._comm.lost) or self._regroups_at(loop)

    def change(self, loop: LoaderPass) -> dict[str, Any]:
        runtime, comm = self._runtime, self._comm
        self._generators = self._generators or randomness.capture_rank(runtime.device)
        if self._group.must_enter:
            self._group.enter()
        elif self._regroups_at(loop):
            # What is due between these steps, such as a checkpoint, belongs to the old group.
            for hook in runtime.loop_tracker.hooks("on_batch_start"):
                hook(loop)
            self._regroup(admits=loop.has_trained and loop.batches > 0)
        else:
            parts = [part * (rank not in comm.lost) for rank, part in enumerate(runtime.context.proportions.current)]
            runtime.context.proportions.current = tuple(parts if any(parts) else [1.0, *parts[1:]])
        self._mark_step_start(loop)
        return self._generators

    def on_pass_end(self, loop: LoaderPass) -> None:
        self._lost_shares.end_pass(loop)

    def _mark_step_start(self, loop: LoaderPass) -> None:
        if self._is_between_steps(loop) and torch.is_grad_enabled():
            may_be_void = self._comm.stats.tolerates_loss and self._runtime.reducer.method.global_gradients
            self._lost_shares.begin_step(loop, self._generators, may_be_void and self._comm.size > 1)

    def _is_between_steps(self, loop: LoaderPass) -> bool:
        return self._has_ended_a_step() and all(each is loop for each in self._runtime.loop_tracker.open)

    def _regroups_at(self, loop: LoaderPass) -> bool:
        is_wanted = self._comm.lost or (self._runtime.stop_signal.restart_agreed and loop.batches > 0)
        return bool(
            is_wanted
            and self._comm.stats.tolerates_loss
            and self._is_between_steps(loop)
            and self._lost_shares.is_training(loop)
        )

    def _lost_names(self) -> str:
        return " and ".join(dict.fromkeys(self._runtime.topology.names[rank] for rank in sorted(self._comm.lost)))
