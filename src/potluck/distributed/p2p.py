"""Exchanges between pairs of ranks, and the collectives that are fastest when made of those.

None carries a card. Device tensors go through the CPU unless the group has a direct backend.
"""

import struct
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from potluck.distributed.communicator import Group, Pending
from potluck.hardware.memory import on_the_host
from potluck.utils.tensor_bytes import bytes_of

_LENGTH = struct.Struct("<Q")
_FIRST_BYTES = 256


def send(group: Group, tensor: Tensor, target: int) -> Pending:
    """The tensor must not change until the send has been waited for."""
    backend = _backend_for(group, tensor)
    with on_the_host():
        staged = (tensor.detach() if backend is group.direct else tensor.detach().cpu()).contiguous()
    work = group.usage.start(staged.nbytes, backend.send, [staged], target, 0) if staged.numel() else None
    return Pending(work, group.usage, staged.numel)


def receive(group: Group, tensor: Tensor, source: int) -> Pending:
    """Into a contiguous tensor."""
    backend = _backend_for(group, tensor)
    staged = tensor if tensor.is_cpu or backend is group.direct else torch.empty_like(tensor, device="cpu")
    work = group.usage.start(0, backend.recv, [staged], source, 0) if staged.numel() else None
    return Pending(work, group.usage, lambda: staged is tensor or tensor.copy_(staged))


def tell(group: Group, message: bytes, root: int, listeners: Sequence[int] | None = None) -> bytes:
    """The root's message. Only the root and the listeners, by default all others, call it."""
    if group.rank == root:
        framed = _as_tensor((_LENGTH.pack(len(message)) + message).ljust(_FIRST_BYTES, b"\0"))
        others = [rank for rank in range(group.size) if rank != root] if listeners is None else listeners
        _wait([send(group, part, rank) for rank in others for part in (framed[:_FIRST_BYTES], framed[_FIRST_BYTES:])])
        return message
    receive(group, first := _as_tensor(bytes(_FIRST_BYTES)), root).wait()
    end = _LENGTH.size + _LENGTH.unpack_from(bytes_of(first))[0]
    if end <= _FIRST_BYTES:
        return bytes(bytes_of(first)[_LENGTH.size : end])
    receive(group, rest := _as_tensor(bytes(end - _FIRST_BYTES)), root).wait()
    return b"".join([bytes_of(first)[_LENGTH.size :], bytes_of(rest)])


def all_gather(group: Group, rows: Tensor) -> None:
    """Fill in the other ranks' rows. Gloo's own all-gather would copy everything twice."""
    if not rows.is_cpu and group.direct is not None:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        group.usage.start(rows[0].nbytes, gather, rows.view(-1), rows[group.rank], group.direct)
        return
    others = [rank for rank in range(group.size) if rank != group.rank]
    receipts = [receive(group, rows[rank], rank) for rank in others]
    _wait([send(group, rows[group.rank], rank) for rank in others] + receipts)


def reduce_scatter(group: Group, total: Tensor, rows: Tensor) -> None:
    """Sum everyone's row for this rank into `total`. `rows` is spoilt. Gloo's own would sum all rows everywhere."""
    if not rows.is_cpu and group.direct is not None:
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        group.usage.start(rows.nbytes, scatter, total, rows.view(-1), dist.ReduceOp.SUM, group.direct)
        return
    for distance in range(1, group.size):
        source, target = (group.rank - distance) % group.size, (group.rank + distance) % group.size
        _wait([receive(group, total, source), send(group, rows[target], target)])
        rows[group.rank] += total
    total.copy_(rows[group.rank])


def _backend_for(group: Group, tensor: Tensor) -> dist.ProcessGroup:
    backend: dist.ProcessGroup = group.host if tensor.is_cpu or group.direct is None else group.direct
    return backend


def _as_tensor(raw: bytes) -> Tensor:
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)


def _wait(pendings: list[Pending]) -> None:
    for pending in pendings:
        pending.wait()
