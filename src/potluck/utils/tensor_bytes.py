"""Tensors as raw bytes and back. Nothing here can run a peer's code."""

import math
from collections.abc import Sequence

import torch


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The values in row-major order. It shares memory with a contiguous CPU tensor."""
    flat = tensor.detach().cpu().resolve_conj().reshape(-1).contiguous()
    if flat.numel() < 2:
        # One element counts as contiguous at any stride, but `view` insists on a stride of 1.
        flat = torch.empty(flat.numel(), dtype=flat.dtype).copy_(flat)
    return flat.view(torch.uint8).numpy().data


def tensor_from(raw: bytes | bytearray | memoryview, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """A CPU tensor of these bytes. It takes over a bytearray, and copies anything else."""
    if math.prod(shape) == 0:
        return torch.empty(tuple(shape), dtype=dtype)
    return torch.frombuffer(raw if isinstance(raw, bytearray) else bytearray(raw), dtype=dtype).view(tuple(shape))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype
