"""bf16 and fp16 products on a CPU that has no instructions for them.

torch's own kernels are several times slower there than fp32. Half-precision hardware multiplies exactly, sums in
fp32 and rounds once, and so does an fp32 product of the same inputs, rounded afterwards.
"""

from typing import Any

import torch
from torch import Tensor

from potluck.hardware.memory import in_cpu_memory
from potluck.utils.compat import torch_compat
from potluck.utils.compat.torch_compat import TorchDispatchMode

_aten = torch.ops.aten
_PRODUCTS = {
    getattr(_aten, name).default
    # The last two reach a mode whole only under `inference_mode`.
    for name in ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward", "linear", "matmul")
}
_ATTENTION_BACKWARD = getattr(_aten, f"{torch_compat.CPU_ATTENTION}_backward").default
_HALVES = (torch.bfloat16, torch.float16)


class ProductsInFp32(TorchDispatchMode):
    """Works below autograd, so dtypes, saved tensors and overflows are just as with native kernels."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        narrow = args[0].dtype if func in _PRODUCTS or func is _ATTENTION_BACKWARD else None
        if narrow not in _HALVES or not all(_can_widen(arg, func, narrow) for arg in args if isinstance(arg, Tensor)):
            return func(*args, **kwargs)
        # The fp32 copies are no part of what a memory cap stands for.
        with torch.autocast("cpu", enabled=False), in_cpu_memory():
            wide = func(*map(_widened, args), **{name: _widened(arg) for name, arg in kwargs.items()})
        if isinstance(wide, Tensor):
            return wide.to(narrow)
        return tuple(None if part is None else part.to(narrow) for part in wide)


def _can_widen(tensor: Tensor, func: Any, narrow: Any) -> bool:
    # Mixed dtypes are left to raise, as they would on a GPU. Attention keeps one fp32 statistic.
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and (tensor.dtype == narrow or func is _ATTENTION_BACKWARD)


def _widened(arg: Any) -> Any:
    return arg.float() if isinstance(arg, Tensor) and arg.dtype in _HALVES else arg
