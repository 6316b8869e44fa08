"""The relay: joins two outgoing connections and copies their ciphertext.

A host holds /host/ROOM open. When a joiner dials /join/ROOM, the relay sends the host a ticket, the host dials
/accept/TICKET, and the relay copies between the two until either closes.
"""

import asyncio
import contextlib
import secrets

from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed

from potluck.pool.sockets import HANDSHAKE_SECONDS, route_of

#: Sent to a host once its room is open, and to a joiner once the host is on the line.
READY = "ready"
NO_HOST, ROOM_TAKEN, NOT_A_RELAY = 4404, 4409, 4400
_IDLE_SECONDS = 120


class Relay:
    def __init__(self) -> None:
        self._hosts: dict[str, ServerConnection] = {}
        self._tickets: dict[str, asyncio.Future[ServerConnection]] = {}

    async def handle(self, connection: ServerConnection) -> None:
        verb, name = route_of(connection)
        with contextlib.suppress(ConnectionClosed):
            if verb == "host":
                await self._hold_room(connection, name)
            elif verb == "join":
                await self._put_through(connection, name)
            elif verb == "accept" and name in self._tickets and not self._tickets[name].done():
                self._tickets[name].set_result(connection)
                await connection.wait_closed()

    async def _hold_room(self, host: ServerConnection, room: str) -> None:
        holder = self._hosts.get(room)
        if holder is not None and await _answers(holder):
            await host.close(ROOM_TAKEN)
            return
        self._hosts[room] = host
        try:
            await host.send(READY)
            while await _answers(host):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(host.wait_closed(), _IDLE_SECONDS)
        finally:
            if self._hosts.get(room) is host:
                del self._hosts[room]

    async def _put_through(self, joiner: ServerConnection, room: str) -> None:
        ticket = secrets.token_hex(16)
        self._tickets[ticket] = answer = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await self._hosts[room].send(ticket)
                host = await answer
        except (KeyError, TimeoutError, ConnectionClosed):
            await joiner.close(NO_HOST)
            return
        finally:
            del self._tickets[ticket]
        try:
            await joiner.send(READY)
            await asyncio.gather(_copy(joiner, host), _copy(host, joiner))
        finally:
            await host.close()


async def _answers(connection: ServerConnection) -> bool:
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS / 2):
            await (await connection.ping())
    except (TimeoutError, ConnectionClosed):
        return False
    return True


async def _copy(source: ServerConnection, target: ServerConnection) -> None:
    with contextlib.suppress(ConnectionClosed, TimeoutError):
        while True:
            async with asyncio.timeout(_IDLE_SECONDS):
                await target.send(await source.recv())
    await target.close()
