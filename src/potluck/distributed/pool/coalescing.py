"""Connections that read a slow link in larger pieces.

Bytes trickle in one segment at a time, and waking Python for each takes a tenth of a core at 20 Mbit/s. So a connection
that holds part of a frame rests for a moment before it reads on.
"""

from typing import Any

from websockets.asyncio.client import ClientConnection
from websockets.asyncio.connection import Connection
from websockets.asyncio.server import ServerConnection

from potluck.utils.compat import websockets_compat

_SMALL_READ, _REST_SECONDS = 16 * 1024, 0.004


class _Coalescing(Connection):
    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        transport: Any = self.transport
        if len(data) < _SMALL_READ and websockets_compat.holds_part_of_a_frame(self) and transport.is_reading():
            transport.pause_reading()
            self.loop.call_later(_REST_SECONDS, self._read_on)

    def _read_on(self) -> None:
        if not websockets_compat.has_paused_reading(self) and not self.transport.is_closing():
            self.transport.resume_reading()


class CoalescingClient(_Coalescing, ClientConnection):  # type: ignore[misc, unused-ignore]
    pass


class CoalescingServer(_Coalescing, ServerConnection):  # type: ignore[misc, unused-ignore]
    pass
