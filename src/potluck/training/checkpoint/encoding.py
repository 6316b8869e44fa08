"""A nested state as JSON and named tensors, and back. This is a stored format: only add to it."""

import base64
import functools
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.nested import Containers
from potluck.utils.tensor_bytes import dtype_name, dtype_named

#: In a model's entry: the checksums of the weights that it leaves out.
BASE = "base"
_CONTAINERS = Containers(
    {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset},
    {"counter": Counter, "ordered": OrderedDict, "dict": dict},
)


class StateEncoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, path: str = "") -> Any:
        return _CONTAINERS.outline(value, self._encode_leaf, path)

    def _encode_leaf(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return {kind: [value.dtype.str, list(value.shape), self._keep(raw, path)]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if isinstance(value, int | float | str):
            return value
        if isinstance(value, Tensor):
            return self._encode_tensor(value.detach(), path)
        if isinstance(value, deque):
            return {"deque": [self.encode(list(value), path), value.maxlen]}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        if isinstance(value, torch.device | PurePath):
            return {"device" if isinstance(value, torch.device) else "path": str(value)}
        raise PotluckError(
            f"cannot save {path.lstrip('/')}: it is a {type(value).__name__}, and a checkpoint holds no code. "
            "Have its state_dict return tensors, arrays, numbers and strings, in lists and dicts."
        )

    def _encode_tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_meta:
            raise PotluckError(
                f"cannot save {path.lstrip('/')}: it has no values, as when a device_map has offloaded it. "
                "Leave out checkpoint_dir and use the model's own save_pretrained, or load it without offloading."
            )
        if tensor.is_sparse:
            return {
                "sparse": self.encode(
                    [torch_compat.sparse_indices(tensor), torch_compat.sparse_values(tensor), list(tensor.shape)], path
                )
            }
        if tensor.is_complex():
            return {"complex": self._keep(torch.view_as_real(tensor.resolve_conj()), path)}
        return {"tensor": self._keep(tensor, path)}

    def _keep(self, tensor: Tensor, path: str) -> str:
        """Tied weights are stored once. The tensor is held, so its address cannot be used again."""
        address = tensor.device, tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()
        if address not in self._names:
            name = path.lstrip("/")
            self._names[address] = name if name not in self.tensors else f"{name}#{len(self.tensors)}"
            self.tensors[self._names[address]] = tensor
        return self._names[address]


def leaves_weights_out(outline: Any) -> bool:
    """For the outline of a run's state."""
    entries = (entry for name, entry in outline.get("dict", ()) if str(name).startswith("model "))
    return any(key == BASE for entry in entries for key, _ in entry["dict"])


def decode(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    return _CONTAINERS.rebuild(outline, functools.partial(_decode_leaf, tensors))


def _decode_leaf(tensors: Mapping[str, Tensor], kind: str, detail: Any) -> Any:
    if kind in ("array", "scalar"):
        array = np.frombuffer(tensors[detail[2]].numpy().tobytes(), detail[0]).reshape(detail[1]).copy()
        return array if kind == "array" else array[()]
    builders: dict[str, Any] = {
        "tensor": tensors.__getitem__,
        "complex": lambda name: torch.view_as_complex(tensors[name]),
        "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
        "deque": lambda parts: deque(*parts),
        "float": float,
        "bytes": base64.b64decode,
        "dtype": dtype_named,
        "device": torch.device,
        "path": Path,
    }
    return builders[kind](detail)
