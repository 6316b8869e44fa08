"""The collectives that everything above uses, whatever the backend.

Every operation opens with a *header exchange*: an all-gather of headers, each of which says what its rank is doing,
and at which line. Any header fits any other. So ranks that are in different calls get an error at once, and never hang
or sum unrelated bytes. `all_reduce`, `broadcast` and the like may only follow a header exchange.

Over Gloo a header has a fixed size, and holds the start of a message. In a pool it holds all, which saves a round trip.
"""

import contextlib
import json
import struct
import sys
from collections import deque
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from potluck.distributed.bytes_backend import BytesBackend
from potluck.distributed.work import CommStats, GatherWork, Work
from potluck.hardware.transfer import Download, copy_to_device
from potluck.utils.errors import PeerLostError, PoolEndedError, PotluckError
from potluck.utils.tensor_bytes import bytes_of
from potluck.utils.units import name_ranks
from potluck.utils.user_frames import users_line

#: The label of a rank that has left a loop early, perhaps because it is failing.
LEAVING = "an early end of a loop"
_T = TypeVar("_T")
_INLINE = 384
#: The call, its line, and the length of the message that follows.
_HEADER = struct.Struct("<48s72sQ")
_LENGTH = struct.Struct("<Q")
# If one of Gloo's threads frees a collective, it needs Python's lock, and aborts a process that is just exiting.
# So the last few exchanges, with which every run ends, are kept here.
_LATEST_EXCHANGES: deque[Any] = deque(maxlen=8)


class HeaderExchange:
    """An all-gather of headers, under way."""

    def __init__(
        self, work: Work, headers: Sequence[Any], stats: CommStats, earlier: Sequence["HeaderExchange"] = ()
    ) -> None:
        """Once `work` is done, `headers` has a buffer for each rank."""
        self._work = work
        self._stats = stats
        self._earlier = earlier
        self._headers = headers
        #: This rank's own header says so.
        self.is_leaving = False

    def done(self) -> bool:
        return self._work.done()

    def wait(self) -> list[tuple[int, bytes]]:
        """Each rank's message: its length, and as much of it as fits in a header."""
        for exchange in self._earlier:
            exchange.wait()
        self._earlier = ()
        self._work.wait()
        headers: list[Any] = [(*_HEADER.unpack_from(raw), bytes(raw[_HEADER.size :])) for raw in self._headers]
        if any(header[0] != headers[0][0] for header in headers):
            calls = [[field.rstrip(b"\0").decode(errors="replace") for field in header[:2]] for header in headers]
            others = frozenset(rank for rank, (label, _) in enumerate(calls) if label != calls[0][0])
            leaving = {rank for rank, (label, _) in enumerate(calls) if label == LEAVING}
            if not (self._stats.tolerates_loss and others == leaving and not self.is_leaving):
                if self._stats.on_mismatch is not None and not leaving:
                    self._stats.on_mismatch()
                raise (PeerLostError if leaving else PotluckError)(describe_mismatch(calls))
            self._stats.missed.append(others)
            headers = [headers[0] if rank in others else header for rank, header in enumerate(headers)]
        return [(length, inline[:length]) for _, _, length, inline in headers]


def describe_mismatch(calls: Sequence[Sequence[str]]) -> str:
    """`calls` holds each rank's call and its line."""
    doing: dict[str, list[int]] = {}
    for rank, (label, line) in enumerate(calls):
        doing.setdefault(f"{label} ({line})" if line else label, []).append(rank)
    places = "; ".join(f"{name_ranks(ranks)} reached {place}" for place, ranks in doing.items())
    return (
        f"the ranks are in different calls: {places}. Every rank must make these calls in the same order: "
        "move them out of `if run.is_main:`, and decide when to stop or skip from a `run.mean` value."
    )


class Communicator:
    """A run's ranks, or some of them, as one or two of torch's process groups.

    `cpu_group` carries CPU tensors. `device_group` carries device tensors, if some backend can.
    """

    def __init__(self, cpu_group: Any = None) -> None:
        self.device_group: Any = None
        self.stats = CommStats()
        #: In a pool, `set_group` may change the ranks while the script runs.
        self.is_elastic = False
        #: A newcomer is alone until it has loaded its script, and must not act as the run's rank 0.
        #: These are the rank and the size that its script sees meanwhile.
        self.provisional: tuple[int, int] | None = None
        #: If not None, it collects what `prepare` compares, for ranks that come later.
        self.prepared: MutableSequence[tuple[str, Any]] | None = None
        self.set_group(cpu_group)
        #: How many consecutive ranks work on each share of a batch: more than one only under `split`.
        self.ranks_per_share = 1
        self._announced: deque[HeaderExchange] = deque()

    def set_group(self, cpu_group: Any) -> None:
        self.cpu_group = cpu_group
        self.rank: int = cpu_group.rank() if cpu_group is not None else 0
        self.size: int = cpu_group.size() if cpu_group is not None else 1
        #: The ranks that all know to be lost. Rank 0's messages stand in for theirs.
        self.lost: frozenset[int] = frozenset()
        self.stats.missed.clear()

    @property
    def is_loading(self) -> bool:
        return self.provisional is not None

    @property
    def shown_rank(self) -> int:
        return self.rank if self.provisional is None else self.provisional[0]

    @property
    def shown_size(self) -> int:
        return self.size if self.provisional is None else self.provisional[1]

    @property
    def may_have_peers(self) -> bool:
        return self.size > 1 or self.is_elastic

    def agree_on_losses(self) -> None:
        """After collectives that all ranks have waited for since `stats.missed` was cleared."""
        if missed := self.stats.missed:
            self.lost = self.lost.union(*missed)
            if not self.lost:
                self.all_gather_bytes("counting the ranks")

    @property
    def data_parallel_rank(self) -> int:
        """Which share of a batch is this rank's."""
        return self.rank // self.ranks_per_share

    @property
    def data_parallel_size(self) -> int:
        return self.size // self.ranks_per_share

    def one_per_share(self, values: Sequence[_T]) -> list[_T]:
        return list(values[:: self.ranks_per_share])

    def exchange_headers(self, label: str, message: bytes = b"") -> HeaderExchange:
        earlier = [*self._announced]
        self._announced.clear()
        return self._exchange_headers(label, message, earlier)

    def _exchange_headers(self, label: str, message: bytes, earlier: Sequence[HeaderExchange]) -> HeaderExchange:
        line = users_line(sys._getframe(1)).encode()[-72:]
        mine = _HEADER.pack(label.encode(), line, len(message)) + message
        if self.size == 1:
            return HeaderExchange(Work(None), [mine], self.stats)
        headers: list[Any] = []
        if self.gathers_any_size:
            work = self.stats.start(len(mine), self.cpu_group.all_gather_bytes, mine, headers, True)
        else:
            work, headers = self._start_padded(mine, _HEADER.size + _INLINE)
            _LATEST_EXCHANGES.append(work)
        exchange = HeaderExchange(Work(work, self.stats), headers, self.stats, earlier)
        exchange.is_leaving = label == LEAVING
        return exchange

    def announce(self, label: str) -> None:
        """A header exchange that nobody waits for, before a collective on the device. The next one that is waited
        for checks it, so ranks in different calls are told before their step ends."""
        if self.size == 1:
            return
        while self._announced and self._announced[0].done():
            self._announced.popleft().wait()
        self._announced.append(self._exchange_headers(label, b"", ()))

    def all_gather_bytes(self, label: str, message: bytes = b"") -> list[bytes]:
        """Every rank's message. One round if all fit in their headers, else two."""
        if self.size == 1:
            return [message]
        self.stats.exchanges += 1
        self.stats.missed.clear()
        messages = self._all_gather_bytes(label, message)
        self.agree_on_losses()
        if self.lost and self.stats.on_stand_in is not None:
            self.stats.on_stand_in(label)
        return [messages[0] if rank in self.lost else theirs for rank, theirs in enumerate(messages)]

    def _all_gather_bytes(self, label: str, message: bytes) -> list[bytes]:
        starts = self.exchange_headers(label, message).wait()
        if all(length == len(start) for length, start in starts):
            return [start for _, start in starts]
        longest = max(length for length, _ in starts)
        rests = self._gather_padded(message[_INLINE:], longest - _INLINE).wait()
        return [(start + rest)[:length] for (length, start), rest in zip(starts, rests, strict=True)]

    def all_gather_json(self, label: str, value: Any) -> list[Any]:
        return [json.loads(message) for message in self.all_gather_bytes(label, json.dumps(value).encode())]

    def broadcast_bytes(self, label: str, message: bytes) -> bytes:
        """Rank 0's message."""
        if self.size == 1:
            return message
        if self.rank == 0 and self.stats.on_peer_lost is not None:
            return self._broadcast_despite_lost_peer(label, message)
        self.stats.missed.clear()
        length, inline = self.exchange_headers(label, message if self.rank == 0 else b"").wait()[0]
        self.agree_on_losses()
        if length == len(inline):
            return inline
        buffer = torch.frombuffer(bytearray(message if self.rank == 0 else length), dtype=torch.uint8)
        self.broadcast(buffer).wait()
        return bytes(bytes_of(buffer))

    @property
    def gathers_any_size(self) -> bool:
        """Whether an all-gather of bytes needs no round of its own to compare sizes."""
        return isinstance(self.cpu_group, BytesBackend)

    def all_gather_bytes_async(self, message: bytes, same_size: bool = False) -> GatherWork:
        """Start sending a message to all. With `same_size`, the caller vouches that all ranks' are equally long."""
        if self.gathers_any_size:
            messages: list[bytes] = []
            work = self.stats.start(len(message), self.cpu_group.all_gather_bytes, message, messages)
            return GatherWork(Work(work, self.stats), lambda: messages)
        if same_size:
            return self._gather_padded(message, len(message))
        lengths = [_LENGTH.unpack(raw)[0] for raw in self._gather_padded(_LENGTH.pack(len(message)), 8).wait()]
        padded = self._gather_padded(message, max(lengths))
        return GatherWork(Work(None), lambda: [raw[:n] for raw, n in zip(padded.wait(), lengths, strict=True)])

    def stage(self, tensor: torch.Tensor) -> Download | None:
        """Start the copy to the CPU that a collective on this tensor needs, if it needs one."""
        return None if tensor.is_cpu or self.device_group is not None else Download([tensor])

    def all_reduce(self, tensor: torch.Tensor, download: Download | None = None) -> Work:
        """Start summing a contiguous tensor in place. `download` is from `stage`, if that was called ahead."""

        def call(group: Any, values: torch.Tensor) -> Any:
            return group.allreduce([torch.view_as_real(values) if values.is_complex() else values])

        return self._start(tensor, tensor.nbytes, call, download)

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> Work:
        """Start copying one rank's values into a contiguous tensor."""
        options = dist.BroadcastOptions()
        options.rootRank = root
        size = tensor.nbytes if self.rank == root else 0
        return self._start(tensor, size, lambda group, staged: group.broadcast([staged], options))

    def _broadcast_despite_lost_peer(self, label: str, message: bytes) -> bytes:
        """Rank 0 needs no answer. Going on, it reaches the end of the epoch, which can then be saved."""
        on_peer_lost, self.stats.on_peer_lost = self.stats.on_peer_lost, None
        try:
            with contextlib.suppress(PoolEndedError):
                self.broadcast_bytes(label, message)
        finally:
            self.stats.on_peer_lost = on_peer_lost
        return message

    def _start(
        self,
        tensor: torch.Tensor,
        size: int,
        call: Callable[[Any, torch.Tensor], Any],
        download: Download | None = None,
    ) -> Work:
        if self.size == 1:
            return Work(None)
        stats = self.stats
        if (download := download or self.stage(tensor)) is None:
            return Work(stats.start(size, call, self.cpu_group if tensor.is_cpu else self.device_group, tensor), stats)
        (staged,) = download.wait()
        return Work(stats.start(size, call, self.cpu_group, staged), stats, lambda: copy_to_device(tensor, staged))

    def _gather_padded(self, message: bytes, size: int) -> GatherWork:
        work, parts = self._start_padded(message, size or 1)
        return GatherWork(Work(work, self.stats), lambda: [bytes(part[:size]) for part in parts])

    def _start_padded(self, message: bytes, size: int) -> tuple[Any, list[Any]]:
        """Start an all-gather of messages that are cut or padded to `size`. They arrive in the returned buffers."""
        mine = torch.frombuffer(bytearray(message[:size].ljust(size, b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        work = self.stats.start(size, self.cpu_group.allgather, [parts], [mine])
        return work, [part.numpy().data for part in parts]
