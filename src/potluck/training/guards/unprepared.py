"""Finds optimizers and BatchNorm layers that take part in training, and that `run.prepare` has never seen."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from potluck.data.callback import Callback
from potluck.data.context import LoaderContext
from potluck.data.loader_pass import LoaderPass
from potluck.parallel.batchnorm import SharedBatchNorm, is_batch_norm
from potluck.parallel.reducer import GradientReducer

#: Only the newest run of a process is watched.
_step_hook: RemovableHandle | None = None


class UnpreparedOptimizerGuard:
    def __init__(self, context: LoaderContext, reducer: GradientReducer, is_saved: bool) -> None:
        """`is_saved`: the run may go on from a checkpoint."""
        self._context = context
        self._reducer = reducer
        self._is_saved = is_saved
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def watch(self) -> None:
        global _step_hook
        if _step_hook is not None:
            _step_hook.remove()
        # On one device with nothing to lose, the hook would only cost time.
        if self._is_saved or self._context.comm.size > 1:
            _step_hook = register_optimizer_step_pre_hook(functools.partial(_before_step, weakref.ref(self)))

    def look_at(self, optimizer: Optimizer) -> None:
        registry = self._reducer.registry
        if optimizer in self._seen or not any(loop.has_trained for loop in self._context.loop_tracker.open):
            return
        self._seen.add(optimizer)
        # A wrapper, such as SAM, shares its groups with the optimizer inside.
        known = {id(group) for prepared in registry.optimizers for group in prepared.param_groups}
        groups = [group for group in optimizer.param_groups if id(group) not in known]
        weights = [p for group in groups for p in group["params"] if isinstance(p, nn.Parameter) and p.grad is not None]
        name, fix = type(optimizer).__name__, "Pass it to run.prepare, along with its model."
        if self._context.comm.size > 1 and any(weight not in registry for weight in weights):
            self._context.notes.warn(
                f"this {name} trains weights that were never prepared, so each rank trains its own copy. {fix}"
            )
        elif self._is_saved and weights:
            self._context.notes.once(f"this {name} is not in the checkpoints, and would start anew. {fix}")


def _before_step(reference: weakref.ref[UnpreparedOptimizerGuard], optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and (guard := reference()) is not None:
        guard.look_at(optimizer)


class LayerGuard(Callback):
    """Finds layers that take a share for the batch. It watches all modules, so only for a pass's first batch."""

    def __init__(
        self, context: LoaderContext, reducer: GradientReducer, has_compiled_model: Callable[[], bool]
    ) -> None:
        self._context = context
        self._reducer = reducer
        self._has_compiled_model = has_compiled_model
        self._hook: RemovableHandle | None = None

    def on_pass_start(self, loop: LoaderPass) -> None:
        # A global hook would make torch.compile warn, and compile again.
        if self._hook is None and not self._has_compiled_model():
            self._hook = nn.modules.module.register_module_forward_pre_hook(self._look_at)

    def on_batch_end(self, loop: LoaderPass) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    on_pass_end = on_batch_end

    def _look_at(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or not module.training or self._reducer.strategy.data_parallel_group.size == 1:
            return
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.scale_grad_by_freq:
            self._context.notes.warn("scale_grad_by_freq counts each rank's share, not the batch. Leave it out.")
        if is_batch_norm(module) and not (SharedBatchNorm.is_on(module) or self._reducer.norms.has(module)):
            self._context.notes.warn(
                f"a {type(module).__name__} in training mode is in no prepared model, so it sees only this rank's "
                "share of each batch. Pass its model to run.prepare too, or copy the model after run.prepare."
            )
