"""A Keras model's variables as the torch tensors that local sync works on."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import torch
from torch import Tensor, nn

from potluck.integrations.runtime import IntegrationRuntime
from potluck.parallel import consistency
from potluck.parallel.batchnorm import average_statistics
from potluck.utils import wire
from potluck.utils.compat import keras_compat


def as_tensor(variable: Any) -> Tensor:
    return torch.from_numpy(np.array(keras.ops.convert_to_numpy(variable)))


class _Mirror(nn.Parameter):
    """A TensorFlow variable's values. A step exchanges few variables, so each is copied only when it is used."""

    variable: Any
    is_in_use = False

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        values = self.detach()
        if not self.is_in_use:
            self.is_in_use = True
            values.copy_(as_tensor(self.variable))
        return values

    def hand_back(self) -> None:
        if self.is_in_use:
            self.variable.assign(self.detach().numpy().copy())
            self.is_in_use = False


class Weights:
    def __init__(self, model: Any, runtime: IntegrationRuntime) -> None:
        """Gives all ranks rank 0's."""
        self._runtime = runtime
        variables = list(model.weights)
        outline = [f"{'a' if v.trainable else 'an untrained'} {v.dtype}{list(v.shape)}" for v in variables]
        consistency.require_same("model", [*outline, type(model.optimizer).__name__], runtime.comm)
        tensors = {id(variable): _torch_view(variable) for variable in variables}
        self._mirrors = [tensor for tensor in tensors.values() if isinstance(tensor, _Mirror)]
        trained = [tensors[id(variable)] for variable in model.trainable_weights]
        untrained = [tensors[id(variable)] for variable in model.non_trainable_weights]
        layers = keras_compat.all_layers(model)
        tables = {id(v) for layer in layers if isinstance(layer, keras.layers.Embedding) for v in layer.weights}
        # Such as BatchNorm's running statistics: those that a frozen layer holds never change.
        moving = {id(v) for layer in layers if layer.trainable for v in keras_compat.own_untrained_variables(layer)}
        self._statistics = [t for key, t in tensors.items() if key in moving and t.is_floating_point()]
        runtime.reducer.forget()
        with self.shown():
            consistency.copy_from_main([tensor.data for tensor in [*trained, *untrained]], runtime.comm)
            embeddings = [tensors[id(variable)] for variable in model.trainable_weights if id(variable) in tables]
            runtime.reducer.add_parameters(trained, embeddings)
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        # All that local sync asks of an optimizer is whether it divides by the gradient's size.
        group = {"params": trained} | ({"eps": optimizer.epsilon} if hasattr(optimizer, "epsilon") else {})
        runtime.reducer.registry.optimizers.append(SimpleNamespace(param_groups=[group]))  # type: ignore[arg-type]

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """What changes inside reaches the model."""
        try:
            yield
        finally:
            for mirror in self._mirrors:
                mirror.hand_back()

    def average_statistics(self, samples: float) -> None:
        if own := [tensor.data for tensor in self._statistics]:
            messages = self._runtime.comm.all_gather_bytes("the end of an epoch", wire.encode([samples, own]))
            average_statistics(own, *zip(*map(wire.decode, messages), strict=True))


def _torch_view(variable: Any) -> Tensor:
    if isinstance(variable.value, Tensor):
        return variable.value
    mirror = _Mirror(as_tensor(variable), requires_grad=variable.trainable)
    mirror.variable = variable
    return mirror
