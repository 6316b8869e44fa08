"""`torch.cuda` and its like, for any device."""

from typing import Any

import torch


def module_of(device: torch.device) -> Any:
    return _XlaModule if device.type == "xla" else torch.get_device_module(device)


class _XlaModule:
    """torch_xla registers no such module, and its generator's state is one number."""

    @staticmethod
    def get_rng_state(device: torch.device) -> torch.Tensor:
        from torch_xla.core import xla_model

        return torch.tensor(list(xla_model.get_rng_state().to_bytes(8)), dtype=torch.uint8)

    @staticmethod
    def set_rng_state(state: torch.Tensor, device: torch.device) -> None:
        from torch_xla.core import xla_model

        xla_model.set_rng_state(int.from_bytes(bytes(state.tolist())))

    @staticmethod
    def synchronize() -> None:
        import torch_xla

        torch_xla.sync(wait=True)
