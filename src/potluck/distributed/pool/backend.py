"""A torch.distributed backend whose tensors travel through the pool.

A collective sends at once, on the caller's thread, and receives on the group's own thread. So several can be in
flight and share one wait for the link's latency. Sums are taken in rank order, which makes them equal everywhere.

A collective that misses a lost rank is completed with a stand-in for its values, and then raises `RankLostError` on all
ranks. So Potluck's own calls can catch that and stay in step, while a script's calls never use a stand-in unawares.
"""

import atexit
import dataclasses
import functools
import queue
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from potluck.config.process_info import ProcessInfo
from potluck.distributed import current_call
from potluck.distributed.bytes_backend import BytesBackend
from potluck.distributed.pool.frames import Header
from potluck.distributed.pool.mailbox import Mailbox
from potluck.distributed.pool.packets import EVERYONE
from potluck.distributed.pool.work import PoolWork
from potluck.utils.errors import PotluckError, RankLostError
from potluck.utils.tensor_bytes import bytes_of, dtype_name, tensor_from

NAME = "potluck"
_T = TypeVar("_T")
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class _UnusedStore(dist.Store):
    """torch demands a store, though a pool's ranks meet at their launchers. Windows builds have no `HashStore`."""


# Kept here, since torch holds only its C++ half.
_STORE = _UnusedStore()


_mailbox: Mailbox | None = None


def join_process_group(info: ProcessInfo) -> Mailbox:
    """Open torch's default group. A rank that is still loading is alone in it."""
    global _mailbox
    rank, size = (0, 1) if info.is_loading else (info.rank, info.world_size)
    if _mailbox is None:
        atexit.register(close_mailbox)
        dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])
    _mailbox = Mailbox(info.pool_port, info.pool_token, rank, size)
    dist.init_process_group(NAME, store=_STORE, rank=rank, world_size=size)
    return _mailbox


def close_mailbox() -> None:
    if _mailbox is not None:
        _mailbox.close()


def _create_group(options: Any, _: Any) -> "PoolGroup":
    assert _mailbox is not None
    ranks = list(options.global_ranks_in_group) or list(range(_mailbox.size))
    return PoolGroup(_mailbox, options.group_rank, ranks, options.group_id, len(ranks) == _mailbox.size)


def _combine(parts: Sequence[Tensor], options: Any) -> Tensor:
    name = "SUM" if options is None else options.reduceOp.op.name
    if name not in _COMBINE:
        raise PotluckError(f"a pool cannot reduce with {name}; use one of {', '.join(_COMBINE)}.")
    total = functools.reduce(_COMBINE[name], parts)
    return total / len(parts) if name == "AVG" else total


class PoolGroup(dist.ProcessGroup, BytesBackend):
    def __init__(self, mailbox: Mailbox, rank: int, ranks: list[int], name: str, whole_pool: bool) -> None:
        super().__init__(rank, len(ranks))  # type: ignore[call-arg, arg-type, unused-ignore]
        self._mailbox = mailbox
        self._me = rank
        self._ranks = ranks
        self._others = [other for other in range(len(ranks)) if other != rank]
        self._everyone_else = [EVERYONE] if whole_pool else [ranks[other] for other in self._others]
        self._name = name
        self._number = zlib.crc32(name.encode())
        self._issued = 0
        #: For the collective that is being completed: None if no rank is missing from it.
        self._missed: frozenset[int] | None = None
        self._queue: queue.SimpleQueue[PoolWork | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._complete_in_order, name="potluck-collectives", daemon=True)
        self._thread.start()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def _get_sequence_number_for_group(self) -> int:
        return self._issued

    def shutdown(self) -> None:
        self._queue.put(None)
        self._thread.join(1)

    def allreduce(self, tensors: Any, opts: Any = None) -> PoolWork:  # type: ignore[override]
        (tensor,) = tensors
        header = self._header("all_reduce", tensor)
        partial = dataclasses.replace(header, operation="partial_sum")
        # Two ranks swap, in half a round trip. More go through the first, so that each sends and receives once.
        swap = len(self._ranks) == 2
        if swap or self._me != 0:
            self._send(self._others[0], header, tensor)

        def finish() -> None:
            if swap or self._me == 0:
                tensor.copy_(_combine(self._collect(header, tensor), opts))
                if not swap:
                    self._send_to_all(header if self._missed is None else partial, tensor)
                    # The others cannot tell which rank is missing, and all must know the same.
                    self._missed = self._missed and frozenset()
            else:
                frame = self._mailbox.receive(self._ranks[0], header)
                tensor.copy_(tensor_from(frame.payload, tensor.dtype, tensor.shape))
                self._missed = frozenset() if frame.header == partial else None

        return self._later(finish, tensors)

    def broadcast(self, tensors: Any, opts: Any = None) -> PoolWork:  # type: ignore[override]
        (tensor,) = tensors
        header, root = self._header("broadcast", tensor), 0 if opts is None else opts.rootRank
        if self._me == root:
            self._send_to_all(header, tensor)
        return self._later(lambda: self._me == root or tensor.copy_(self._receive(root, header, tensor)), tensors)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> PoolWork:
        (tensor,), (parts,) = inputs, outputs
        header = self._header("all_gather", tensor)
        self._send_to_all(header, tensor)
        return self._later(lambda: _fill(parts, self._collect(header, tensor)), parts)

    def all_gather_bytes(self, message: bytes, messages: list[bytes], is_header: bool = False) -> PoolWork:
        self._issued += 1
        header = Header("header" if is_header else "post", "uint8", (len(message),), self._number, self._issued)
        for target in self._everyone_else:
            self._mailbox.send(target, header, memoryview(message))

        def message_of(rank: int) -> bytes:
            return bytes(self._mailbox.receive(self._ranks[rank], header).payload)

        return self._later(lambda: messages.extend(self._from_each(message, message_of)), [])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> PoolWork:  # type: ignore[override, unused-ignore]
        return self.allgather([output.view(len(self._ranks), -1).unbind()], [tensor.reshape(-1)])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> PoolWork:  # type: ignore[override]
        (output,), (parts,) = outputs, inputs
        header = self._header("reduce_scatter", parts[self._me])
        for other in self._others:
            self._send(other, _reshaped(header, parts[other]), parts[other])
        return self._later(lambda: _fill(outputs, [_combine(self._collect(header, parts[self._me]), opts)]), [output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> PoolWork:  # type: ignore[override, unused-ignore]
        return self.reduce_scatter([output], [tensor.reshape(len(self._ranks), -1).unbind()], opts)

    # The same two, under the names that earlier versions of torch call.
    _allgather_base = all_gather_single  # type: ignore[assignment, unused-ignore]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment, unused-ignore]

    def reduce(self, tensors: Any, opts: Any) -> PoolWork:  # type: ignore[override]
        (tensor,) = tensors
        header, is_root = self._header("reduce", tensor), self._me == opts.rootRank
        if not is_root:
            self._send(opts.rootRank, header, tensor)
        return self._later(lambda: is_root and tensor.copy_(_combine(self._collect(header, tensor), opts)), tensors)

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> PoolWork:  # type: ignore[override]
        (tensor,) = inputs
        header = self._header("gather", tensor)
        if self._me == opts.rootRank:
            return self._later(lambda: _fill(outputs[0], self._collect(header, tensor)), outputs[0])
        self._send(opts.rootRank, header, tensor)
        return self._later(lambda: None, [])

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> PoolWork:  # type: ignore[override]
        (output,) = outputs
        header, root = self._header("scatter", output), opts.rootRank
        if self._me != root:
            return self._later(lambda: output.copy_(self._receive(root, header, output)), outputs)
        for other in self._others:
            self._send(other, _reshaped(header, inputs[0][other]), inputs[0][other])
        return self._later(lambda: output.copy_(inputs[0][root]), outputs)

    def barrier(self, opts: Any = None) -> PoolWork:
        nothing = torch.empty(0, dtype=torch.uint8)
        header = self._header("barrier", nothing)
        self._send_to_all(header, nothing)
        return self._later(lambda: self._collect(header, nothing), [])

    def send(self, tensors: Any, target: int, tag: int = 0) -> PoolWork:  # type: ignore[override, unused-ignore]
        (tensor,) = tensors
        self._send(target, self._header("send", tensor, tag), tensor)
        work = PoolWork(lambda: None, tensors)
        work.complete()
        return work

    def recv(self, tensors: Any, source: int, tag: int = 0) -> PoolWork:  # type: ignore[override, unused-ignore]
        (tensor,) = tensors
        header = self._header("send", tensor, tag)
        return self._later(lambda: tensor.copy_(self._receive(source, header, tensor)), tensors)

    def receive_bytes(self, size: int, source: int) -> bytearray:
        return self._mailbox.receive(self._ranks[source], Header("send", "uint8", (size,), self._number, 0)).payload

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> PoolWork:  # type: ignore[override, unused-ignore]
        header = self._header("all_to_all", inputs[self._me])
        for other in self._others:
            self._send(other, _reshaped(header, inputs[other]), inputs[other])

        def part_from(rank: int) -> Tensor:
            like = outputs[rank]
            return inputs[rank] if rank == self._me else self._receive(rank, _reshaped(header, like), like)

        return self._later(lambda: _fill(outputs, list(map(part_from, range(len(self._ranks))))), outputs)

    def all_to_all_single(  # type: ignore[override, unused-ignore]
        self, output: Tensor, tensor: Tensor, output_sizes: Any, input_sizes: Any, opts: Any = None
    ) -> PoolWork:
        def parts(whole: Tensor, sizes: Any) -> Sequence[Tensor]:
            return whole.split(list(sizes)) if sizes else whole.tensor_split(len(self._ranks))

        return self.alltoall(parts(output, output_sizes), parts(tensor, input_sizes))

    alltoall_base = all_to_all_single  # type: ignore[assignment, unused-ignore]

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> PoolWork:  # type: ignore[override, unused-ignore]
        return self._all_of([self.allreduce([tensor], opts) for tensor in tensors], tensors)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> PoolWork:  # type: ignore[override, unused-ignore]
        return self._all_of([self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)], outputs)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> PoolWork:  # type: ignore[override, unused-ignore]
        pairs = zip(outputs, inputs, strict=True)
        return self._all_of([self.reduce_scatter_single(output, tensor, opts) for output, tensor in pairs], outputs)

    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment, unused-ignore]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment, unused-ignore]

    def recv_anysource(self, *_: Any, **__: Any) -> Any:
        raise PotluckError("a pool has no recv without a source. Pass src=.")

    def _all_of(self, works: list[PoolWork], results: Sequence[Tensor]) -> PoolWork:
        return self._later(lambda: [work.wait() for work in works], results)

    def _header(self, operation: str, tensor: Tensor, tag: int | None = None) -> Header:
        self._issued += tag is None
        current_call.script_has_collectives |= tag is None and not current_call.is_starting
        sequence = self._issued if tag is None else tag
        return Header(operation, dtype_name(tensor.dtype), tuple(tensor.shape), self._number, sequence)

    def _send(self, target: int, header: Header, tensor: Tensor) -> None:
        self._mailbox.send(self._ranks[target], header, bytes_of(tensor))

    def _send_to_all(self, header: Header, tensor: Tensor) -> None:
        payload = bytes_of(tensor)
        for target in self._everyone_else:
            self._mailbox.send(target, header, payload)

    def _receive(self, source: int, header: Header, like: Tensor) -> Tensor:
        return tensor_from(self._mailbox.receive(self._ranks[source], header).payload, like.dtype, like.shape)

    def _collect(self, header: Header, mine: Tensor) -> list[Tensor]:
        return self._from_each(mine.cpu(), lambda rank: self._receive(rank, header, mine))

    def _from_each(self, mine: _T, receive: Callable[[int], _T]) -> list[_T]:
        """The first rank's value stands in for a lost rank's."""
        values: list[_T] = []
        for rank in range(len(self._ranks)):
            try:
                values.append(mine if rank == self._me else receive(rank))
            except RankLostError as error:
                self._missed = error.ranks.union(self._missed or ())
                values.append(values[0] if values else mine)
        return values

    def _later(self, finish: Callable[[], object], results: Sequence[Tensor]) -> PoolWork:
        def finish_or_tell() -> None:
            self._missed = None
            finish()
            if self._missed is not None:
                raise RankLostError(self._missed)

        work = PoolWork(finish_or_tell, results)
        self._queue.put(work)
        return work

    def _complete_in_order(self) -> None:
        while (work := self._queue.get()) is not None:
            work.complete()
            del work


def _reshaped(header: Header, tensor: Tensor) -> Header:
    return Header(header.operation, header.dtype, tuple(tensor.shape), header.group, header.sequence)


def _fill(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value.view_as(target))
