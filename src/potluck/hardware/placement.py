"""Moves models and optimizers to a device. Each parameter stays the same object, so optimizers stay bound."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from potluck.errors import PotluckError


def refuse_unbuilt(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise PotluckError(f"{name} has no shape yet. Run one batch through the model before run.prepare.")
        if parameter.is_meta:
            raise PotluckError(f"{name} is on the meta device and has no values. Load the weights before run.prepare.")


def move_parameters(parameters: Iterable[Tensor], device: torch.device) -> None:
    for parameter in parameters:
        if parameter.device == device:
            continue
        gradient, parameter.grad = parameter.grad, None
        moved = parameter.detach().to(device)
        if torch._has_compatible_shallow_copy_type(parameter, moved):
            parameter.data = moved
        else:
            # `Module.to` would make a new parameter here, and untie shared weights.
            twin = nn.Parameter(moved, parameter.requires_grad)
            vars(twin).update(vars(parameter))
            torch.utils.swap_tensors(parameter, twin)
        parameter.grad = None if gradient is None else gradient.to(device)


def move_model(model: nn.Module, device: torch.device) -> None:
    if any(not torch._has_compatible_shallow_copy_type(p, torch.empty(0, device=device)) for p in model.parameters()):
        move_parameters(model.parameters(), device)
    model.to(device)


def move_state(optimizer: torch.optim.Optimizer) -> None:
    """Loading a state puts each part where its parameter is, by the optimizer's own rules."""
    for parameter, state in optimizer.state.items():
        parts = [part for part in state.values() if isinstance(part, Tensor) and part.dim()]
        if any(part.device != parameter.device or part.dtype == torch.float16 != parameter.dtype for part in parts):
            optimizer.load_state_dict(optimizer.state_dict())
            return
