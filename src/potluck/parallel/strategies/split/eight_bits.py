"""Activations and their gradients in 8 bits, for a slow link."""

import torch
from torch import Tensor
from torch.nn import functional

#: Values to a scale. Language models have a few huge activations, each of which coarsens only its own block.
_BLOCK = 64


def encoded_bytes(values: int) -> int:
    return -(-values // _BLOCK) * (_BLOCK + 4)


def encode(tensor: Tensor) -> Tensor:
    blocks = functional.pad(tensor.detach().reshape(-1).float(), (0, -tensor.numel() % _BLOCK)).view(-1, _BLOCK)
    # An overflow leaves its scale infinite, so the loss scale still sees it.
    scales = blocks.abs().amax(1, keepdim=True) / 127
    levels = (blocks / scales).nan_to_num(0).round().clamp(-127, 127).to(torch.int8)
    return torch.cat([scales.view(-1).view(torch.uint8), levels.view(-1).view(torch.uint8)])


def decode(raw: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    start = len(raw) // (_BLOCK + 4) * 4
    blocks = raw[start:].view(torch.int8).view(-1, _BLOCK) * raw[:start].view(torch.float32)[:, None]
    return blocks.view(-1)[: shape.numel()].view(shape).to(dtype, copy=True)
