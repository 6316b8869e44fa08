"""Guesses how a script calls its model on a batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from potluck.utils import tree


def resized(example: Any, size: int, samples: int) -> Any:
    """A batch like `example`, which has `size` samples. Its values mean nothing."""

    def grown(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        shape = (samples, *leaf.shape[1:]) if leaf.shape[:1] == (size,) else leaf.shape
        return (torch.randn if leaf.is_floating_point() else torch.ones)(shape, dtype=leaf.dtype)

    return tree.map_leaves(grown, example)


def loss_of(model: nn.Module, batch: Any) -> Tensor:
    """A mapping gives keywords, and of several fields the last is the target. Any other loss is cross-entropy."""
    if isinstance(batch, Mapping):
        output = model(**batch)
    elif isinstance(batch, list | tuple):
        output = model(*(batch[:-1] or batch))
    else:
        output = model(batch)
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"]  # type: ignore[no-any-return]
    first: Tensor = next(leaf for leaf in tree.leaves(output) if isinstance(leaf, Tensor))
    if first.dim() < 2:
        return first.mean()
    rows = first.flatten(0, -2).float()
    return nn.functional.cross_entropy(rows, torch.zeros(len(rows), dtype=torch.long, device=rows.device))


def fuses_its_loss(model: nn.Module) -> bool:
    """TRL gives a model a `forward` that never holds all the logits."""
    codes = (getattr(vars(module).get("forward"), "__code__", None) for module in model.modules())
    return any("fused_lm_head" in code.co_varnames for code in codes if code is not None)
