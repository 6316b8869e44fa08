"""A model's weights under the plain model's keys, whether or not it or its parts are compiled."""

from collections import OrderedDict
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn

from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError


def uncompiled(model: nn.Module) -> nn.Module:
    return model.get_submodule(torch_compat.COMPILED) if torch_compat.is_compiled(model) else model


def plain_key(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != torch_compat.COMPILED)


def is_among(key: str, weights: Container[str]) -> bool:
    """A 4-bit weight's scales have keys that go on from its own."""
    return key in weights or f"{key.rpartition('.weight.')[0]}.weight" in weights


def weights_of(model: nn.Module, copy: bool, left_out: Container[str] = ()) -> dict[str, Any]:
    """The `state_dict`, on the CPU if it is a copy."""
    return plain_state(
        model.state_dict(keep_vars=True), lambda t: t.detach().to("cpu", copy=True) if copy else t.detach(), left_out
    )


def plain_state(
    state: dict[str, Any], take: Callable[[Tensor], Tensor], left_out: Container[str] = ()
) -> dict[str, Any]:
    """Tied weights stay one tensor."""
    weights: Any = OrderedDict()
    taken: dict[int, Tensor] = {}
    for key, value in state.items():
        if is_among(plain_key(key), left_out):
            continue
        if isinstance(value, Tensor) and id(value) not in taken:
            taken[id(value)] = take(value)
        weights[plain_key(key)] = taken.get(id(value), value)
    metadata = {plain_key(key): value for key, value in torch_compat.state_metadata(state).items()}
    torch_compat.set_state_metadata(weights, metadata)
    return weights  # type: ignore[no-any-return]


def load_weights(model: nn.Module, weights: dict[str, Any], left_out: Container[str] = ()) -> None:
    state = model.state_dict()
    for key in list(state):
        if is_among(plain_key(key), left_out):
            del state[key]
        else:
            state[key] = weights[plain_key(key)]
    # bitsandbytes' 4-bit layers save their scales, which never change, and cannot load them.
    if unloadable := model.load_state_dict(state, strict=False).unexpected_keys:
        own = model.state_dict()
        for key in unloadable:
            if not torch.equal(own[key].cpu(), state[key].cpu()):
                raise PotluckError(
                    f"the checkpoint has other values for {plain_key(key)}, which this model cannot load. "
                    "Load the same base model with the same quantisation, or use another folder."
                )
