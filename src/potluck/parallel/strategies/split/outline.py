"""What a call returned on one rank, described to the others: its structure and plain values, but no tensor's values."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from potluck.utils import tree
from potluck.utils.errors import PotluckError
from potluck.utils.tensor_bytes import dtype_name, dtype_named

_PLAIN = (type(None), bool, int, float, str, bytes, *tree.ARRAYS[1:])


def describe(item: Any, arguments: list[Any], describe_tensor: Callable[[Tensor], Any]) -> Any:
    """An object that was passed in, such as a cache, stands for each rank's own."""
    if isinstance(item, Tensor):
        return "tensor", describe_tensor(item)
    if isinstance(item, _PLAIN):
        return "plain", item
    if isinstance(item, torch.dtype):
        return "dtype", dtype_name(item)
    if (parts := tree.children(item)) is not None:
        kind = type(item).__module__, type(item).__qualname__
        return "container", (kind, [(key, describe(part, arguments, describe_tensor)) for key, part in parts.items()])
    for number, argument in enumerate(arguments):
        if argument is item:
            return "argument", number
    raise PotluckError(
        f"a layer of a split model returned a {type(item).__name__}, which the other ranks cannot rebuild. "
        "Return tensors in tuples, lists, dicts or dataclasses, or use --strategy shard."
    )


def rebuild(outline: Any, arguments: list[Any], rebuild_tensor: Callable[[Any], Any]) -> Any:
    kind, detail = outline
    if kind == "tensor":
        return rebuild_tensor(detail)
    if kind == "container":
        return _container(_class_named(*detail[0]), {k: rebuild(v, arguments, rebuild_tensor) for k, v in detail[1]})
    return dtype_named(detail) if kind == "dtype" else arguments[detail] if kind == "argument" else detail


def _class_named(module: str, name: str) -> Any:
    """Another rank's word imports nothing, and can name only a class that holds data."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if found is not None else None
    if not isinstance(found, type) or not (issubclass(found, list | tuple | dict) or dataclasses.is_dataclass(found)):
        raise PotluckError(f"a layer of a split model returned a {name}. Define that class at the top of a module.")
    return found


def _container(kind: Any, parts: dict[Any, Any]) -> Any:
    if issubclass(kind, list | tuple):
        return kind(*parts.values()) if hasattr(kind, "_fields") else kind(list(parts.values()))
    if issubclass(kind, dict):
        return kind(**parts) if hasattr(kind, "__dataclass_fields__") else kind(parts)
    built = object.__new__(kind)
    for key, part in parts.items():
        object.__setattr__(built, key, part)
    return built
