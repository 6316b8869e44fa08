"""Activation checkpointing: a block keeps only its inputs, and runs again in backward."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from potluck.utils import tree
from potluck.utils.blocks import find_blocks
from potluck.utils.layer_cache import without_caches
from potluck.utils.patching import ForwardPatch


def recompute_blocks(model: nn.Module) -> bool:
    """Says whether the model has any block worth it. A single layer keeps no more than its input anyway."""
    blocks = [block for block in find_blocks(model).values() if next(block.children(), None) is not None]
    if not blocks and isinstance(model, nn.Sequential):
        blocks = [child for child in model if isinstance(child, nn.Sequential)]
    for block in blocks:
        if not Recomputed.is_on(block):
            Recomputed(block)
    return bool(blocks)


class Recomputed(ForwardPatch):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or getattr(self.module, "gradient_checkpointing", False) is True:
            return self.__wrapped__(*args, **kwargs)
        if (call := without_caches(args, kwargs)) is None:
            return self.__wrapped__(*args, **kwargs)
        args, kwargs = call
        return checkpoint(
            lambda *_: self.__wrapped__(*args, **kwargs),
            # From these it learns which device's dropout to repeat.
            *(leaf for leaf in tree.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)),
            use_reentrant=False,
            context_fn=lambda: (contextlib.nullcontext(), BuffersKept(self.module)),
        )


class BuffersKept:
    """BatchNorm's running statistics must not move twice. A class, since a kept graph enters it again."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block

    def __enter__(self) -> None:
        self._saved = [(buffer, buffer.clone()) for buffer in self._statistics()]

    def __exit__(self, *_: Any) -> None:
        for buffer, before in self._saved:
            buffer.data.copy_(before)

    def _statistics(self) -> Iterator[torch.Tensor]:
        for module in self._block.modules():
            if getattr(module, "track_running_stats", False):
                yield from module.buffers(recurse=False)
