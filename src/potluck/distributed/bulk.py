"""Large messages between rank 0 and each other rank, carried by background threads.

They leave in small pieces, a little slower than the link. So they queue here, and not in a socket or a router, where
small messages would have to wait behind them.
"""

import queue
import struct
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from potluck.distributed.bytes_backend import BytesBackend
from potluck.distributed.communicator import Communicator
from potluck.utils.tensor_bytes import bytes_of

#: A message's length and its pieces'; the sender's clock; and how long the latest message to the sender was queued.
_HEADER = struct.Struct("<QQdd")
#: The part of the link's measured rate that is used.
LINK_USE = 0.88
_PIECE_SECONDS, _SMALLEST_PIECE = 0.01, 2048
#: A message that arrives this much later than the quickest recent one shows that the link has become slower.
_CONGESTED_SECONDS = 0.1

#: Gets a rank and what came from it: a message, None when it has finished, or the failure of the connection.
Listener = Callable[[int, bytes | Exception | None], None]


class RateController:
    """Follows the rate of one direction of a link, by the delay that the other end reports."""

    def __init__(self, measured: float) -> None:
        self.rate = self._most = LINK_USE * measured
        #: How long the latest message in the other direction was queued.
        self.queued = self._queued_there = 0.0
        self._trips: deque[float] = deque(maxlen=256)

    def update(self, trip: float, queued_there: float) -> None:
        """`trip` is from their clock to ours, so only its changes mean anything."""
        self._trips.append(trip)
        self.queued = trip - min(self._trips)
        # A queue that no longer grows needs no further cut.
        factor = 1.03 if queued_there <= _CONGESTED_SECONDS else 0.85 if queued_there > self._queued_there else 1.0
        self._queued_there = queued_there
        self.rate = min(max(self.rate * factor, self._most / 32), self._most)


class BulkChannel:
    def __init__(self, comm: Communicator, rate: float, listener: Listener) -> None:
        """Nothing else may use `comm`. `rate` is in bytes a second for each pair of ranks."""
        self.peers = [0] if comm.rank else list(range(1, comm.size))
        #: Bytes that have left for each peer, after compression.
        self.sent = dict.fromkeys(self.peers, 0)
        #: The part of each link's rate that these messages may use.
        self.share = 1.0
        self._comm = comm
        self._listener = listener
        self._throttles = {peer: RateController(rate) for peer in self.peers}
        self._outboxes: dict[int, queue.SimpleQueue[bytes | None]] = {}
        self._threads: list[threading.Thread] = []

    @property
    def rate(self) -> float:
        return self.share * min(throttle.rate for throttle in self._throttles.values())

    def open(self) -> None:
        """On all ranks: at first, and again once every peer has finished."""
        self.join()
        self._outboxes = {peer: queue.SimpleQueue() for peer in self.peers}
        for peer, outbox in self._outboxes.items():
            self._start(self._send_all, peer, outbox)
            self._start(self._receive_all, peer)

    def send(self, message: bytes) -> None:
        """To every peer. It never waits."""
        for outbox in self._outboxes.values():
            outbox.put(message)

    def finish(self) -> None:
        """Tell the peers that nothing follows what is queued."""
        outboxes, self._outboxes = self._outboxes, {}
        for outbox in outboxes.values():
            outbox.put(None)

    def join(self) -> None:
        """Finish, and wait until the peers have too."""
        self.finish()
        while self._threads:
            self._threads.pop().join()

    def _start(self, work: Callable[..., None], peer: int, *arguments: Any) -> None:
        def run() -> None:
            try:
                work(peer, *arguments)
            except Exception as error:
                self._listener(peer, error)

        self._threads.append(threading.Thread(target=run, name="potluck-bulk", daemon=True))
        self._threads[-1].start()

    def _send_all(self, peer: int, outbox: "queue.SimpleQueue[bytes | None]") -> None:
        throttle = self._throttles[peer]
        while (message := outbox.get()) is not None:
            # Huffman codes for small integers, and run lengths for rows of zeros.
            packer = zlib.compressobj(memLevel=9, strategy=zlib.Z_RLE)
            body = bytearray(packer.compress(message) + packer.flush())
            size, due = max(_SMALLEST_PIECE, int(throttle.rate * _PIECE_SECONDS)), time.monotonic()
            self._send(peer, bytearray(_HEADER.pack(len(body), size, due, throttle.queued)))
            for start in range(0, len(body), size):
                self._send(peer, piece := body[start : start + size])
                # Time that this thread lost is made up, but never in a long burst.
                due = max(due, time.monotonic() - 3 * _PIECE_SECONDS) + len(piece) / (self.share * throttle.rate)
                time.sleep(max(0.0, due - time.monotonic()))
        self._send(peer, bytearray(_HEADER.size))

    def _receive_all(self, peer: int) -> None:
        while True:
            length, size, left_at, queued_there = _HEADER.unpack(self._receive(peer, _HEADER.size))
            if not length:
                return self._listener(peer, None)
            self._throttles[peer].update(time.monotonic() - left_at, queued_there)
            pieces = [self._receive(peer, min(size, length - start)) for start in range(0, length, size)]
            self._listener(peer, zlib.decompress(b"".join(pieces)))

    def _send(self, peer: int, piece: bytearray) -> None:
        self._comm.cpu_group.send([torch.frombuffer(piece, dtype=torch.uint8)], peer, 0).wait()
        self.sent[peer] += len(piece)
        self._comm.stats.sent += len(piece)

    def _receive(self, peer: int, size: int) -> memoryview:
        backend = self._comm.cpu_group
        if isinstance(backend, BytesBackend):
            return memoryview(backend.receive_bytes(size, peer))
        piece = torch.empty(size, dtype=torch.uint8, device="cpu")
        backend.recv([piece], peer, 0).wait()
        return bytes_of(piece)
