"""What is left of a parameter on the ranks that do not hold it: the same object and shape, without memory."""

import itertools
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from potluck.hardware.placement import dtype_under, replace_values
from potluck.parallel.strategies.model_parallel import COPY_BEFORE_PREPARE, PARTIAL_GRADIENT
from potluck.utils import tree
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes
from potluck.utils.placeholder import PlaceholderTensor, is_in_place, name_of, needs_no_values
from potluck.utils.quantized import change_scales
from potluck.utils.user_frames import is_users_file

# Optimizers such as Adagrad make their state when they are built.
_HARMLESS = {"requires_grad_", "retains_grad", "register_post_accumulate_grad_hook", "zeros_like", "full_like"}


#: Each value of the result needs only the same value of each operand, so the rank that holds them has it right.
_VALUE_BY_VALUE = {"detach", "data", "to", "clone", "float", "lerp", "neg"}
_VALUE_BY_VALUE |= {spelling.format(name) for name in ("add", "sub", "mul") for spelling in ("{}", "__{}__", "__r{}__")}
_VALUE_BY_VALUE |= {"div", "__truediv__"}


class RemoteParameter(nn.Parameter):
    """A change in place does nothing here, since the rank that holds the weight makes it too."""

    whereabouts: str
    notes: Notes
    #: After training: a copy of its values on the CPU, for the script to read.
    shown: Tensor | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        if any(issubclass(kind, PlaceholderTensor) for kind in types):
            return NotImplemented
        name, kwargs = name_of(func), kwargs or {}
        if name == "grad" and func.__name__ == "__get__":
            _look_at_reader(args[0])
        if needs_no_values(func) or name in _HARMLESS:
            with torch_compat.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        absent = [leaf for leaf in tree.leaves((args, kwargs)) if isinstance(leaf, RemoteParameter)]
        if all(leaf.shown is not None for leaf in absent):
            if func.__name__ != "__set__":
                return _on_shown_values(func, args, kwargs)
            args[0].shown = None
        if name in ("detach", "data") or not (torch.is_grad_enabled() and any(leaf.requires_grad for leaf in absent)):
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, RemoteParameter) and (is_in_place(name) or func.__name__ == "__set__"):
                return target
            if isinstance(target, list | tuple) and is_in_place(name) and (own := _own_entries(args)) is not None:
                return func(*own, **kwargs) if own[0] else None
            operands = (leaf for leaf in tree.leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.dim())
            if name in _VALUE_BY_VALUE and all(isinstance(leaf, RemoteParameter) for leaf in operands):
                return absent[0]._alias()
        raise PotluckError(
            f"{absent[0].whereabouts}, so this rank cannot take {name} of it. Under split, use a weight inside "
            f"the model's forward, and read the weights with run.state_dict(model). {COPY_BEFORE_PREPARE}"
        )

    def _alias(self) -> "RemoteParameter":
        with torch_compat.DisableTorchFunctionSubclass():
            alias = self.detach().as_subclass(RemoteParameter)
        alias.whereabouts, alias.notes = self.whereabouts, self.notes
        return alias

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise PotluckError(
            f"{self.whereabouts}, so this rank cannot copy or save it. Read the weights with run.state_dict(model). "
            f"{COPY_BEFORE_PREPARE}"
        )

    __deepcopy__ = __reduce_ex__

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter of shape {list(self.shape)}: {self.whereabouts}"


def _on_shown_values(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A change in place is made on the copy too, so it stays right."""
    args, kwargs = tree.map_leaves(
        lambda leaf: leaf.shown if isinstance(leaf, RemoteParameter) else leaf, (args, kwargs)
    )
    return function(*args, **kwargs)


def _own_entries(arguments: Any) -> list[Any] | None:
    """Those of a foreach operation, without the targets that are elsewhere. None if the others need such a weight."""
    own = [not isinstance(target, RemoteParameter) for target in arguments[0]]
    kept = [list(itertools.compress(each, own)) if isinstance(each, list | tuple) else each for each in arguments]
    return None if any(isinstance(leaf, RemoteParameter) for leaf in tree.leaves(kept)) else kept


def _look_at_reader(parameter: RemoteParameter) -> None:
    # Before Python 3.12 a comprehension has a frame of its own.
    frames = sys._getframe(2), sys._getframe(2).f_back
    if any(f and f.f_code.co_name == "clip_grad_norm_" and f.f_globals["__name__"].startswith("torch") for f in frames):
        raise PotluckError("torch's clip_grad_norm_ sees only this device's layers. Use run.clip_grad_norm_.")
    if is_users_file(sys._getframe(2).f_code.co_filename):
        parameter.notes.warn(PARTIAL_GRADIENT)


def make_remote(
    parameter: Tensor, whereabouts: str, device: torch.device, dtype: torch.dtype | None, notes: Notes
) -> None:
    dtype, parameter.grad = dtype_under(dtype, parameter), None
    change_scales(parameter, Tensor.cpu)
    replace_values(parameter, torch.zeros((), dtype=dtype, device=device).expand(parameter.shape))
    if type(parameter) is nn.Parameter:
        parameter.__class__ = RemoteParameter
        vars(parameter).update(whereabouts=whereabouts, notes=notes)
