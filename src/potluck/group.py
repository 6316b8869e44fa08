"""The collectives that everything above uses, whatever the backend.

Every exchange opens with a *meeting*: one all-gather of a fixed-size card that says what each rank is doing, and
where. Cards always match in size, so ranks that have parted ways are named at once, and never hang or sum garbage.
`all_reduce`, `broadcast` and `all_gather` carry no card, and may only follow a meeting.
"""

import json
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from potluck.errors import PeerLostError, PotluckError, users_line
from potluck.tensor_bytes import bytes_of

_INLINE = 384
_CARD = struct.Struct(f"<48s72sQ{_INLINE}s")
_LENGTH = struct.Struct("<Q")


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


class Pending:
    """A collective under way."""

    def __init__(self, work: Any, then: Callable[[], object] | None = None) -> None:
        self._work = work
        self._then = then

    def done(self) -> bool:
        return self._work is None or bool(self._work.is_completed())

    def wait(self) -> None:
        work, self._work = self._work, None
        if work is None:
            return
        try:
            work.wait()
        except PotluckError:
            raise
        except RuntimeError as error:
            raise PeerLostError(f"lost contact with another rank: {str(error).splitlines()[0]}") from error
        if self._then is not None:
            self._then()


class Meeting:
    """An all-gather of cards, under way."""

    def __init__(self, pending: Pending, cards: list[torch.Tensor]) -> None:
        self._pending = pending
        self._cards = cards

    def done(self) -> bool:
        return self._pending.done()

    def wait(self) -> list[tuple[int, bytes]]:
        """Each rank's message: its length, and as much of it as fits on a card."""
        self._pending.wait()
        cards = [_CARD.unpack(card.numpy().data) for card in self._cards]
        if any(card[0] != cards[0][0] for card in cards):
            raise PotluckError(_explain_parting(cards))
        return [(length, inline[:length]) for _, _, length, inline in cards]


def _explain_parting(cards: list[tuple[Any, ...]]) -> str:
    doing: dict[str, list[int]] = {}
    for rank, card in enumerate(cards):
        label, line = (field.rstrip(b"\0").decode(errors="replace") for field in card[:2])
        doing.setdefault(f"{label} ({line})" if line else label, []).append(rank)
    places = "; ".join(f"{name_ranks(ranks)} reached {place}" for place, ranks in doing.items())
    return (
        f"the ranks are in different calls: {places}. Every rank must make these calls in the same order: "
        "move them out of `if run.is_main:`, and decide when to stop or skip from a `run.mean` value."
    )


class Group:
    """All the ranks of a run. `host` carries CPU tensors; `direct` carries device tensors, if anything can."""

    def __init__(self, host: Any = None) -> None:
        self.host = host
        self.direct: Any = None
        self.rank: int = host.rank() if host is not None else 0
        self.size: int = host.size() if host is not None else 1

    def begin(self, label: str, message: bytes = b"") -> Meeting:
        line = users_line(sys._getframe(1)).encode()[-72:]
        mine = torch.frombuffer(bytearray(_CARD.pack(label.encode(), line, len(message), message)), dtype=torch.uint8)
        if self.size == 1:
            return Meeting(Pending(None), [mine])
        cards = [torch.empty_like(mine) for _ in range(self.size)]
        return Meeting(Pending(self.host.allgather([cards], [mine])), cards)

    def meet(self, label: str, message: bytes = b"") -> list[bytes]:
        """Every rank's message. One round if all are short, else two."""
        if self.size == 1:
            return [message]
        return self._complete(self.begin(label, message).wait(), message, _INLINE)

    def meet_json(self, label: str, value: Any) -> list[Any]:
        return [json.loads(message) for message in self.meet(label, json.dumps(value).encode())]

    def share(self, label: str, message: bytes) -> bytes:
        """Rank 0's message."""
        if self.size == 1:
            return message
        length, inline = self.begin(label, message if self.rank == 0 else b"").wait()[0]
        if length <= _INLINE:
            return inline
        buffer = torch.frombuffer(bytearray(message if self.rank == 0 else length), dtype=torch.uint8)
        self.broadcast(buffer).wait()
        return bytes(bytes_of(buffer))

    def all_gather(self, message: bytes, room: int) -> list[bytes]:
        """Every rank's message. One round if all fit in `room`, which must be the same on every rank."""
        heads = self._gather_padded(_LENGTH.pack(len(message)) + message[:room], _LENGTH.size + room)
        lengths = [_LENGTH.unpack_from(head)[0] for head in heads]
        starts = [(n, head[_LENGTH.size : _LENGTH.size + n]) for n, head in zip(lengths, heads, strict=True)]
        return self._complete(starts, message, room)

    def all_reduce(self, tensor: torch.Tensor) -> Pending:
        """Start summing a contiguous tensor in place."""
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return self._start(real, lambda group, staged: group.allreduce([staged]))

    def broadcast(self, tensor: torch.Tensor) -> Pending:
        """Start copying rank 0's values into a contiguous tensor."""
        options = dist.BroadcastOptions()
        options.rootRank = 0
        return self._start(tensor, lambda group, staged: group.broadcast([staged], options))

    def _start(self, tensor: torch.Tensor, call: Callable[[Any, torch.Tensor], Any]) -> Pending:
        if self.size == 1:
            return Pending(None)
        if tensor.device.type == "cpu":
            return Pending(call(self.host, tensor))
        if self.direct is not None:
            return Pending(call(self.direct, tensor))
        staged = tensor.cpu()
        return Pending(call(self.host, staged), lambda: tensor.copy_(staged))

    def _complete(self, starts: list[tuple[int, bytes]], message: bytes, sent: int) -> list[bytes]:
        longest = max(length for length, _ in starts)
        if longest <= sent:
            return [start for _, start in starts]
        rests = self._gather_padded(message[sent:], longest - sent)
        return [(start + rest)[:length] for (length, start), rest in zip(starts, rests, strict=True)]

    def _gather_padded(self, message: bytes, size: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(message.ljust(size, b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        Pending(self.host.allgather([parts], [mine])).wait()
        return [bytes(bytes_of(part)) for part in parts]
