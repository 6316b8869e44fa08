"""Packets: what launchers route. A packet's body is a piece of a rank's frames, or a launcher's own message."""

import json
import struct
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

HEADER = struct.Struct("!BHHI")
#: Small, because each hop forwards a packet only once it has all of it.
MAX_BODY = 32 * 1024
EVERYONE = 0xFFFF
DATA, CONTROL, HEARTBEAT = range(3)


class ProtocolError(ValueError):
    """A peer sent something that no Potluck of this version sends."""


class Packet(NamedTuple):
    kind: int
    source: int = 0
    target: int = 0
    body: bytes = b""

    def encode(self) -> bytes:
        return HEADER.pack(self.kind, self.source, self.target, len(self.body)) + self.body

    def message(self) -> dict[str, Any]:
        try:
            message = json.loads(self.body)
        except (ValueError, RecursionError):
            message = None
        if self.kind != CONTROL or not isinstance(message, dict):
            raise ProtocolError("a message is malformed")
        return message


def control(**message: Any) -> Packet:
    return Packet(CONTROL, body=json.dumps(message).encode())


def loss_of(rank: int) -> Packet:
    """Tells every rank that nothing more will come from this one."""
    return Packet(DATA, rank, EVERYONE)


def parse_header(raw: bytes) -> tuple[int, int, int, int]:
    kind, source, target, length = HEADER.unpack(raw)
    if kind > HEARTBEAT or length > MAX_BODY:
        raise ProtocolError(f"a packet of kind {kind} claims {length} bytes")
    return kind, source, target, length


async def read_packet(read_exactly: Callable[[int], Awaitable[bytes]]) -> Packet:
    kind, source, target, length = parse_header(await read_exactly(HEADER.size))
    return Packet(kind, source, target, await read_exactly(length))
