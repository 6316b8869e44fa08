"""Runs a prepared model at the chosen precision."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from potluck.hardware.devices import describe
from potluck.hardware.emulation import ProductsInFp32
from potluck.utils.patching import ForwardPatch
from potluck.utils.quantized import is_quantized
from potluck.utils.tree import map_leaves

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Autocast:
    def __init__(self, device: torch.device, precision: str) -> None:
        self._kind = device.type
        self.dtype = AUTOCAST_DTYPES.get(precision)
        on_cpu = self.dtype is not None and device.type == "cpu"
        self.emulates = on_cpu and (precision == "fp16" or not describe(device).native_bf16)

    def __call__(self) -> AbstractContextManager[Any]:
        if self.emulates:
            return self._emulated()
        return contextlib.nullcontext() if self.dtype is None else torch.autocast(self._kind, self.dtype)

    def for_backward(self) -> AbstractContextManager[Any]:
        return ProductsInFp32() if self.emulates else contextlib.nullcontext()

    @contextlib.contextmanager
    def _emulated(self) -> Iterator[None]:
        with ProductsInFp32(), torch.autocast(self._kind, self.dtype):
            yield


class AutocastForward(ForwardPatch):
    """Results come back in fp32, so that a loss computed outside the model is safe."""

    def __init__(self, module: nn.Module, autocast: Autocast, widen_inputs: bool) -> None:
        super().__init__(module)
        self._autocast = autocast
        self._widen_inputs = widen_inputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._widen_inputs:
            args, kwargs = map_leaves(lambda leaf: _widened(leaf, torch.float16), (args, kwargs))
        with self._autocast():
            output = self.__wrapped__(*args, **kwargs)
        return map_leaves(lambda leaf: _widened(leaf, self._autocast.dtype), output)


def _widened(leaf: Any, narrow: torch.dtype | None) -> Any:
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype == narrow else leaf


def widen_fp16(tensors: Iterable[Tensor]) -> bool:
    """Store these in fp32 if they are in fp16, which rounds small updates to nothing. Says whether any was."""
    narrow = [tensor for tensor in tensors if tensor.dtype == torch.float16 and not is_quantized(tensor)]
    for tensor in narrow:
        tensor.grad = None
        tensor.data = tensor.data.float()
    return bool(narrow)
