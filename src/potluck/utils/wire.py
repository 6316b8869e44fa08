"""Nested plain values and tensors as bytes, and back. Unlike pickle, decoding runs none of a peer's code.

This is a stored format too, since Lightning's checkpoints hold these bytes: only add to it.
"""

import dataclasses
import json
import math
import struct
from typing import Any

import numpy as np
import torch

from potluck.utils.errors import PotluckError
from potluck.utils.nested import Containers
from potluck.utils.tensor_bytes import bytes_of, dtype_name, dtype_named, tensor_from

_LENGTH = struct.Struct("<I")
_CONTAINERS = Containers({"tuple": tuple}, {"dict": dict})


def encode(value: Any) -> bytes:
    """Any mapping or dataclass arrives as a dict, and a named tuple as a tuple."""
    blobs: list[memoryview | bytes] = []

    def encode_leaf(item: Any, path: str) -> Any:
        if isinstance(item, np.generic):
            item = item.item()
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, range):
            return list(item)
        if isinstance(item, torch.Tensor):
            blobs.append(bytes_of(item))
            return {"tensor": [dtype_name(item.dtype), list(item.shape)]}
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            blobs.append(item.tobytes())
            return {"array": [item.dtype.str, list(item.shape)]}
        if isinstance(item, bytes):
            blobs.append(item)
            return {"bytes": len(item)}
        if dataclasses.is_dataclass(item):
            fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
            return _CONTAINERS.outline(fields, encode_leaf)
        raise PotluckError(
            f"a {type(item).__name__} cannot be sent between ranks. "
            "Use tensors, arrays, numbers or strings, in tuples, lists or dicts."
        )

    text = json.dumps(_CONTAINERS.outline(value, encode_leaf), separators=(",", ":")).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *blobs])


def decode(message: bytes) -> Any:
    view = memoryview(message)
    position = _LENGTH.size + _LENGTH.unpack_from(view)[0]

    def take(size: int) -> memoryview:
        nonlocal position
        position += size
        return view[position - size : position]

    def decode_leaf(kind: str, detail: Any) -> Any:
        if kind == "bytes":
            return bytes(take(detail))
        name, shape = detail
        if kind == "tensor":
            dtype = dtype_named(name)
            return tensor_from(take(math.prod(shape) * dtype.itemsize), dtype, shape)
        return np.frombuffer(take(math.prod(shape) * np.dtype(name).itemsize), name).reshape(shape).copy()

    return _CONTAINERS.rebuild(json.loads(bytes(view[_LENGTH.size : position])), decode_leaf)
