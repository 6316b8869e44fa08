"""Limits on connections that have yet to show who they are."""

from collections import Counter
from typing import Any

from websockets.asyncio.server import ServerConnection

from potluck.distributed.pool.coalescing import CoalescingServer

MOST_WAITING = 128
MOST_BYTES = 32 * 1024
#: Only answers to pings pile up like this, since everything else waits for the reader.
_MOST_UNREAD_BYTES = 1 << 20


def address_of(connection: ServerConnection) -> str:
    return str((connection.remote_address or [""])[0])


class HandshakeLimiter:
    """When it is full, the oldest connection from the busiest address goes. So strangers cannot lock members out."""

    def __init__(self) -> None:
        waiting: dict[ServerConnection, int] = {}
        self._waiting = waiting

        class LimitedConnection(CoalescingServer):
            def connection_made(self, transport: Any) -> None:
                super().connection_made(transport)
                waiting[self] = 0
                if len(waiting) > MOST_WAITING:
                    ((busiest, _),) = Counter(map(address_of, waiting)).most_common(1)
                    oldest = next(connection for connection in waiting if address_of(connection) == busiest)
                    del waiting[oldest]
                    oldest.transport.abort()

            def data_received(self, data: bytes) -> None:
                if self in waiting:
                    waiting[self] += len(data)
                if waiting.get(self, 0) > MOST_BYTES or self.transport.get_write_buffer_size() > _MOST_UNREAD_BYTES:
                    self.transport.abort()
                else:
                    super().data_received(data)

            def connection_lost(self, exc: Exception | None) -> None:
                waiting.pop(self, None)
                super().connection_lost(exc)

        self.connection_class: type[ServerConnection] = LimitedConnection

    def let_in(self, connection: object) -> None:
        if isinstance(connection, ServerConnection):
            self._waiting.pop(connection, None)
