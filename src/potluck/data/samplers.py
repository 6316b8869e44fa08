"""What the user's samplers need in order to describe global batches."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from potluck.utils.log import Notes

_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda rng: rng.bit_generator.state, lambda rng, to: setattr(rng.bit_generator, "state", to)),
}


def _parts_of(loader: DataLoader[Any]) -> list[Any]:
    """The samplers, those that they wrap, and the data set."""
    found: dict[int, Any] = {}
    for part in (loader.batch_sampler, loader.sampler):
        while part is not None and id(part) not in found:
            found[id(part)] = part
            part = getattr(part, "sampler", None)
    return [*found.values(), loader.dataset]


def undo_distribution(loader: DataLoader[Any], notes: Notes) -> None:
    """Make a DistributedSampler cover all the data, which would otherwise be divided twice."""
    for part in _parts_of(loader):
        if isinstance(part, DistributedSampler) and part.num_replicas > 1:
            part.num_replicas, part.rank = 1, 0
            part.num_samples = part.total_size = len(part.dataset)  # type: ignore[arg-type]
            notes.once(
                "a loader's DistributedSampler now covers all the data, because Potluck divides each batch itself. "
                "batch_size is the global batch; read len(loader) after run.prepare."
            )


class EpochSetter:
    """Calls `set_epoch` before each pass, on whatever has it, unless the script turns out to do that itself."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._listeners = [part for part in _parts_of(loader) if callable(getattr(part, "set_epoch", None))]
        told = [getattr(part, "epoch", None) for part in self._listeners]
        self._epoch = next((epoch for epoch in told if isinstance(epoch, int)), 0)
        self._seen = self._snapshot()
        self._in_pass = False

    def capture(self) -> int | None:
        return self._epoch if self._listeners else None

    def restore(self, epoch: int | None) -> None:
        self._epoch, self._listeners = epoch or 0, [] if epoch is None else self._listeners
        self._seen = self._snapshot()

    def notice_script(self) -> None:
        if not self._in_pass and self._snapshot() != self._seen:
            self._listeners = []

    def begin_pass(self) -> None:
        before = [_counters(part) for part in self._listeners]
        for part, counters in zip(self._listeners, before, strict=True):
            # An outer sampler may have passed the number on already.
            if _counters(part) == counters:
                part.set_epoch(self._epoch)
        self._epoch += 1
        self._in_pass = True

    def end_pass(self, was_a_peek: bool) -> None:
        self._epoch -= was_a_peek
        self._seen = self._snapshot()
        self._in_pass = False

    def _snapshot(self) -> list[dict[str, int]]:
        return [_counters(part) for part in self._listeners]


class SamplerState:
    """The generators and counters that a loader, its samplers and its data set keep for themselves."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        *samplers, dataset = _parts_of(loader)
        self._parts = {"loader": loader, "dataset": dataset} | {f"sampler {n}": part for n, part in enumerate(samplers)}
        counting = [*samplers, dataset] if isinstance(dataset, IterableDataset) else samplers
        # A number that never changes is a setting, such as the batch size, and stays the script's to choose.
        self._settings = {id(part): dict(getattr(part, "__dict__", {})) for part in counting}

    def capture(self) -> dict[tuple[str, str], Any]:
        state: dict[tuple[str, str], Any] = {}
        for owner, part in self._parts.items():
            settings = self._settings.get(id(part))
            for name, value in getattr(part, "__dict__", {}).items():
                if type(value) is int:
                    if settings is not None and settings.get(name) != value:
                        state[owner, name] = value
                elif type(value) in _GENERATORS:
                    state[owner, name] = _GENERATORS[type(value)][0](value)
        return state

    def restore(self, state: dict[tuple[str, str], Any]) -> None:
        for (owner, name), saved in state.items():
            fields = getattr(self._parts.get(owner), "__dict__", {})
            if type(saved) is int:
                fields[name] = saved
            elif type(value := fields.get(name)) in _GENERATORS:
                _GENERATORS[type(value)][1](value, saved)


def _counters(part: Any) -> dict[str, int]:
    """The fields in which a call of `set_epoch` shows."""
    fields = {**getattr(part, "__dict__", {}), "epoch": getattr(part, "epoch", None)}
    return {
        name: len(value) if isinstance(value, list) else value
        for name, value in fields.items()
        if isinstance(value, int | list)
    }
