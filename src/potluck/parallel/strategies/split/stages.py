"""Cuts a model into units that each run on one device, and gives each unit its device."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from potluck.config.settings import nearest
from potluck.hardware.placement import dtype_under
from potluck.utils.blocks import find_blocks, has_weights, is_holder
from potluck.utils.errors import PotluckError, SettingError
from potluck.utils.quantized import stored_bytes

_ALTERNATIVE = "Use --strategy shard, or --activation-checkpointing and --micro-batches on one device."
#: Layers go by speed only up to this part of a device's memory, since a step's temporaries are not counted here.
_FULLEST_FOR_SPEED = 0.6


class StageDevice(NamedTuple):
    #: Its part of the model's memory.
    part: float
    #: Its bytes for tensors; 0 if the user has set the parts.
    room: int
    #: In any unit.
    speed: float


class CannotSplitError(PotluckError):
    pass


@dataclass(frozen=True)
class Partition:
    #: In the model's order: modules that hold weights or buffers, and the containers' own parameters.
    units: dict[str, nn.Module | Tensor]
    #: Modules that hold nothing, and run where their input is.
    floating: list[nn.Module]
    #: Modules whose `forward` runs on every rank, and calls the units.
    containers: list[nn.Module]


def partition_model(model: nn.Module, named: Iterable[str] = ()) -> Partition:
    """`named` modules and parameters get units of their own."""
    blocks = find_blocks(model)
    opened = {name[:end] for name in (*blocks, *named) for end, letter in enumerate(name) if letter == "."}
    total, cut, seen = _count(model), Partition({}, [], []), set()

    def visit(module: nn.Module, name: str) -> None:
        if module in seen:
            return
        seen.add(module)
        weighted = sum(map(has_weights, module.children()))
        is_most = not blocks and weighted > 0 and 2 * _count(module) > total and not _is_torchs(module)
        if not name or name in opened or is_most or is_holder(module):
            cut.containers.append(module)
            cut.units.update({f"{name}.{key}".lstrip("."): p for key, p in module.named_parameters(recurse=False)})
            for key, child in module.named_children():
                visit(child, f"{name}.{key}".lstrip("."))
        elif has_weights(module) or next(module.buffers(), None) is not None:
            cut.units[name] = module
        else:
            cut.floating.append(module)

    visit(model, "")
    return cut


def parameters_of(unit: nn.Module | Tensor) -> list[Tensor]:
    return [unit] if isinstance(unit, Tensor) else list(unit.parameters())


def weakest_by_stage(devices: Sequence[StageDevice], width: int) -> list[StageDevice]:
    """All replicas are placed alike."""
    return [StageDevice(*map(min, zip(*devices[stage::width], strict=True))) for stage in range(width)]


def balance(
    model: nn.Module,
    devices: Sequence[StageDevice],
    activations: Mapping[str, int],
    work: Mapping[str, float],
    dtype: torch.dtype | None = None,
    streamed: Container[int] = (),
) -> dict[str, int]:
    """Consecutive units for each device: so that the slowest is done soonest, as far as all have room to spare; and
    else so that the fullest is as empty as can be."""
    cut, blocks = partition_model(model), find_blocks(model)
    if len(blocks) == 1:
        raise CannotSplitError(
            f"{type(model).__name__} cannot be split: all its layers are one shared block, {next(iter(blocks))}, and "
            f"a block lives on one device. {_ALTERNATIVE}"
        )
    leaders, counted = _leaders(cut), set[int]()
    loads, times = dict.fromkeys(leaders.values(), 0.0), dict.fromkeys(leaders.values(), 0.0)
    for name, unit in cut.units.items():
        new = [p for p in parameters_of(unit) if id(p) not in counted]
        counted.update(map(id, new))
        loads[leaders[name]] += sum(1 if id(p) in streamed else _load_of(p, dtype) for p in new)
    for totals, by_module in ((loads, activations), (times, work or _work_by_weights(cut))):
        for name, amount in by_module.items():
            if (unit_name := unit_of(name, cut.units)) is not None:
                totals[leaders[unit_name]] += amount
    if sum(map(bool, loads.values())) < len(devices):
        raise CannotSplitError(
            f"{type(model).__name__} cannot be split over {len(devices)} devices: it has only {len(loads)} "
            f"separate layer(s). {_ALTERNATIVE}"
        )
    sizes, seconds = ([0.0, *itertools.accumulate(amounts.values())] for amounts in (loads, times))

    def time_of(start: int, end: int, device: StageDevice) -> float:
        is_roomy = sizes[end] - sizes[start] <= _FULLEST_FOR_SPEED * device.room
        return (seconds[end] - seconds[start]) / device.speed if is_roomy else math.inf

    cost, places = _partition(len(loads), devices, time_of)
    if cost in (0, math.inf):
        _, places = _partition(
            len(loads), devices, lambda start, end, device: (sizes[end] - sizes[start]) / device.part
        )
    by_leader = dict(zip(loads, places, strict=True))
    return {name: by_leader[leaders[name]] for name in cut.units}


def _load_of(parameter: Tensor, dtype: torch.dtype | None) -> int:
    """A trained weight brings its gradient and Adam's two moments."""
    size = stored_bytes(parameter) * dtype_under(dtype, parameter).itemsize // parameter.itemsize
    return size * (4 if parameter.requires_grad else 1)


def _work_by_weights(cut: Partition) -> dict[str, float]:
    """For a model that cannot be traced. A lookup costs next to nothing, and a byte may hold two weights."""
    layers = {name: unit for name, unit in cut.units.items() if not isinstance(unit, nn.Embedding)}
    return {
        name: sum(p.numel() * (2 if p.dtype == torch.uint8 else 1) for p in parameters_of(unit))
        for name, unit in layers.items()
    }


def by_hand(model: nn.Module, placement: Mapping[str, int], devices: int) -> tuple[dict[str, int], list[str]]:
    """Each unit's device, and notes. A unit that is not named goes with the one before it."""
    known = [name for name, _ in (*model.named_modules(), *model.named_parameters(remove_duplicate=False))]
    if not isinstance(placement, Mapping) or not placement:
        raise SettingError(f"placement is {placement!r}; use a dict such as {{'conv1': 0, 'conv2': 1}}.")
    for name, device in placement.items():
        if name not in known:
            tops = ", ".join(key for key, _ in model.named_children())
            raise SettingError(f"placement names {name!r}, which the model lacks.{nearest(name, known)} It has {tops}.")
        if isinstance(device, bool) or not isinstance(device, int) or not 0 <= device < devices:
            raise SettingError(
                f"placement puts {name} on {device!r}; use a number from 0 to {devices - 1}, or add devices."
            )
    cut, places, notes = partition_model(model, placement), dict[str, int](), []
    latest = 0
    for name, leader in _leaders(cut).items():
        key = unit_of(name, placement)
        latest = latest if key is None else placement[key]
        places[name] = places.get(leader, latest)
        if places[name] != latest and key is not None:
            notes.append(f"{name} shares a weight with {leader}, so it is placed with it, on device {places[name]}.")
    return places, notes


def unit_of(name: str, units: Mapping[str, object]) -> str | None:
    """The innermost of `units` that is, or holds, the module of that name."""
    while name and name not in units:
        name = name.rpartition(".")[0]
    return name if name in units else None


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _leaders(cut: Partition) -> dict[str, str]:
    """For each unit, the first of those that are joined to it by tied weights."""
    order = {name: number for number, name in enumerate(cut.units)}
    leaders, holders = dict[str, str](), dict[int, str]()
    for name, unit in cut.units.items():
        leaders[name] = name
        joined = {name} | {leaders[holders.setdefault(id(p), name)] for p in parameters_of(unit)}
        if len(joined) > 1:
            first = min(joined, key=order.__getitem__)
            leaders = {key: first if leader in joined else leader for key, leader in leaders.items()}
    return leaders


def _partition(
    count: int, devices: Sequence[StageDevice], cost_of: Callable[[int, int, StageDevice], float]
) -> tuple[float, list[int]]:
    """The least that the costliest device can cost, and each unit's device."""

    @functools.cache
    def best(start: int, device: int) -> tuple[float, tuple[int, ...]]:
        """That cost, and where each device's units end."""
        left = len(devices) - device - 1
        options = []
        for end in range(start + 1, count - left + 1) if left else [count]:
            costliest, ends = best(end, device + 1) if left else (0.0, ())
            options.append((max(costliest, cost_of(start, end, devices[device])), (end, *ends)))
        return min(options)

    cost, ends = best(0, 0)
    return cost, [sum(number >= end for end in ends) for number in range(count)]
