"""Tensors that have a shape and a dtype, while their values are elsewhere or not yet computed."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError

_ABOUT = frozenset(
    """shape size dim ndim ndimension numel nelement __len__ dtype element_size itemsize nbytes device get_device
    layout is_cpu is_cuda is_mps is_xpu is_meta is_sparse is_nested is_quantized is_floating_point is_complex
    requires_grad is_leaf grad grad_fn __hash__""".split()  # noqa: SIM905
).union(torch_compat.AUTOGRAD_ATTRIBUTES)
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow", "and", "or"))}


def name_of(function: Any) -> str:
    """A property's own name, too."""
    name = getattr(function, "__name__", "a function")
    return str(getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name)


def is_in_place(name: str) -> bool:
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def needs_no_values(function: Any) -> bool:
    return name_of(function) in _ABOUT


class PlaceholderTensor(Tensor):
    @classmethod
    def shaped(cls, shape: Any, dtype: torch.dtype, device: torch.device, requires_grad: bool = False) -> Self:
        options: dict[str, Any] = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
        return torch_compat.tensor_without_storage(cls, shape, **options)  # type: ignore[no-any-return]

    @classmethod
    def compute(cls, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not needs_no_values(func):
            return cls.compute(func, args, kwargs or {})
        with torch_compat.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        # Autograd detaches what it saves, as for activation checkpointing.
        if func is torch.ops.aten.detach.default:
            clone = cls.shaped(args[0].shape, args[0].dtype, args[0].device)
            clone.__dict__ = args[0].__dict__
            return clone
        raise PotluckError(
            f"{func} was called on a tensor whose values are not here, from code that PyTorch does not let Potluck "
            "follow, such as TorchScript or a C++ extension. Move that call into a module of its own."
        )
