"""Devices that have no float64: Apple's GPUs, and some of Intel's."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes

_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


@functools.cache
def is_supported(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def narrowed_for(device: torch.device, tensor: Tensor, holder: str, notes: Notes) -> Tensor:
    """Python's floats and NumPy's doubles become float64 without anyone's having asked for it."""
    if tensor.dtype not in _NARROWER or is_supported(device):
        return tensor
    notes.once(f"{holder} holds float64, which {device.type} lacks, so that is now fp32. To keep it, pass --cpu.")
    return tensor.to(_NARROWER[tensor.dtype])


def narrow_buffers(model: nn.Module, device: torch.device, notes: Notes) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            torch_compat.own_buffers(module)[name] = narrowed_for(device, buffer, "a model's buffer", notes)


def refuse_weights(parameters: Iterable[Tensor], device: torch.device, dtype: torch.dtype | None = None) -> None:
    """`dtype` is what they are about to become."""
    if any((dtype or parameter.dtype) in _NARROWER for parameter in parameters) and not is_supported(device):
        raise PotluckError(f"these weights are float64, which {device.type} lacks. Use fp32 weights, or pass --cpu.")
