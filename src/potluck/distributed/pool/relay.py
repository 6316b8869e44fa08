"""The relay: joins two outgoing connections and copies their ciphertext.

A host holds /host/ROOM.CLAIM open. When a joiner dials /join/ROOM, the relay sends the host a ticket, the host dials
/accept/TICKET, and the relay copies between the two until either closes. A host that dials again with the same claim
takes its room back at once.
"""

import asyncio
import contextlib
import secrets
import sys
from collections import Counter

from websockets.asyncio.server import Server, ServerConnection
from websockets.exceptions import ConnectionClosed

from potluck.distributed.pool import sockets
from potluck.distributed.pool.handshake_limits import HandshakeLimiter, address_of
from potluck.distributed.pool.sockets import HANDSHAKE_SECONDS, route_of

#: Sent to a host once its room is open, and to a joiner once the host is on the line.
READY = "ready"
NO_HOST, ROOM_TAKEN, NOT_A_RELAY, FULL = 4404, 4409, 4400, 4503
MOST_ROOMS, MOST_ROOMS_AN_ADDRESS = 256, 32
MOST_CALLS, MOST_CALLS_AN_ADDRESS = 256, 128
_IDLE_SECONDS = 60


class Relay:
    def __init__(self) -> None:
        self._limiter = HandshakeLimiter()
        self._hosts: dict[str, tuple[ServerConnection, str]] = {}
        self._tickets: dict[str, asyncio.Future[ServerConnection]] = {}
        self._calls: Counter[str] = Counter()

    async def listen(self, host: str, port: int) -> Server:
        _allow_open_files(4096)
        return await sockets.listen(self._handle, host, port, limiter=self._limiter)

    async def _handle(self, connection: ServerConnection) -> None:
        verb, name = route_of(connection)
        with contextlib.suppress(ConnectionClosed):
            if verb == "host":
                room, _, claim = name.partition(".")
                await self._hold_room(connection, room, claim)
            elif verb == "join":
                await self._forward(connection, name)
            elif verb == "accept" and name in self._tickets and not self._tickets[name].done():
                self._tickets[name].set_result(connection)
                await connection.wait_closed()

    async def _hold_room(self, host: ServerConnection, room: str, claim: str) -> None:
        holder, held_claim = self._hosts.get(room, (None, ""))
        is_same_host = bool(claim) and secrets.compare_digest(claim.encode(), held_claim.encode())
        if holder is not None and not is_same_host and await _answers(holder):
            await host.close(ROOM_TAKEN)
            return
        if room in self._hosts:
            self._hosts.pop(room)[0].transport.abort()
        from_there = sum(address_of(other) == address_of(host) for other, _ in self._hosts.values())
        if len(self._hosts) >= MOST_ROOMS or from_there >= MOST_ROOMS_AN_ADDRESS:
            await host.close(FULL)
            return
        self._hosts[room] = host, claim
        self._limiter.let_in(host)
        try:
            await host.send(READY)
            while await _answers(host):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(host.wait_closed(), _IDLE_SECONDS / 2)
        finally:
            if self._hosts.get(room) == (host, claim):
                del self._hosts[room]

    async def _forward(self, joiner: ServerConnection, room: str) -> None:
        host, address = await self._request_host(joiner, room), address_of(joiner)
        if host is None:
            await joiner.close(NO_HOST)
            return
        self._calls[address] += 1
        try:
            if self._calls.total() > MOST_CALLS or self._calls[address] > MOST_CALLS_AN_ADDRESS:
                await joiner.close(FULL)
                return
            self._limiter.let_in(joiner)
            self._limiter.let_in(host)
            await joiner.send(READY)
            await asyncio.gather(_copy(joiner, host), _copy(host, joiner))
        finally:
            self._calls -= Counter([address])
            await sockets.hang_up(host)

    async def _request_host(self, joiner: ServerConnection, room: str) -> ServerConnection | None:
        ticket = secrets.token_hex(16)
        self._tickets[ticket] = answer = asyncio.get_running_loop().create_future()
        gone = asyncio.create_task(joiner.wait_closed())
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await self._hosts[room][0].send(ticket)
                await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        except (KeyError, TimeoutError, ConnectionClosed):
            pass
        finally:
            gone.cancel()
            del self._tickets[ticket]
        return answer.result() if answer.done() else None


async def _answers(connection: ServerConnection) -> bool:
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS / 2):
            await (await connection.ping())
    except (TimeoutError, ConnectionClosed):
        return False
    return True


async def _copy(source: ServerConnection, target: ServerConnection) -> None:
    """Fragment by fragment, so that nothing is held while a message is incomplete."""
    with contextlib.suppress(ConnectionClosed, TimeoutError):
        while True:
            async with asyncio.timeout(_IDLE_SECONDS):
                async for fragment in source.recv_streaming(decode=False):
                    if fragment:
                        await target.send(fragment)
    await sockets.hang_up(target)


def _allow_open_files(count: int) -> None:
    """macOS starts with 256, fewer than the limits above need."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
