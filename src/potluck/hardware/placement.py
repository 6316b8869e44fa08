"""Moves models and optimizers to a device. Each parameter stays the same object, so optimizers stay bound."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from potluck.utils import quantized
from potluck.utils.compat import accelerate_compat, torch_compat
from potluck.utils.errors import PotluckError


def refuse_unbuilt(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise PotluckError(f"{name} has no shape yet. Run one batch through the model before run.prepare.")
        if parameter.is_meta:
            raise PotluckError(
                f"{name} is on the meta device and has no values. Load the weights before run.prepare; "
                "from_pretrained without a dtype maps them from their file, and takes no memory."
            )


def is_dispatched(model: nn.Module, device: torch.device) -> bool:
    """Whether a `device_map` has tied some layers to another place than `device`. Its hooks would undo a move."""
    hooks = [hook for module in model.modules() for hook in accelerate_compat.device_hooks(module)]
    places = (getattr(hook, "execution_device", None) for hook in hooks)
    others = {torch.device(place) for place in places if place is not None} - {device, torch.device(device.type)}
    is_offloaded = any(getattr(hook, "offload", False) for hook in hooks)
    return bool(others) or is_offloaded or len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1


def replace_values(parameter: Tensor, values: Tensor) -> None:
    if torch_compat.can_swap_data(parameter, values):
        parameter.data = values
        return
    # `Module.to` would make a new parameter here, and untie shared weights.
    clone = nn.Parameter(values, parameter.requires_grad)
    vars(clone).update(vars(parameter))
    torch.utils.swap_tensors(parameter, clone)


def dtype_under(dtype: torch.dtype | None, parameter: Tensor) -> torch.dtype:
    """What a parameter becomes when its model is converted to `dtype`. Packed 4-bit values may pose as floats."""
    is_converted = parameter.is_floating_point() and not quantized.is_quantized(parameter)
    return dtype if dtype is not None and is_converted else parameter.dtype


def move_parameters(parameters: Iterable[Tensor], device: torch.device, dtype: torch.dtype | None = None) -> None:
    """`dtype` is for those that hold floats."""
    for parameter in parameters:
        wanted = dtype_under(dtype, parameter)
        quantized.change_scales(parameter, lambda scale: scale.to(device))
        if parameter.device == device and parameter.dtype == wanted:
            continue
        gradient, parameter.grad = parameter.grad, None
        replace_values(parameter, parameter.detach().to(device, wanted))
        parameter.grad = None if gradient is None else gradient.to(device, wanted)


def move_buffers(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """They are widened to `dtype`, and never narrowed: rotary frequencies and the like need their precision."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            wanted = torch.promote_types(dtype, buffer.dtype) if dtype and buffer.is_floating_point() else buffer.dtype
            torch_compat.own_buffers(module)[name] = buffer.to(device, wanted)


def move_model(model: nn.Module, device: torch.device, dtype: torch.dtype | None = None) -> None:
    if dtype is not None:
        move_parameters(model.parameters(), device, dtype)
        move_buffers(model, device, dtype)
    if any(not torch_compat.can_swap_data(p, torch.empty(0, device=device)) for p in model.parameters()):
        move_parameters(model.parameters(), device)
    model.to(device)


def move_state(optimizer: torch.optim.Optimizer) -> None:
    """Loading a state puts each part where its parameter is, by the optimizer's own rules."""
    for parameter, state in optimizer.state.items():
        parts = [part for part in state.values() if isinstance(part, Tensor) and part.dim()]
        if any(part.device != parameter.device or part.dtype == torch.float16 != parameter.dtype for part in parts):
            optimizer.load_state_dict(optimizer.state_dict())
            return
