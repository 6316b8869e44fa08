"""Messages between rank 0 and the workers of a machine that is in no group yet."""

import math
import time
from collections.abc import Callable, Sequence

from potluck.distributed.pool.frames import Header
from potluck.distributed.pool.mailbox import Mailbox
from potluck.distributed.pool.packets import EVERYONE

_PIECE_BYTES = 16 << 10
_CATCH_UP_SECONDS = 0.03


class SideLine:
    def __init__(self, port: int | None, token: str, rank: int, peers: Sequence[int]) -> None:
        self._mailbox = Mailbox(port, token, rank, size=1 + len(peers))
        self._peers = peers
        self._target = 0 if rank else EVERYONE

    def send(self, message: bytes, rate: Callable[[], float] = lambda: math.inf) -> None:
        """At no more than `rate` bytes a second. An empty piece ends a message."""
        view, due = memoryview(message), time.monotonic()
        for start in [*range(0, len(view), _PIECE_BYTES), len(view)]:
            piece = view[start : start + _PIECE_BYTES]
            self._mailbox.send(self._target, _header(len(piece)), piece)
            due = max(due, time.monotonic() - _CATCH_UP_SECONDS) + len(piece) / rate()
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)

    def receive(self) -> bytes:
        """The next message. Rank 0 waits for one from each peer, and gets the last."""
        pieces: list[bytearray] = []
        for peer in self._peers:
            pieces.clear()
            while piece := self._mailbox.receive(peer, _header(0)).payload:
                pieces.append(piece)
        return b"".join(pieces)

    def close(self) -> None:
        self._mailbox.close()


def _header(size: int) -> Header:
    return Header("post", "uint8", (size,), 0, 0)
