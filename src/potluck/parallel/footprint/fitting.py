"""The footprint of a model that is being prepared, on the run's own devices: for `auto`, and to balance a split."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from potluck.data import randomness
from potluck.hardware.autocast import AUTOCAST_DTYPES
from potluck.hardware.memory import in_cpu_memory
from potluck.parallel.balancing.topology import Topology
from potluck.parallel.footprint import calls
from potluck.parallel.footprint.optimizers import name_of
from potluck.parallel.footprint.peaks import DeviceSlot, Footprint, simplest_first
from potluck.parallel.footprint.workload import Workload
from potluck.parallel.resolved_settings import ResolvedSettings
from potluck.parallel.strategies.split.stages import CannotSplitError
from potluck.utils.units import as_size

_MEANINGS = {
    "replicate": "a whole copy of the model on each device",
    "shard": "a part of every weight on each device",
    "split": "some of the layers on each device",
}


class StrategyFitter:
    def __init__(
        self,
        model: nn.Module,
        loaders: Sequence[DataLoader[Any]],
        optimizers: Sequence[Optimizer],
        dtype: torch.dtype | None,
        resolved: ResolvedSettings,
        topology: Topology,
        is_batch_per_share: bool = False,
    ) -> None:
        self._settings = dataclasses.replace(
            resolved.main, fused_loss=resolved.main.fused_loss or calls.fuses_its_loss(model)
        )
        self._sync = resolved.sync
        self._topology = topology
        facts = zip(topology.devices, resolved.precisions, topology.first_shares, topology.rooms, strict=True)
        self._slots = [
            DeviceSlot(device != "cpu", AUTOCAST_DTYPES.get(precision), part, 0 if topology.are_shares_given else room)
            for device, precision, part, room in facts
        ]
        self._stages = [
            dataclasses.replace(slot, part=part, speed=speed)
            for slot, part, speed in zip(self._slots, topology.model_parts, topology.throttles, strict=True)
        ]
        optimizer = name_of(optimizers[0]) if optimizers else "adamw"
        self._caveat = "To count activations too, prepare a loader with a batch_size along with the model."
        self._footprint = Footprint(Workload(model, int, calls.loss_of, dtype), 1, optimizer, has_batch=False)
        try:
            if (found := _first_batch(loaders)) is not None:
                batch = functools.partial(calls.resized, *found)
                workload = Workload(model, batch, calls.loss_of, dtype, calls.fuses_its_loss(model))
                traced = Footprint(workload, found[1], optimizer)
                traced.is_batch_per_share = is_batch_per_share
                for slot in self._slots:
                    traced.trace(slot, self._settings)
                self._footprint, self._caveat = traced, ""
        except Exception as error:
            # The script may call its model in any way, and the model may need its inputs' values.
            failure = type(error.__cause__ or error).__name__
            self._caveat = f"Activations are not counted: a trial call on fake tensors raised {failure}."

    def demands(self) -> tuple[Mapping[str, int], Mapping[str, float]]:
        return self._footprint.demands(self._stages, self._settings)

    def choose(self) -> tuple[str, str]:
        """The simplest strategy that fits, or else the one that comes nearest; and what to tell the user."""
        topology, fullest = self._topology, {}
        for name in simplest_first(topology.devices, self._settings, topology.is_pool):
            try:
                peaks = self._footprint.peaks(
                    name, self._stages if name == "split" else self._slots, self._settings, self._sync
                )
            except CannotSplitError:
                continue
            fullest[name] = max((p.total / room, p.total, room) for p, room in zip(peaks, topology.rooms, strict=True))
            if fullest[name][0] <= 1:
                break
        name = min(fullest, key=fullest.__getitem__)
        part, need, room = fullest.pop(name)
        words = [f"strategy auto: {name}, {_MEANINGS[name]}. The fullest needs {as_size(need)} of its {as_size(room)}"]
        words += [f"{other} would need {as_size(size)}" for other, (_, size, _) in fullest.items()]
        fix = "That may not fit: add --micro-batches, --activation-checkpointing or --offload-optimizer." * (part > 1)
        return name, " ".join(filter(None, ["; ".join(words) + ".", fix, self._caveat]))


def _first_batch(loaders: Sequence[DataLoader[Any]]) -> tuple[Any, int] | None:
    """And its size. No sampler is asked, and a stream is not read, since either would be changed by it."""
    for loader in loaders:
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        if size and not isinstance(loader.dataset, IterableDataset):
            size = min(size, len(loader.dataset))  # type: ignore[arg-type]
            # In a worker if the script's loader has any: a data set may open files that must not be inherited.
            options = {
                name: getattr(loader, name) for name in ("collate_fn", "worker_init_fn", "multiprocessing_context")
            }
            once = DataLoader(
                loader.dataset, size, sampler=range(size), num_workers=min(loader.num_workers, 1), **options
            )
            with in_cpu_memory(), randomness.set_aside():
                return next(iter(once)), size
    return None
