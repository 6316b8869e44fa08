"""Finds models that change in training, and that no checkpoint holds since they were never prepared."""

import gc
import itertools
import sys
import weakref
from collections.abc import Hashable, Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from potluck.data.callback import Callback
from potluck.data.context import LoaderContext
from potluck.data.loader_pass import LoaderPass
from potluck.parallel.reducer import GradientReducer
from potluck.training.checkpoint.state_registry import StateRegistry
from potluck.training.step_hooks import is_scheduler

_VALUES = 16


class UnsavedStateGuard(Callback):
    """It looks at the first pass's start, and at the first, second, fourth and so on of the saves and epochs' ends."""

    def __init__(self, context: LoaderContext, reducer: GradientReducer, states: StateRegistry) -> None:
        self._context = context
        self._reducer = reducer
        self._states = states
        self._occasions = 0
        self._seen: weakref.WeakKeyDictionary[nn.Module, str] | None = None
        self._layers: list[weakref.ref[nn.Module]] = []
        self._counts: dict[int, int] = {}

    def on_pass_start(self, loop: LoaderPass) -> None:
        if self._seen is None:
            self._look()

    def on_save(self, label: str) -> None:
        self._occasions += 1
        if self._occasions.bit_count() == 1:
            self._look()

    def on_epoch_end(self, was_last: bool) -> None:
        self.on_save("")

    def _look(self) -> None:
        earlier, self._seen = dict(self._seen or {}), weakref.WeakKeyDictionary(self._unprepared())
        if any(earlier.get(layer, values) != values for layer, values in self._seen.items()):
            self._context.notes.warn(
                "a model, such as an average of the weights, changes in training but was never prepared. So no "
                "checkpoint holds it, and a resumed run starts it anew. Pass it to run.prepare."
            )

    def _unprepared(self) -> Iterator[tuple[nn.Module, str]]:
        """Each such layer, with the first values of its first weight."""
        if not all(isinstance(item, nn.Module | Optimizer) or is_scheduler(item) for item in self._states.objects):
            # Such an object may hold a model, and save it in its `state_dict`.
            return
        registry = self._reducer.registry
        known = {id(layer) for model in self._context.micro_batches.models for layer in model.modules()}
        # A module whose constructor has failed has no attributes.
        for layer in [each for each in self._all_layers() if "training" in vars(each)]:
            weight = None if id(layer) in known else next(layer.parameters(recurse=False), None)
            is_readable = type(weight) is nn.Parameter and not weight.is_meta and weight.layout == torch.strided
            if weight is not None and is_readable and weight not in registry:
                yield layer, repr(weight.detach().reshape(-1)[:_VALUES].tolist())

    def _all_layers(self) -> list[nn.Module]:
        """A copy of a model calls no hook, so only the collector knows of it."""
        kinds = {kind for kind in _subclasses(nn.Module) if issubclass(kind, Hashable)}
        layers = [layer for reference in self._layers if (layer := reference()) is not None]
        # The search takes a tenth of a second. Each object refers to its class, so equal counts mean no new layer.
        counts = {id(kind): sys.getrefcount(kind) for kind in kinds}
        if counts != self._counts or len(layers) < len(self._layers):
            everything = gc.get_objects()
            layers = list(itertools.compress(everything, map(kinds.__contains__, map(type, everything))))
            self._layers, self._counts = list(map(weakref.ref, layers)), counts
        return layers


def _subclasses(base: type[nn.Module]) -> Iterator[type[nn.Module]]:
    yield base
    for kind in base.__subclasses__():
        yield from _subclasses(kind)
