"""A worker's end of the pool: frames to and from other ranks, through its launcher."""

import contextlib
import os
import socket
import threading
import time
from collections import defaultdict, deque

from potluck.distributed.pool import packets
from potluck.distributed.pool.frames import Frame, FrameParser, Header
from potluck.utils.errors import PoolEndedError, PotluckError, RankLostError

_Slot = tuple[int, int, int, bool]
#: The group number of notices, of which only each rank's latest is kept.
_BOARD = 0xFFFFFFFF
_RECEIVING_SECONDS = 5.0
_MAY_DIFFER = ("post", "post"), ("header", "header"), ("partial_sum", "all_reduce")


def _slot(source: int, header: Header) -> _Slot:
    return source, header.group, header.sequence, header.operation == "send"


class Mailbox:
    def __init__(self, port: int | None, token: str, rank: int, size: int) -> None:
        """A rank that is alone, in a `size` of 1, connects to nothing."""
        self.size = size
        #: The ranks whose machines are gone.
        self.lost: frozenset[int] = frozenset()
        self._rank = rank
        self._socket = socket.create_connection(("127.0.0.1", port)) if port and size > 1 else None
        self._sending = threading.Lock()
        self._arrival = threading.Condition()
        self._frames: defaultdict[_Slot, deque[Frame]] = defaultdict(deque)
        self._notices: dict[int, bytes] = {}
        self._heard_at = float("-inf")
        self._failure: PotluckError | None = None
        self._owner = os.getpid()
        if self._socket is not None:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.sendall(packets.Packet(packets.CONTROL, rank, body=token.encode()).encode())
            threading.Thread(target=self._read, args=(self._socket,), name="potluck-mailbox", daemon=True).start()

    def send(self, target: int, header: Header, payload: memoryview) -> None:
        start = header.encode()
        room = packets.MAX_BODY - len(start)
        # If the pool has ended, the next `receive` says so.
        with contextlib.suppress(OSError), self._sending:
            self._send_packet(target, start + payload[:room])
            for offset in range(room, len(payload), packets.MAX_BODY):
                self._send_packet(target, bytes(payload[offset : offset + packets.MAX_BODY]))

    def receive(self, source: int, expected: Header) -> Frame:
        """The frame that `source` sent for this collective, which must be just what this rank expects."""
        slot = _slot(source, expected)
        with self._arrival:
            self._arrival.wait_for(lambda: slot in self._frames or self._failure or source in self.lost)
            if slot not in self._frames:
                raise self._failure or RankLostError(frozenset([source]))
            frame = self._frames[slot].popleft()
            if not self._frames[slot]:
                del self._frames[slot]
        if frame.header != expected and (frame.header.operation, expected.operation) not in _MAY_DIFFER:
            raise PotluckError(
                f"the ranks are in different collectives: rank {source} sent {frame.header}, and rank {self._rank} "
                f"expected {expected}. Every rank must make the same calls in the same order."
            )
        return frame

    def post(self, notice: bytes) -> None:
        self.send(packets.EVERYONE, Header("send", "uint8", (len(notice),), _BOARD, 0), memoryview(notice))

    def notice_of(self, rank: int) -> bytes | None:
        return self._notices.get(rank)

    def is_lost(self, rank: int) -> bool:
        return rank in self.lost

    def is_receiving(self) -> bool:
        return time.monotonic() - self._heard_at < _RECEIVING_SECONDS

    def close(self) -> None:
        """Say goodbye, and wait for the launcher to hang up: a socket that closes early can lose unread data."""
        if os.getpid() != self._owner or self._socket is None:
            return
        with contextlib.suppress(OSError), self._sending:
            self._send_packet(self._rank, b"")
        with self._arrival:
            self._arrival.wait_for(lambda: self._failure)
        self._socket.close()

    def _send_packet(self, target: int, body: bytes) -> None:
        if self._socket is not None:
            self._socket.sendall(packets.Packet(packets.DATA, self._rank, target, body).encode())

    def _read(self, connection: socket.socket) -> None:
        parsers: defaultdict[int, FrameParser] = defaultdict(FrameParser)
        failure: PotluckError = PoolEndedError()
        try:
            stream = connection.makefile("rb", buffering=8 * packets.MAX_BODY)
            while len(raw := stream.read(packets.HEADER.size)) == packets.HEADER.size:
                _, source, _, length = packets.parse_header(raw)
                if not length:
                    with self._arrival:
                        self.lost |= {source}
                        self._arrival.notify_all()
                    continue
                frames = parsers[source].feed(stream.read(length))
                if not frames or frames[-1].header.group != _BOARD:
                    self._heard_at = time.monotonic()
                for frame in frames:
                    if frame.header.group == _BOARD:
                        self._notices[source] = bytes(frame.payload)
                        continue
                    with self._arrival:
                        self._frames[_slot(source, frame.header)].append(frame)
                        self._arrival.notify_all()
        except packets.ProtocolError as error:
            failure = PotluckError(f"another machine sent bad data: {error}. Install the same Potluck on all of them.")
        except OSError:
            pass
        with self._arrival:
            self._failure = failure
            self._arrival.notify_all()
