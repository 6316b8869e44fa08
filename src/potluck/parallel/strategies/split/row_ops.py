"""The operations between layers that keep a result in pieces. Any other makes it whole first."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from potluck.parallel.strategies.split.pipeline import Cut
from potluck.parallel.strategies.split.remote_tensor import leaves, sizes_of
from potluck.utils.placeholder import name_of

_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)
_CONVERSIONS = ("float", "to", "contiguous")
_RESHAPES = ("view", "reshape", "flatten")
_VALUE_BY_VALUE = {"tanh", "relu", "gelu", "silu", "div", "__truediv__"}
_VALUE_BY_VALUE |= {spelling.format(name) for name in ("add", "sub", "mul") for spelling in ("{}", "__{}__", "__r{}__")}


@dataclass(frozen=True)
class RowOperation:
    of_piece: Callable[..., Any]
    cut: Cut
    #: The rows of each piece's result.
    sizes: tuple[int, ...]
    #: For the script, from that result.
    finish: Callable[[Tensor], Tensor] = lambda result: result


def in_pieces(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> RowOperation | None:
    if not args or (sizes := sizes_of(args[0])) is None:
        return None
    name, first, others = name_of(function), args[0], leaves((args[1:], kwargs))
    tensors = [leaf for leaf in others if isinstance(leaf, Tensor)]
    if function is functional.cross_entropy:
        return _cross_entropy(sizes, _CROSS_ENTROPY.bind(*args, **kwargs).arguments)
    if name in _VALUE_BY_VALUE and not kwargs.get("inplace") and all(t.shape == first.shape for t in tensors):
        cut = Cut.of(args, kwargs, sizes)
        return RowOperation(function, cut, sizes) if sum(cut.is_cut) == 1 + len(tensors) else None
    if tensors or not first.numel():
        return None
    alone = Cut.of((first,), {}, sizes)
    if name in _CONVERSIONS or (name == "__getitem__" and _keeps_rows(args[1], first.dim())):
        return RowOperation(lambda piece: function(piece, *args[1:], **kwargs), alone, sizes)
    if name in _RESHAPES and not any(isinstance(leaf, torch.dtype) for leaf in others):
        shape = function(torch.empty(first.shape, device="meta"), *args[1:], **kwargs).shape
        if shape and not any(size * shape[0] % len(first) for size in sizes):
            rows = tuple(size * shape[0] // len(first) for size in sizes)
            return RowOperation(lambda piece: piece.reshape(-1, *shape[1:]), alone, rows)
    return None


def _keeps_rows(index: Any, dimensions: int) -> bool:
    if not isinstance(index, tuple) or not index or not all(isinstance(part, slice | int) for part in index[1:]):
        return False
    return bool(index[0] == slice(None)) or (index[0] is Ellipsis and len(index) <= dimensions)


def _cross_entropy(sizes: tuple[int, ...], given: dict[str, Any]) -> RowOperation | None:
    """So that a vocabulary's logits are never joined, and the loss is in the pipeline too."""
    logits, target, reduction = given["input"], given["target"], given.get("reduction", "mean")
    has_more = any(given.get(key) is not None for key in ("weight", "size_average", "reduce"))
    if has_more or reduction not in ("mean", "sum") or logits.dim() < 2 or target.is_floating_point():
        return None
    if target.shape[:1] != logits.shape[:1]:
        return None
    ignored, smoothing = given.get("ignore_index", -100), given.get("label_smoothing", 0.0)

    def total(logits: Tensor, target: Tensor) -> Tensor:
        options = {"ignore_index": ignored, "label_smoothing": smoothing}
        return functional.cross_entropy(logits, target, reduction="sum", **options)[None]

    def finish(totals: Tensor) -> Tensor:
        return totals.sum() / (target != ignored).sum() if reduction == "mean" else totals.sum()

    return RowOperation(total, Cut.of((logits, target), {}, sizes), (1,) * len(sizes), finish)
