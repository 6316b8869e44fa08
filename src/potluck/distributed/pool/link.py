"""A link: packets between two launchers, in TLS 1.3, in a WebSocket."""

import asyncio
import ssl

from websockets.asyncio.connection import Connection
from websockets.exceptions import ConnectionClosed

from potluck.distributed.pool.packets import MAX_BODY, Packet, ProtocolError, read_packet
from potluck.distributed.pool.sockets import hang_up


class LinkLostError(Exception):
    """The other end closed, fell silent, or sent nonsense. The message says which."""


class NotTrustedError(LinkLostError):
    """TLS refused: one of the two ends does not hold the key that the invite calls for."""


class Link:
    def __init__(self, connection: Connection, context: ssl.SSLContext) -> None:
        self._connection = connection
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        server_side = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=server_side)
        self._sending = asyncio.Lock()

    async def shake_hands(self) -> bytes:
        """The other end's certificate."""
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                await self._fill()
            except ssl.SSLError as error:
                # Deliver the alert, so that the other end can tell a refusal from an outage.
                await self._flush()
                raise NotTrustedError(error.reason) from None
            else:
                await self._flush()
                return self._tls.getpeercert(binary_form=True) or b""

    async def send(self, packet: Packet) -> None:
        async with self._sending:
            try:
                self._tls.write(packet.encode())
            except ssl.SSLError:
                raise LinkLostError("its data was corrupted on the way") from None
            await self._flush()

    async def receive(self) -> Packet:
        try:
            return await read_packet(self._read_exactly)
        except ProtocolError as error:
            raise LinkLostError(str(error)) from None

    async def close(self) -> None:
        await hang_up(self._connection)

    def abort(self) -> None:
        self._connection.transport.abort()

    async def _read_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                more = self._tls.read(min(size - len(data), MAX_BODY))
            except ssl.SSLWantReadError:
                await self._fill()
                continue
            except ssl.SSLError as error:
                # In TLS 1.3 a client learns only from its first read that its certificate was refused.
                if "ALERT" in (error.reason or "") and "RECORD" not in error.reason:
                    raise NotTrustedError(error.reason) from None
                raise LinkLostError("its data was corrupted on the way") from None
            if not more:
                raise LinkLostError("the connection closed")
            data += more
        return data

    async def _fill(self) -> None:
        try:
            self._incoming.write(await self._connection.recv(decode=False))
        except ConnectionClosed:
            raise LinkLostError("the connection closed") from None

    async def _flush(self) -> None:
        if self._outgoing.pending:
            try:
                await self._connection.send(self._outgoing.read())
            except ConnectionClosed:
                raise LinkLostError("the connection closed") from None
