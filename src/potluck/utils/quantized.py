"""bitsandbytes' 4-bit weights: packed values in a parameter, and their scales in its `quant_state`."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def is_quantized(parameter: Tensor) -> bool:
    return vars(parameter).get("quant_state") is not None


def scales_of(parameter: Tensor) -> list[Tensor]:
    """The tensors beside the packed values. A plain weight has none."""
    return [getattr(state, name) for state, name in _places(vars(parameter).get("quant_state"))]


def change_scales(parameter: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    for state, name in _places(vars(parameter).get("quant_state")):
        setattr(state, name, change(getattr(state, name)))


def stored_bytes(parameter: Tensor) -> int:
    return parameter.numel() * parameter.itemsize + sum(scale.nbytes for scale in scales_of(parameter))


def frozen_copy(parameter: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A parameter of the same kind, with `change` applied to its values and its scales."""
    values = change(parameter.detach())
    if not is_quantized(parameter):
        return nn.Parameter(values, requires_grad=False)
    clone = values.as_subclass(type(parameter))
    state = copy.copy(vars(parameter)["quant_state"])
    state.state2 = copy.copy(state.state2)
    vars(clone).update(vars(parameter), quant_state=state)
    change_scales(clone, change)
    return clone


def keep_trainable(model: nn.Module) -> None:
    """On some CPUs, an evaluation makes bitsandbytes repack a layer for a kernel that has no backward."""
    for module in model.modules():
        if vars(module).get("support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def _places(state: Any) -> list[tuple[Any, str]]:
    if state is None:
        return []
    own = [(state, name) for name in ("absmax", "code", "offset") if isinstance(getattr(state, name), Tensor)]
    return own + _places(state.state2)
