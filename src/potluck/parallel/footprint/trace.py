"""Runs one training step on fake tensors, and records every tensor's life and every operation's work."""

import contextlib
import copy
import dataclasses
import functools
import logging
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry

from potluck.config.settings import Settings
from potluck.data import randomness
from potluck.hardware.memory import in_cpu_memory, makes_tensors
from potluck.parallel.footprint import fused_loss, repeats
from potluck.parallel.footprint.records import BATCH, Operation, TensorLifetime, Trace
from potluck.parallel.footprint.workload import Workload
from potluck.parallel.memory.apply import apply_savers
from potluck.parallel.memory.logits import Logits
from potluck.parallel.memory.loss import linear_cross_entropy, product_dtype
from potluck.parallel.strategies.split.stages import parameters_of, partition_model
from potluck.parallel.strategies.split.trial import attention_without_dropout
from potluck.utils import tree
from potluck.utils.compat import torch_compat
from potluck.utils.compat.torch_compat import FakeTensorMode, TorchDispatchMode
from potluck.utils.log import Notes

_IN_FP32_ON_A_GPU = (functional.layer_norm, functional.group_norm, functional.softmax, functional.log_softmax)


def trace_step(workload: Workload, half: torch.dtype | None, on_gpu: bool, savers: Settings) -> Trace:
    """`half` is what the step autocasts to."""
    if (found := repeats.find_repeats(workload.model)) is not None:
        # The model may count on its number of blocks.
        with contextlib.suppress(Exception):
            return repeats.repeated(_trace(workload, half, on_gpu, savers, found), found[0], len(found[1]))
    return _trace(workload, half, on_gpu, savers, None)


def _trace(
    workload: Workload, half: torch.dtype | None, on_gpu: bool, savers: Settings, shortened: tuple[str, Any] | None
) -> Trace:
    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def make(like: Tensor) -> Tensor:
        with fake:
            return torch.empty(like.shape, dtype=workload.dtype_of(like), device="cpu")

    with in_cpu_memory(), randomness.set_aside(), torch.enable_grad(), _quietly():
        model = workload.rebuilt(make, shortened[1][repeats.TRACED :] if shortened else ())
        if shortened is not None:
            del model.get_submodule(shortened[0])[repeats.TRACED :]  # type: ignore[operator]
        apply_savers(model, dataclasses.replace(savers, micro_batches=None), False, int, Notes(speaks=False))
        recorder = _Recorder(model)
        with fake, recorder, _Kernels(on_gpu, workload.has_trls_loss):
            batch = workload.batch(BATCH)
            with torch.autocast("cpu", half, enabled=half is not None):
                loss = workload.loss(model, batch)
            turn = len(recorder.operations)
            # By its edge, since a call with a tensor would leave the kernels' mode, which a recomputation needs.
            torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)], [torch.ones_like(loss)])
        for name, parameter in model.named_parameters():
            if parameter.grad is not None and (life := recorder.life_of(parameter.grad)) is not None:
                life.gradient_of = name
        return Trace(list(map(copy.copy, recorder.lives)), recorder.operations, turn, recorder.outputs)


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

    def __init__(self, on_gpu: bool, has_trls_loss: bool) -> None:
        self._on_gpu = on_gpu
        self._chunk = fused_loss.trls_chunk if has_trls_loss else fused_loss.own_chunk

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is linear_cross_entropy:
            chunk = functools.partial(self._chunk, on_gpu=self._on_gpu)
            return fused_loss.FusedLossStandIn.apply(args[0].to(product_dtype(args[0])), args[1], chunk)
        if func is functional.cross_entropy and Logits in types:
            # So that the fused loss is called with this mode in force.
            return NotImplemented
        if not self._on_gpu:
            return func(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            # A GPU's fused attention can drop out; the CPU's would fall back to holding every score.
            args, kwargs = attention_without_dropout(args, kwargs)
        if func is functional.dropout and kwargs.get("training") and 0 < kwargs.get("p", 0) < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func in _IN_FP32_ON_A_GPU and torch.is_autocast_enabled("cpu"):
            return func(args[0].float(), *args[1:], **kwargs)
        return func(*args, **kwargs)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Fake tensors log each failure as well as raising it, and libraries warn about a model that is never trained."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
