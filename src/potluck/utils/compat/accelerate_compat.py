"""Accelerate's private names."""

from collections.abc import Mapping
from typing import Any


def is_initialised(state_class: Any) -> bool:
    """For `PartialState` or `AcceleratorState`, whose instances all share one state."""
    return bool(state_class._shared_state)


def is_from_an_accelerator(options: Mapping[str, Any]) -> bool:
    """Given the keyword arguments of `AcceleratorState`."""
    return bool(options.get("_from_accelerator"))


def device_hooks(module: Any) -> list[Any]:
    """The hooks that `dispatch_model` has put on this module itself."""
    hook = getattr(module, "_hf_hook", None)
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def set_ranks(state_class: Any, rank: int, world_size: int) -> None:
    """For `PartialState`, once it is initialised."""
    state_class._shared_state.update(process_index=rank, num_processes=world_size)
