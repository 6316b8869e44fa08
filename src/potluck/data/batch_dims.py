"""Cuts a ready-made batch along the dimensions that `run.prepare(loader, batch_dim=...)` names."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from potluck.utils import tree
from potluck.utils.errors import SettingError

_WAYS = (
    "Name each field's dimension of samples, or None to keep it whole, as in run.prepare(loader, batch_dim=(1, 0)). "
    "If a batch cannot be cut, as one graph cannot, set batch_size and join its items in collate_fn."
)


def count_samples(batch: Any, dims: Any) -> int | None:
    if dims is None:
        return tree.count_samples(batch)
    sizes: list[int] = []
    _map_fields(lambda field, dim: sizes.append(field.shape[dim]), batch, dims)
    if len(set(sizes)) != 1:
        raise SettingError(f"batch_dim is {dims!r}, where this batch's fields have the sizes {sizes}. {_WAYS}")
    return sizes[0]


def take(batch: Any, dims: Any, size: int, part: slice) -> Any:
    if dims is None:
        return tree.slice_samples(batch, size, part)

    def cut(field: Any, dim: int) -> Any:
        piece = field[(slice(None),) * (dim % field.ndim) + (part,)]
        # Scripts call `view` on it.
        return piece.contiguous() if isinstance(piece, Tensor) else piece.copy()

    return _map_fields(cut, batch, dims)


def _map_fields(change: Callable[[Any, int], Any], node: Any, dims: Any) -> Any:
    parts, given = tree.children(node), tree.children(dims)
    if dims is None or (parts is None and not isinstance(node, tree.ARRAYS)):
        return node
    if parts is not None and (given is None or given.keys() == parts.keys()):
        return tree.rebuilt(
            node, {k: _map_fields(change, p, dims if given is None else given[k]) for k, p in parts.items()}
        )
    if parts is None and type(dims) is int and -node.ndim <= dims < node.ndim:
        return change(node, dims)
    what = f"the fields {list(parts)}" if parts is not None else f"a field of shape {list(node.shape)}"
    raise SettingError(f"batch_dim has {dims!r} for {what}. {_WAYS}")


def doubt_about(batch: Any, size: int, models: Iterable[nn.Module]) -> str | None:
    """Why cutting this share along dimension 0 may have been wrong. `size` is its number of rows."""
    fields = [leaf for leaf in tree.leaves(batch) if isinstance(leaf, Tensor) and leaf.dim() > 1]
    opening = "a loader with batch_size=None has its batches cut along dimension 0"
    for field in fields:
        if len(field) != size and not field.is_floating_point():
            return f"{opening}, but its field of shape {list(field.shape)} stays whole, and may index rows. {_WAYS}"
    if not fields or any(isinstance(leaf, nn.utils.rnn.PackedSequence) for leaf in tree.leaves(batch)):
        return None
    for layer in (layer for model in models for layer in model.modules()):
        if getattr(layer, "batch_first", True) is False:
            return f"{opening}, which a {type(layer).__name__} without batch_first takes for time. {_WAYS}"
    return None
