"""The guards of a loop that uses `Run`. Other libraries' loops have only the comparison of replicas."""

from torch import Tensor

from potluck.data.context import LoaderContext
from potluck.parallel.reducer import GradientReducer
from potluck.training.checkpoint.state_registry import StateRegistry
from potluck.training.guards import batches, unprepared
from potluck.training.guards.replicas import ReplicaGuard
from potluck.training.guards.unsaved import UnsavedStateGuard
from potluck.training.preparation import Preparer
from potluck.training.step import StepEngine


class LoopGuards:
    def __init__(
        self,
        context: LoaderContext,
        reducer: GradientReducer,
        engine: StepEngine,
        preparer: Preparer,
        replicas: ReplicaGuard,
        states: StateRegistry,
        is_saved: bool,
    ) -> None:
        self._context = context
        self._engine = engine
        self._replicas = replicas
        self._step = -1
        self._loaders = batches.TwoLoadersGuard(context)
        self._optimizers = unprepared.UnpreparedOptimizerGuard(context, reducer, is_saved)
        self._optimizers.watch()
        if is_saved:
            context.loop_tracker.callbacks.append(UnsavedStateGuard(context, reducer, states))
        if context.comm.may_have_peers:
            norms = unprepared.LayerGuard(context, reducer, lambda: preparer.has_compiled_model)
            context.loop_tracker.callbacks += [self._loaders, norms, batches.MetricsGuard(context)]

    def after_backward(self, loss: Tensor, count: object) -> None:
        """Collective."""
        if count is None:
            self._loaders.after_backward()
        if self._engine.stepped and self._engine.step != self._step:
            is_first, self._step = self._step < 0, self._engine.step
            self._replicas.after_step(self._step)
            if is_first and self._context.loop_tracker.latest() is None:
                batches.look_for_same_batch(self._context, loss)
