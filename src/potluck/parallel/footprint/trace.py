"""Runs one training step on fake tensors, and records every tensor's life and every operation's work.

The batch has a prime number of samples, so a size that it divides grows with the batch. One trace serves all batches.
"""

import contextlib
import copy
import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry

from potluck.config.settings import Settings
from potluck.data import randomness
from potluck.hardware.memory import in_cpu_memory, makes_tensors
from potluck.parallel.memory.apply import apply_savers
from potluck.parallel.memory.loss import linear_cross_entropy, product_dtype, rows_at_a_time
from potluck.parallel.strategies.split.stages import parameters_of, partition_model
from potluck.utils import tree
from potluck.utils.compat import torch_compat
from potluck.utils.compat.torch_compat import FakeTensorMode, TorchDispatchMode
from potluck.utils.log import Notes

BATCH = 10007
_FOREVER = 1 << 30
_IN_FP32_ON_A_GPU = (functional.layer_norm, functional.group_norm, functional.softmax, functional.log_softmax)


def at_batch(amount: int, samples: int) -> int:
    if amount and amount % BATCH == 0:
        return at_batch(amount // BATCH, samples) * samples
    return amount


@dataclass(slots=True)
class TensorLifetime:
    size: int
    #: In operations.
    born: int
    #: The unit of a split model that makes it; None if every rank does.
    unit: str | None
    died: int = _FOREVER
    #: The name of the parameter whose gradient it ends up as.
    gradient_of: str | None = None
    #: It is autocast's copy of a weight.
    is_cast: bool = False


@dataclass(frozen=True, slots=True)
class Operation:
    flops: int
    #: The bytes of each tensor that it reads or writes.
    traffic: tuple[int, ...]
    unit: str | None


@dataclass(frozen=True)
class Trace:
    lives: list[TensorLifetime]
    operations: list[Operation]
    #: How many of the operations come before backward.
    turn: int
    #: The bytes of each unit's output.
    outputs: dict[str, int]


@dataclass(frozen=True)
class Workload:
    """A model, and how to get a loss from it."""

    model: nn.Module
    #: Makes a batch of that many samples, on the current default device.
    batch: Callable[[int], Any]
    loss: Callable[[nn.Module, Any], Tensor]
    #: What the weights will be converted to, if anything.
    dtype: torch.dtype | None = None

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self.dtype if self.dtype is not None and tensor.is_floating_point() else tensor.dtype

    def bytes_of(self, tensor: Tensor) -> int:
        return tensor.numel() * self.dtype_of(tensor).itemsize

    def rebuilt(self, make: Callable[[Tensor], Tensor]) -> nn.Module:
        """A copy of the model with other tensors. Running the model itself could leave fake ones in its caches."""
        memo: dict[int, Any] = {id(buffer): make(buffer) for buffer in self.model.buffers()}
        memo |= {id(p): nn.Parameter(make(p), p.requires_grad) for p in self.model.parameters()}
        return copy.deepcopy(self.model, memo).train()


def trace_step(workload: Workload, half: torch.dtype | None, on_gpu: bool, savers: Settings) -> Trace:
    """`half` is what the step autocasts to."""
    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def make(like: Tensor) -> Tensor:
        with fake:
            return torch.empty(like.shape, dtype=workload.dtype_of(like), device="cpu")

    with in_cpu_memory(), randomness.set_aside(), torch.enable_grad(), _quietly():
        model = workload.rebuilt(make)
        apply_savers(model, dataclasses.replace(savers, micro_batches=None), False, int, Notes(speaks=False))
        recorder = _Recorder(model)
        with fake, recorder, _Kernels(on_gpu):
            batch = workload.batch(BATCH)
            with torch.autocast("cpu", half, enabled=half is not None):
                loss = workload.loss(model, batch)
            turn = len(recorder.operations)
            loss.backward()
        for name, parameter in model.named_parameters():
            if parameter.grad is not None and (life := recorder.life_of(parameter.grad)) is not None:
                life.gradient_of = name
        return Trace(copy.deepcopy(recorder.lives), recorder.operations, turn, recorder.outputs)


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.lives: list[TensorLifetime] = []
        self.operations: list[Operation] = []
        self.outputs: dict[str, int] = {}
        self._live: dict[int, tuple[TensorLifetime, object]] = {}
        self._inside: list[str] = []
        self._node_units: dict[int, str | None] = {}
        for name, unit in partition_model(model).units.items():
            for parameter in parameters_of(unit):
                self._live.setdefault(id(storage := parameter.untyped_storage()), (TensorLifetime(0, 0, name), storage))
            if isinstance(unit, nn.Module):
                unit.register_forward_pre_hook(functools.partial(self._enter, name))
                unit.register_forward_hook(self._leave)

    def life_of(self, tensor: Tensor) -> TensorLifetime | None:
        return self._live.get(id(tensor.untyped_storage()), (None,))[0] if tensor.layout == torch.strided else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = _tensors_in(result)
        if not outputs:
            return result
        inputs = _tensors_in(args)
        unit, moment = self._unit_for(inputs), len(self.operations)
        is_new = makes_tensors(func)
        for tensor in outputs if is_new else ():
            if id(storage := tensor.untyped_storage()) not in self._live:
                is_cast = func is torch_compat.TO_COPY and isinstance(args[0], nn.Parameter)
                self.lives.append(life := TensorLifetime(storage.nbytes(), moment, unit, is_cast=is_cast))
                self._live[id(storage)] = life, weakref.ref(storage, functools.partial(self._free, id(storage)))
        if is_new or torch_compat.is_mutable(func):
            # A lookup reads only the rows that it returns.
            touched = outputs * 2 if func is torch.ops.aten.embedding.default else inputs + outputs
            traffic = () if func is torch_compat.UNSAFE_VIEW else tuple(map(_bytes_read, touched))
            self.operations.append(Operation(_flops(func, args, kwargs or {}, result), traffic, unit))
        return result

    def _unit_for(self, inputs: list[Tensor]) -> str | None:
        node = torch_compat.current_autograd_node()
        if node is not None and torch_compat.sequence_number_of(node) in self._node_units:
            return self._node_units[torch_compat.sequence_number_of(node)]
        units = ((t.numel(), life.unit) for t in inputs if (life := self.life_of(t)) and life.unit is not None)
        unit = self._inside[-1] if self._inside else max(units, default=(0, None))[1]
        if node is None:
            self._node_units.setdefault(torch_compat.next_sequence_number() - 1, unit)
        return unit

    def _enter(self, name: str, *_: Any) -> None:
        self._inside.append(name)

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.outputs[self._inside.pop()] = max((tensor.nbytes for tensor in _tensors_in(output)), default=0)

    def _free(self, key: int, _: Any) -> None:
        self._live.pop(key)[0].died = len(self.operations)


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _bytes_read(tensor: Tensor) -> int:
    """An expanded tensor is larger than its memory."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    name = func.__name__
    if name.startswith(torch_compat.CPU_ATTENTION):
        query, key = args[1:3] if "backward" in name else args[:2]
        return int((10 if "backward" in name else 4) * query.numel() * key.shape[-2])
    formula = flop_registry.get(torch_compat.overload_packet(func))
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


class _Kernels(TorchFunctionMode):
    """Fake tensors take the CPU's kernels. This stands in for those whose memory differs much on a GPU."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is linear_cross_entropy:
            return _FusedLoss.apply(args[0].to(product_dtype(args[0])), args[1], self._on_gpu)
        if not self._on_gpu:
            return func(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            # A GPU's fused attention can drop out; the CPU's would fall back to holding every score.
            args, kwargs = ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:] else (args, kwargs | {"dropout_p": 0.0})
        if func is functional.dropout and kwargs.get("training") and 0 < kwargs.get("p", 0) < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func in _IN_FP32_ON_A_GPU and torch.is_autocast_enabled("cpu"):
            return func(args[0].float(), *args[1:], **kwargs)
        return func(*args, **kwargs)


class _FusedLoss(torch.autograd.Function):
    """The memory and arithmetic of `linear_cross_entropy`, whose chunks would be too many to trace."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, on_gpu: bool) -> Tensor:
        rows, trains = hidden.reshape(-1, weight.shape[1]), context.needs_input_grad[1]
        chunk = weight.new_empty(rows_at_a_time(len(weight), on_gpu), len(weight))
        # As many multiplications as the logits and their two gradients take, with no large result.
        for _ in range(2 + trains):
            rows.T[:1].expand(len(weight), -1) @ rows
        context.save_for_backward(torch.empty_like(hidden), torch.empty_like(weight) if trains else None)
        return chunk.sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else part * gradient.to(part.dtype) for part in context.saved_tensors), None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Fake tensors log each failure as well as raising it, and libraries warn about a model that is never trained."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
