"""Settles a run's strategy: at once if it was named, and else with the first model."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from potluck.config.sync_methods import DEFAULT_SYNC
from potluck.data.context import LoaderContext
from potluck.hardware.autocast import AUTOCAST_DTYPES
from potluck.parallel.balancing.topology import Topology
from potluck.parallel.balancing.tuner import AutoTuner
from potluck.parallel.reducer import GradientReducer
from potluck.parallel.resolved_settings import ResolvedSettings
from potluck.parallel.strategies.base import PrepareOptions, Strategy
from potluck.utils.errors import SettingError


class StrategySelector:
    """Builds the strategy that was asked for, or for `auto` the simplest that fits the first model."""

    def __init__(
        self,
        context: LoaderContext,
        resolved: ResolvedSettings,
        topology: Topology,
        tuner: AutoTuner,
        reducer: GradientReducer,
    ) -> None:
        self._context = context
        self._resolved = resolved
        self._topology = topology
        self._tuner = tuner
        self._reducer = reducer
        self._is_settled = resolved.main.strategy not in (None, "auto")
        asked, size = resolved.main.replicas, context.comm.size
        if asked and size % asked:
            raise SettingError(
                f"replicas is {asked}, which does not divide the run's {size} device(s). "
                f"Use one of {', '.join(str(n) for n in range(1, size + 1) if size % n == 0)}."
            )
        if resolved.main.strategy and self._is_settled:
            self._adopt(resolved.main.strategy, says=True)

    @property
    def may_be_model_parallel(self) -> bool:
        is_choosing = self._resolved.main.strategy == "auto" and not self._is_settled
        return self._reducer.strategy.is_model_parallel or (is_choosing and self._context.comm.size > 1)

    def options_for(
        self,
        model: nn.Module,
        loaders: Sequence[DataLoader[Any]],
        optimizers: Sequence[Optimizer],
        dtype: torch.dtype | None,
        placement: Mapping[str, int] | None,
    ) -> PrepareOptions:
        """The first model with weights settles the strategy."""
        context, resolved = self._context, self._resolved

        @functools.cache
        def fitting() -> Any:
            # Late, since tracing imports much of torch.
            from potluck.parallel.footprint.fitting import StrategyFitter

            return StrategyFitter(model, loaders, optimizers, dtype, resolved, self._topology)

        if not self._is_settled and next(model.parameters(), None) is not None:
            self._is_settled = True
            if context.loop_tracker.open or context.loop_tracker.backwards:
                self._adopt("replicate", says=True)
            elif placement is not None:
                self._adopt("split", says=True)
            elif resolved.main.strategy == "auto":
                name, note = context.comm.all_gather_json(
                    "strategy auto", None if context.comm.rank else fitting().choose()
                )[0]
                context.notes.once(note)
                self._adopt(name, says=False)
            else:
                self._adopt("replicate", says=True)
        if placement is not None and not self._reducer.strategy.places_layers:
            context.notes.once(f"placement is set aside: it is for split, and this is {self._reducer.strategy.name}.")
        return PrepareOptions(dtype, placement, activations=lambda: fitting().activations())

    def _adopt(self, name: str, says: bool) -> None:
        comm, notes, main = self._context.comm, self._context.notes, self._resolved.main
        copies = main.replicas or 1
        if name == "replicate" or copies == comm.size:
            if says and name != "replicate" and self._context.device.type == "xla":
                notes.once(f"strategy {name} is set aside: on a TPU, every chip holds the whole model.")
            elif says and name != "replicate":
                fix = "Add devices" if comm.size == 1 else "Lower --replicas"
                notes.once(
                    f"strategy {name} has one device to a copy, which holds the whole model. {fix} to divide it."
                )
            elif says and main.replicas not in (None, comm.size):
                notes.once("replicas is set aside: under replicate each device is one. Add --strategy shard or split.")
            return
        if main.sync not in (None, "auto", DEFAULT_SYNC):
            notes.once(f"sync {main.sync} is set aside: {name} is always exact. It works with --strategy replicate.")
        if self._topology.is_pool and name == "shard":
            notes.once("shard sends the whole model three times a step. On a slow link, split is much faster.")
        if self._topology.is_pool and main.checkpoint_dir is None:
            notes.once(f"under {name}, losing a machine loses its part of the model. Add --checkpoint-dir.")
        self._tuner.freeze()
        self._reducer.set_strategy(self._build(name, copies))

    def _build(self, name: str, copies: int) -> Strategy:
        context = self._context
        if name == "shard":
            # Late, since FSDP takes a second to import.
            from potluck.parallel.strategies.shard import ShardStrategy

            return ShardStrategy(context.comm, context.device, context.notes, copies)
        from potluck.parallel.strategies.split.strategy import SplitStrategy

        context.proportions.current = (1.0,) * copies
        halves = [AUTOCAST_DTYPES.get(precision) for precision in self._resolved.precisions]
        return SplitStrategy(context.comm, context.device, copies, self._topology.first_shares, halves, context.notes)
