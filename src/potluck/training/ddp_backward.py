"""Backward for a loop that does its own accumulating, as with DistributedDataParallel.

`p.grad` is never scaled. It holds this rank's gradients until a backward that syncs, and then the ranks' mean.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from potluck.data.shares import Share
from potluck.training.loss_scale import LossScale, all_finite
from potluck.training.runtime import Runtime
from potluck.training.weighted_backward import has_gradients_to_give, weighted_backward
from potluck.utils.compat import torch_compat

#: A batch's later backwards share the last one's buckets and error feedback.
_MOST_SLOTS = 4


class DDPStyleBackward:
    """Takes the place of `StepEngine` in a loop that another library owns."""

    def __init__(self, runtime: Runtime) -> None:
        self.scale = LossScale() if runtime.resolved.scaled else None
        self._runtime = runtime
        self._reducer = runtime.reducer
        self._is_unsynced = self._overflowed = self._has_news = False
        self._samples = 0.0
        self._share: Share | None = None
        self._slot = 0

    def backward(self, loss: Tensor, part: float, syncs: bool, run: Callable[[Tensor], Any]) -> None:
        """`part` is what this rank's loss counts for, of 1. `run` calls `backward` on the tensor that it gets."""
        if not self._has_news:
            self._overflowed, self._has_news = False, True
        loop = self._runtime.loop_tracker.on_backward()
        share = loop.share if loop is not None and loop.is_open else None
        self._samples += 1 if share is None else share.size
        if share is not None and share.whole is not None:
            # A micro-batch. Its mean counts for its own samples.
            loss, part, syncs = loss * share.fraction, part * bool(share.size), syncs and share.ends_batch
        if self._ranks == 1 and self.scale is None:
            # A micro-batch without labels may have a loss of NaN.
            if part:
                self._emulating(run, loss)
            return
        contributes = has_gradients_to_give(self._reducer, part, share)
        if self._reducer.strategy.is_model_parallel:
            self._backward_divided(loss, part, contributes, run)
            return
        if part:
            self._reducer.watch_loss(loss, self._runtime.engine.step + 1)

        def run_backward() -> None:
            factor = part * self._ranks if self._reducer.method.global_gradients else float(part > 0)
            backward = functools.partial(self._emulating, run)
            weighted_backward(self._reducer, loss, part, factor * self._unit, contributes, backward)

        self._multiply(self._unit)
        self._reducer.registry.take_strays()
        if syncs:
            self._sync(run_backward, share, contributes)
        else:
            self._reducer.backward(run_backward)
            self._multiply(1 / self._unit)
            self._is_unsynced = True

    def _backward_divided(self, loss: Tensor, part: float, contributes: bool, run: Callable[[Tensor], Any]) -> None:
        """The ranks exchange in every backward anyway, so each one leaves final gradients."""
        reducer, backward = self._reducer, functools.partial(self._emulating, run)
        reducer.refuse_stray_gradients()
        earlier, samples, self._samples = reducer.registry.take_gradients(), self._samples, 0.0
        totals, _ = reducer.backward_and_sync(
            lambda: weighted_backward(reducer, loss, part, part * self._unit, contributes, backward), 0, samples, False
        )
        reducer.registry.add_gradients(totals)
        self._multiply(1 / self._unit)
        if self.scale is not None and not reducer.strategy.on_all_ranks(all_finite(self._values())):
            self._overflowed = True
        reducer.registry.add_gradients(earlier)

    def sync_pending(self, part: float) -> None:
        """Before gradients are clipped or used: sync any that no backward has."""
        if self._reducer.strategy.is_model_parallel:
            self._reducer.refuse_stray_gradients()
        elif self._ranks > 1 and self._reducer.registry.take_strays():
            self._runtime.notes.once(
                "a gradient came from loss.backward(), so it is averaged only at the step, and never scaled for fp16. "
                "Call the library's own backward instead."
            )
            self._multiply(part * self._ranks if self._reducer.method.global_gradients else 1.0)
            self._is_unsynced = True
        if self._is_unsynced:
            self._multiply(self._unit)
            self._sync(lambda: None, None, overlap=False)

    def may_step(self, part: float) -> bool:
        """Call it before each optimizer's step. After an overflow it drops the gradients."""
        self.sync_pending(part)
        if self._has_news:
            self._has_news = False
            self._runtime.engine.step += 1
            if self._ranks > 1:
                self._runtime.replica_guard.after_step(self._runtime.engine.step)
            if self.scale is not None:
                self.scale.update(self._overflowed)
        if self._overflowed:
            self._reducer.registry.take_gradients()
        # Under local sync the others do not hear of it. The step counts, without gradients, to keep all in step.
        return not self._overflowed or not self._reducer.method.global_gradients

    def forget_step(self) -> None:
        """Its gradients lack a lost machine's share, and it is to be run again."""
        self._reducer.registry.take_gradients()
        self._samples, self._is_unsynced, self._has_news = 0.0, False, False

    @property
    def _ranks(self) -> int:
        return self._runtime.comm.size

    @property
    def _unit(self) -> float:
        return 1.0 if self.scale is None else self.scale.value

    def _sync(self, run_backward: Callable[[], None], share: Share | None, overlap: bool) -> None:
        self._slot = min(self._slot + 1, _MOST_SLOTS - 1) if share is not None and share is self._share else 0
        samples, self._samples, self._share, self._is_unsynced = self._samples, 0.0, share, False
        if self._ranks == 1:
            run_backward()
        else:
            totals, _ = self._reducer.backward_and_sync(run_backward, self._slot, samples, overlap)
            self._reducer.registry.take_gradients()
            self._reducer.registry.add_gradients(totals)
        self._multiply(1 / (self._unit * (self._ranks if self._reducer.method.global_gradients else 1)))
        if self.scale is not None and not all_finite(self._values()):
            self._overflowed = True

    def _emulating(self, run: Callable[[Tensor], Any], loss: Tensor) -> None:
        with self._runtime.autocast.for_backward():
            run(loss)

    def _values(self) -> list[Tensor]:
        local, gradients = self._reducer.strategy.local, (p.grad for p in self._reducer.registry.parameters)
        return [torch_compat.sparse_values(g) if g.is_sparse else local(g).detach() for g in gradients if g is not None]

    def _multiply(self, factor: float) -> None:
        if factor != 1 and (values := self._values()):
            torch_compat.foreach_mul_(values, factor)
