"""What is left of a parameter on the ranks that do not hold it: the same object and shape, without memory."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from potluck.hardware.placement import replace_values
from potluck.utils import tree
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.placeholder import PlaceholderTensor, name_of, needs_no_values

# Optimizers such as Adagrad make their state when they are built.
_HARMLESS = {"requires_grad_", "retains_grad", "register_post_accumulate_grad_hook", "zeros_like", "full_like"}


class RemoteParameter(nn.Parameter):
    whereabouts: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        if any(issubclass(kind, PlaceholderTensor) for kind in types):
            return NotImplemented
        if name_of(func) == "grad" and _is_clipping_by_norm():
            raise PotluckError("torch's clip_grad_norm_ sees only this device's layers. Use run.clip_grad_norm_.")
        if needs_no_values(func) or name_of(func) in _HARMLESS:
            with torch_compat.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        absent = next(leaf for leaf in tree.leaves((args, kwargs)) if isinstance(leaf, RemoteParameter))
        raise PotluckError(
            f"{absent.whereabouts}, so this rank cannot take {name_of(func)} of it. Under split, use a weight inside "
            "the model's forward, and read the weights with run.state_dict(model)."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter of shape {list(self.shape)}: {self.whereabouts}"


def _is_clipping_by_norm() -> bool:
    # Before Python 3.12 a comprehension has a frame of its own.
    frames = sys._getframe(2), sys._getframe(2).f_back
    return any(
        f and f.f_code.co_name == "clip_grad_norm_" and f.f_globals["__name__"].startswith("torch") for f in frames
    )


def make_remote(parameter: Tensor, whereabouts: str, device: torch.device, dtype: torch.dtype | None) -> None:
    dtype = dtype if dtype is not None and parameter.is_floating_point() else parameter.dtype
    parameter.grad = None
    replace_values(parameter, torch.zeros((), dtype=dtype, device=device).expand(parameter.shape))
    if type(parameter) is nn.Parameter:
        parameter.__class__ = RemoteParameter
        parameter.whereabouts = whereabouts  # type: ignore[attr-defined]
