"""Nested plain values and tensors as bytes, and back. Unlike pickle, decoding runs none of a peer's code."""

import dataclasses
import json
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from potluck.utils.errors import PotluckError
from potluck.utils.tensor_bytes import bytes_of, dtype_name, dtype_named, tensor_from

_LENGTH = struct.Struct("<I")


def encode(value: Any) -> bytes:
    """Any mapping or dataclass arrives as a dict, and a named tuple as a tuple."""
    blobs: list[memoryview | bytes] = []

    def outline(item: Any) -> Any:
        if isinstance(item, np.generic):
            item = item.item()
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, list | range):
            return [outline(part) for part in item]
        if isinstance(item, tuple):
            return {"tuple": [outline(part) for part in item]}
        if isinstance(item, torch.Tensor):
            blobs.append(bytes_of(item))
            return {"tensor": [dtype_name(item.dtype), list(item.shape)]}
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            blobs.append(item.tobytes())
            return {"array": [item.dtype.str, list(item.shape)]}
        if isinstance(item, bytes):
            blobs.append(item)
            return {"bytes": len(item)}
        if isinstance(item, Mapping):
            return {"dict": [[outline(key), outline(part)] for key, part in item.items()]}
        if dataclasses.is_dataclass(item):
            return outline({field.name: getattr(item, field.name) for field in dataclasses.fields(item)})
        raise PotluckError(
            f"a {type(item).__name__} cannot be sent between ranks. "
            "Use tensors, arrays, numbers or strings, in tuples, lists or dicts."
        )

    text = json.dumps(outline(value), separators=(",", ":")).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *blobs])


def decode(message: bytes) -> Any:
    view = memoryview(message)
    position = _LENGTH.size + _LENGTH.unpack_from(view)[0]

    def take(size: int) -> memoryview:
        nonlocal position
        position += size
        return view[position - size : position]

    def build(item: Any) -> Any:
        if isinstance(item, list):
            return [build(part) for part in item]
        if not isinstance(item, dict):
            return item
        ((kind, detail),) = item.items()
        if kind == "tuple":
            return tuple(build(detail))
        if kind == "dict":
            return dict(build(detail))
        if kind == "bytes":
            return bytes(take(detail))
        name, shape = detail
        if kind == "tensor":
            dtype = dtype_named(name)
            return tensor_from(take(math.prod(shape) * dtype.itemsize), dtype, shape)
        return np.frombuffer(take(math.prod(shape) * np.dtype(name).itemsize), name).reshape(shape).copy()

    return build(json.loads(bytes(view[_LENGTH.size : position])))
