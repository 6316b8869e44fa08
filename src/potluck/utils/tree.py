"""Batches of any shape: tensors in tuples, lists, dicts, dataclasses and tokenizer outputs."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

ARRAYS = (Tensor, np.ndarray)
#: These count as leaves. A packed sequence keeps its batch sizes on the CPU, so it must move itself.
_WHOLE = (Tensor, PackedSequence)


def children(node: Any) -> dict[Any, Any] | None:
    """A container's parts by key, or None for a leaf."""
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuilt(node: Any, parts: dict[Any, Any]) -> Any:
    """A container of the same type, with these parts."""
    if isinstance(node, list | tuple):
        return type(node)(*parts.values()) if hasattr(node, "_fields") else type(node)(list(parts.values()))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        try:
            return type(node)(parts)  # type: ignore[call-arg]
        except TypeError:
            return parts
    # A copy keeps what the constructor does not take, such as a tokenizer's word positions.
    clone = copy.copy(node)
    for key, part in parts.items():
        if isinstance(clone, MutableMapping):
            clone[key] = part
        else:
            object.__setattr__(clone, key, part)
    return clone


def map_leaves(change: Callable[[Any], Any], node: Any, whole: tuple[type, ...] = _WHOLE) -> Any:
    """`node` with each leaf changed. A container in which nothing changes is returned as it is."""
    parts = None if isinstance(node, whole) else children(node)
    if parts is None:
        return change(node)
    changed = {key: map_leaves(change, part, whole) for key, part in parts.items()}
    return node if all(changed[key] is part for key, part in parts.items()) else rebuilt(node, changed)


def leaves(node: Any, whole: tuple[type, ...] = _WHOLE) -> list[Any]:
    """In the order in which `map_leaves` meets them."""
    parts = None if isinstance(node, whole) else children(node)
    return [node] if parts is None else [leaf for part in parts.values() for leaf in leaves(part, whole)]


def count_samples(batch: Any) -> int | None:
    """The length that most of a ready-made batch's fields share."""
    arrays: list[int] = []
    lists: list[int] = []

    def vote(node: Any, is_field: bool) -> None:
        if isinstance(node, PackedSequence):
            arrays.append(int(node.batch_sizes[0]))
        elif isinstance(node, ARRAYS):
            arrays.extend(node.shape[:1])
        elif isinstance(node, list | tuple) and (_all_scalars(node) or (is_field and isinstance(node, list))):
            lists.append(len(node))
        else:
            for part in (children(node) or {}).values():
                vote(part, True)

    vote(batch, False)
    votes = Counter(arrays + [length for length in lists if not arrays or length in arrays])
    return votes.most_common(1)[0][0] if votes else None


def slice_samples(batch: Any, size: int, part: slice, is_field: bool = False) -> Any:
    """`part` of every field that has one entry for each of the `size` samples. Other fields stay whole."""
    if isinstance(batch, ARRAYS):
        return batch[part] if batch.shape[:1] == (size,) else batch
    if isinstance(batch, PackedSequence):
        return pack_sequence(unpack_sequence(batch)[part], enforce_sorted=batch.sorted_indices is None)
    is_sequence = isinstance(batch, list | tuple) and not hasattr(batch, "_fields")
    if is_sequence and len(batch) == size and (_all_scalars(batch) or (is_field and not all_have_rows(batch, size))):
        return batch[part]
    parts = children(batch)
    if parts is None:
        return batch
    return rebuilt(batch, {key: slice_samples(field, size, part, True) for key, field in parts.items()})


def all_have_rows(items: Iterable[Any], rows: int) -> bool:
    """Whether these look like a batch's fields, and not like its samples."""
    return all(isinstance(item, ARRAYS) and item.shape[:1] == (rows,) for item in items)


def _all_scalars(items: Iterable[Any]) -> bool:
    return all(not isinstance(item, ARRAYS) and children(item) is None for item in items)
