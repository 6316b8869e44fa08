"""Brings a checkpoint's tensors from rank 0 to the others.

In a pool, a model's large tensors wait until the model is prepared. Those that every rank turns out to have, such as
the frozen base under LoRA, never travel. For a model that may be divided, the optimizer's wait too, and they then
travel one at a time, from the mapped file, so that no rank holds them all.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from potluck.distributed.communicator import Communicator
from potluck.hardware.memory import in_cpu_memory
from potluck.utils.tensor_bytes import bytes_of, dtype_name, dtype_named
from potluck.utils.transfer_bar import TransferBar

_BYTES_AT_A_TIME = 4 << 20
_LEAST_WITHHELD_BYTES = 1 << 16


class StateBroadcaster:
    def __init__(
        self, comm: Communicator, withholds: bool, may_be_model_parallel: Callable[[], bool], shows: bool
    ) -> None:
        self._comm = comm
        self._withholds = withholds and comm.size > 1
        self._may_be_model_parallel = may_be_model_parallel
        self._shows = shows
        #: By id. On ranks other than 0 these hold no values.
        self._withheld: dict[int, Tensor] = {}

    def describe(self, outline: Any, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """On rank 0: each tensor's dtype and shape, and whether it waits."""
        kinds = ("model ", "optimizer ") if self._may_be_model_parallel() else ("model ",) if self._withholds else ()
        holders: list[Any] = []
        for key, entry in _parts(outline).items():
            if key.startswith(kinds):
                state = _parts(entry)["state"]
                holders += [state] if key.startswith("model ") else _parts(_parts(state).get("state")).values()
        values = [value for holder in holders for value in _parts(holder).values() if isinstance(value, dict)]
        elsewhere = json.dumps([entry for key, entry in outline["dict"] if not key.startswith(kinds)])
        waiting = {
            v["tensor"] for v in values if "tensor" in v and tensors[v["tensor"]].nbytes >= _LEAST_WITHHELD_BYTES
        }
        waiting = {name for name in waiting if json.dumps(name) not in elsewhere}
        return {name: (dtype_name(tensor.dtype), tensor.shape, name in waiting) for name, tensor in tensors.items()}

    def deliver(self, layouts: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
        """Fills `tensors` on the other ranks."""
        for name, (dtype, shape, waits) in layouts.items():
            if self._comm.rank > 0:
                tensors[name] = torch.empty(shape, dtype=dtype_named(dtype), device="meta" if waits else "cpu")
        self._withheld = {id(tensors[name]): tensors[name] for name, (*_, waits) in layouts.items() if waits}
        self._broadcast(
            "receiving the host's state", (tensors[name] for name, (*_, waits) in layouts.items() if not waits)
        )

    def complete(self, saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        """A model's saved weights, with the withheld ones taken from its `own` or from rank 0. Call it on all ranks."""
        keys = {id(value): key for key, value in saved.items() if id(value) in self._withheld}
        if not keys:
            return dict(saved)
        source = saved if self._comm.rank == 0 else own
        checksums = self._comm.all_gather_json(
            "a look at loaded weights", [zlib.crc32(bytes_of(source[key])) for key in keys.values()]
        )
        values, differing = {}, []
        for (number, key), sums in zip(keys.items(), zip(*checksums, strict=True), strict=True):
            values[number] = source[key]
            if len(set(sums)) > 1:
                values[number] = saved[key] if self._comm.rank == 0 else torch.empty_like(saved[key], device="cpu")
                differing.append(values[number])
        self._broadcast("receiving the host's weights", differing)
        return {key: values.get(id(value), value) for key, value in saved.items()}

    def fetch(self, value: Any) -> Any:
        """One value of the checkpoint, which is not kept. Call it on all ranks."""
        if id(value) not in self._withheld:
            return value
        with in_cpu_memory():
            whole = value.clone() if self._comm.rank == 0 else torch.empty_like(value, device="cpu")
            self._comm.broadcast(whole.view(-1).view(torch.uint8)).wait()
        return whole

    def forget(self) -> None:
        self._withheld = {}

    def _broadcast(self, label: str, tensors: Iterable[Tensor]) -> None:
        filled = (tensor.view(-1).view(torch.uint8) for tensor in tensors if tensor.numel())
        parts = [part for raw in filled for part in raw.split(_BYTES_AT_A_TIME)]
        with TransferBar(label, sum(map(len, parts)), self._shows and bool(parts)) as transfer:
            for part, work in [(part, self._comm.broadcast(part)) for part in parts]:
                work.wait()
                transfer.advance(len(part))


def _parts(outline: Any) -> dict[Any, Any]:
    """Of an encoded mapping, by key. Anything else has none."""
    pairs = outline.get("dict") or outline.get("ordered") or [] if isinstance(outline, dict) else []
    return {key: part for key, part in pairs if isinstance(key, str | int)}
