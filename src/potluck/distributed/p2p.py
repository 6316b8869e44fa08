"""Exchanges between pairs of ranks, and the collectives that are fastest when made of those.

None exchanges headers. Device tensors go through the CPU unless the group has a direct backend.
"""

import struct
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from potluck.distributed.communicator import Communicator
from potluck.distributed.work import Work
from potluck.hardware.memory import in_cpu_memory
from potluck.hardware.transfer import Download, copy_to_device, staging_like
from potluck.utils.tensor_bytes import bytes_of

_LENGTH = struct.Struct("<Q")
_FIRST_BYTES = 256


def send(comm: Communicator, tensor: Tensor, target: int) -> Work:
    """The tensor must not change until the send has been waited for."""
    backend = _backend_for(comm, tensor)
    with in_cpu_memory():
        staged = (tensor.detach() if backend is comm.device_group else Download([tensor]).wait()[0]).contiguous()
    work = comm.stats.start(staged.nbytes, backend.send, [staged], target, 0) if staged.numel() else None
    return Work(work, comm.stats, staged.numel)


def receive(comm: Communicator, tensor: Tensor, source: int) -> Work:
    """Into a contiguous tensor."""
    backend = _backend_for(comm, tensor)
    staged = tensor if tensor.is_cpu or backend is comm.device_group else staging_like(tensor, tensor.device)
    work = comm.stats.start(0, backend.recv, [staged], source, 0) if staged.numel() else None
    return Work(work, comm.stats, None if staged is tensor else lambda: copy_to_device(tensor, staged))


def send_bytes(comm: Communicator, message: bytes, listeners: Sequence[int] | None = None) -> list[Work]:
    """The root's side of `broadcast_bytes`, without a wait."""
    framed = _as_tensor((_LENGTH.pack(len(message)) + message).ljust(_FIRST_BYTES, b"\0"))
    others = [rank for rank in range(comm.size) if rank != comm.rank] if listeners is None else listeners
    return [send(comm, part, rank) for rank in others for part in (framed[:_FIRST_BYTES], framed[_FIRST_BYTES:])]


def broadcast_bytes(comm: Communicator, message: bytes, root: int, listeners: Sequence[int] | None = None) -> bytes:
    """The root's message. Only the root and the listeners, by default all others, call it."""
    if comm.rank == root:
        _wait(send_bytes(comm, message, listeners))
        return message
    receive(comm, first := _as_tensor(bytes(_FIRST_BYTES)), root).wait()
    end = _LENGTH.size + _LENGTH.unpack_from(bytes_of(first))[0]
    if end <= _FIRST_BYTES:
        return bytes(bytes_of(first)[_LENGTH.size : end])
    receive(comm, rest := _as_tensor(bytes(end - _FIRST_BYTES)), root).wait()
    return b"".join([bytes_of(first)[_LENGTH.size :], bytes_of(rest)])


def all_gather(comm: Communicator, rows: Tensor) -> None:
    """Fill in the other ranks' rows. Gloo's own all-gather would copy everything twice."""
    if not rows.is_cpu and comm.device_group is not None:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        comm.stats.start(rows[0].nbytes, gather, rows.view(-1), rows[comm.rank], comm.device_group)
        return
    others = [rank for rank in range(comm.size) if rank != comm.rank]
    receipts = [receive(comm, rows[rank], rank) for rank in others]
    _wait([send(comm, rows[comm.rank], rank) for rank in others] + receipts)


def reduce_scatter(comm: Communicator, total: Tensor, rows: Tensor) -> None:
    """Sum everyone's row for this rank into `total`. `rows` is spoilt. Gloo's own would sum all rows everywhere."""
    if not rows.is_cpu and comm.device_group is not None:
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        comm.stats.start(rows.nbytes, scatter, total, rows.view(-1), dist.ReduceOp.SUM, comm.device_group)
        return
    for distance in range(1, comm.size):
        source, target = (comm.rank - distance) % comm.size, (comm.rank + distance) % comm.size
        _wait([receive(comm, total, source), send(comm, rows[target], target)])
        rows[comm.rank] += total
    total.copy_(rows[comm.rank])


def _backend_for(comm: Communicator, tensor: Tensor) -> dist.ProcessGroup:
    backend: dist.ProcessGroup = comm.cpu_group if tensor.is_cpu or comm.device_group is None else comm.device_group
    return backend


def _as_tensor(raw: bytes) -> Tensor:
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)


def _wait(works: list[Work]) -> None:
    for work in works:
        work.wait()
