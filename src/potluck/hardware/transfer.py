"""Moves many small tensors between a device and the CPU together, since each copy waits for the device."""

from collections import defaultdict
from typing import TypeVar

import torch
from torch import Tensor

from potluck.utils.compat.torch_compat import tree_flatten, tree_unflatten

_T = TypeVar("_T")


def move_together(nested: _T, device: torch.device | str) -> _T:
    """One copy for each dtype. `nested` holds tensors and other values, in lists, tuples and dicts."""
    leaves, structure = tree_flatten(nested)
    target, alike = torch.device(device), defaultdict[object, list[int]](list)
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.device != target:
            alike[leaf.device, leaf.dtype].append(number)
    if not alike:
        return nested
    for numbers in alike.values():
        flat = torch.cat([leaves[number].reshape(-1) for number in numbers]).to(target)
        for number, part in zip(numbers, flat.split([leaves[number].numel() for number in numbers]), strict=True):
            leaves[number] = part.view(leaves[number].shape)
    moved: _T = tree_unflatten(leaves, structure)
    return moved
