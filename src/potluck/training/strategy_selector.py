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
from potluck.hardware.speed import flops_of
from potluck.parallel.balancing.topology import Topology
from potluck.parallel.balancing.tuner import AutoTuner
from potluck.parallel.reducer import GradientReducer
from potluck.parallel.resolved_settings import ResolvedSettings
from potluck.parallel.strategies.base import PrepareOptions, Strategy
from potluck.parallel.strategies.split.stages import StageDevice
from potluck.utils.errors import SettingError
from potluck.utils.log import debug

_UNLIKE = 1.4


class StrategySelector:
    """Builds the strategy that was asked for, or for `auto` the simplest that fits the first model."""

    def __init__(
        self,
        context: LoaderContext,
        resolved: ResolvedSettings,
        topology: Topology,
        tuner: AutoTuner,
        reducer: GradientReducer,
        *,
        is_batch_per_share: bool,
        has_own_checkpoints: bool,
    ) -> None:
        """`is_batch_per_share`: a loader's `batch_size` is that of one share, and not of the global batch."""
        self._context = context
        self._resolved = resolved
        self._topology = topology
        self._tuner = tuner
        self._reducer = reducer
        self._is_batch_per_share = is_batch_per_share
        self._how_to_save = "Add --checkpoint-dir." if has_own_checkpoints else "Have the script save checkpoints."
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

            return StrategyFitter(model, loaders, optimizers, dtype, resolved, self._topology, self._is_batch_per_share)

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
        return PrepareOptions(dtype, placement, demands=lambda: fitting().demands())

    def _adopt(self, name: str, says: bool) -> None:
        comm, notes, main = self._context.comm, self._context.notes, self._resolved.main
        copies = main.replicas or 1
        if main.pipeline and (name != "split" or copies == comm.size):
            notes.once("pipeline is set aside: it is for a model that is split over several devices.")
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
        if self._is_inexact and name == "shard":
            notes.once(f"sync {main.sync} is set aside: shard is always exact. It works with replicate and split.")
        elif self._is_inexact:
            notes.once(
                f"sync {main.sync}: under split, activations and their gradients travel in 8 bits, so the result is "
                "close to one device's, but not equal. For that, use --sync exact."
            )
        if self._topology.is_pool and name == "shard":
            notes.once("shard sends the whole model three times a step. On a slow link, split is much faster.")
        if self._topology.is_pool and main.checkpoint_dir is None:
            notes.once(f"under {name}, losing a machine loses its part of the model. {self._how_to_save}")
        if name == "split" and self._is_batch_per_share:
            notes.once("under split, a batch size for each device is that of a whole copy of the model.")
        self._tuner.freeze()
        self._reducer.set_strategy(self._build(name, copies))

    def _build(self, name: str, copies: int) -> Strategy:
        context = self._context
        if name == "shard":
            # Late, since FSDP takes a second to import.
            from potluck.parallel.strategies.shard import ShardStrategy

            return ShardStrategy(context.comm, context.device, context.notes, copies)
        from potluck.parallel.strategies.split.strategy import SplitOptions, SplitStrategy

        context.proportions.current = (1.0,) * copies
        halves = [AUTOCAST_DTYPES.get(precision) for precision in self._resolved.precisions]
        topology, main = self._topology, self._resolved.main
        # Each piece would bring a streamed block to the device again.
        pieces = main.pipeline or (1 if main.stream_frozen else None)
        has_gpu = any(context.comm.all_gather_json("splitting a model", context.device.type != "cpu"))
        options = SplitOptions(halves, pieces, has_gpu, self._is_inexact)
        rooms = [0] * context.comm.size if topology.are_shares_given else topology.rooms
        devices = list(map(StageDevice, topology.model_parts, rooms, self._speeds()))
        return SplitStrategy(context.comm, context.device, copies, devices, options, context.notes)

    def _speeds(self) -> list[float]:
        """Collective. Devices that are nearly alike count as equal, so that noise does not move the layers."""
        topology, rates = self._topology, [1.0] * self._context.comm.size
        if topology.is_pool or len(set(zip(topology.devices, self._resolved.precisions, strict=True))) > 1:
            # The layers stay where they are put, and a busy moment can halve a figure. So a difference is confirmed.
            for seconds in (0.5, 4.0):
                mine = flops_of(self._context.device, self._resolved.precision, seconds)
                measured = self._context.comm.all_gather_json("splitting a model", mine)
                debug(f"split: the devices do {[round(rate / 1e9) for rate in measured]} GFLOP/s")
                if max(measured) <= _UNLIKE * min(measured):
                    break
            else:
                rates = measured
        return [rate * throttle for rate, throttle in zip(rates, topology.throttles, strict=True)]

    @property
    def _is_inexact(self) -> bool:
        return self._resolved.main.sync not in (None, "auto", DEFAULT_SYNC)
