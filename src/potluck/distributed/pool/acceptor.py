"""Takes the host's connections, directly or from a relay, and passes on those that hold the invite."""

import asyncio
import contextlib
import ipaddress
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

import psutil
from websockets.asyncio.client import ClientConnection
from websockets.asyncio.connection import Connection
from websockets.asyncio.server import Server, ServerConnection
from websockets.exceptions import ConnectionClosed

from potluck.distributed.pool import relay, sockets
from potluck.distributed.pool.channel import DOUBT_SECONDS, TICK_SECONDS
from potluck.distributed.pool.handshake_limits import HandshakeLimiter
from potluck.distributed.pool.identity import HostIdentity
from potluck.distributed.pool.invite import Invite, url_of_any
from potluck.distributed.pool.link import Link, LinkLostError, NotTrustedError
from potluck.distributed.pool.packets import ProtocolError
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes
from potluck.utils.tasks import Tasks

#: Calls through a relay that have yet to show the invite. A new one pushes out the oldest.
_MOST_UNPROVEN = 64
_MOST_ADDRESSES = 6
_REFUSALS: dict[int | None, str] = {relay.ROOM_TAKEN: "another host uses this invite there", relay.FULL: "it is full"}
_VIRTUAL_INTERFACES = ("docker", "br-", "veth", "virbr", "vEthernet", "vmnet", "vboxnet")


class Acceptor:
    def __init__(self, identity: HostIdentity, admit: Callable[[Link, dict[str, Any]], Awaitable[None]]) -> None:
        """`admit` gets each authenticated link with its greeting, and owns the link until it returns."""
        self._context = identity.context()
        self._admit = admit
        self._server: Server | None = None
        self._tasks = Tasks()
        self._unproven: dict[Any, None] = {}
        self._limiter = HandshakeLimiter()
        self._claim = secrets.token_hex(16)
        self._haste = 1.0
        self._notes = Notes(speaks=True)
        #: Since when joiners could reach this machine without a break. None while its relay is lost.
        self.reachable_since: float | None = 0.0

    async def listen(self, host: str, port: int) -> str:
        """The URL at which others can reach the host."""
        self._server = await sockets.listen(self._answer_directly, host, port, limiter=self._limiter)
        return url_of_any(_own_addresses() if host in ("0.0.0.0", "::") else [host], sockets.bound_port(self._server))

    async def wait_at_relay(self, invite: Invite, patience: float, in_doubt: Callable[[], bool]) -> None:
        started = dialled = time.monotonic()
        while isinstance(room := await self._open_room(invite, sockets.HANDSHAKE_SECONDS), str):
            if time.monotonic() - started >= patience:
                raise PotluckError(
                    f"cannot use the relay at {invite.url}: {room}. Check the address, and that `potluck relay` "
                    f"runs there with its port open. To wait longer than {patience:g} s, pass --wait SECONDS."
                )
            self._notes.once(f"waiting up to {patience:g} s for {invite.url} ...")
            await asyncio.sleep(0.5)
            dialled = time.monotonic()
        self._haste = max(0.7, 2 * (time.monotonic() - dialled))
        self._tasks.spawn(self._keep_room(room, invite, in_doubt))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._server is not None:
            self._server.close()
            await self._server.wait_closed()

    async def _keep_room(self, room: ClientConnection, invite: Invite, in_doubt: Callable[[], bool]) -> None:
        reading = self._tasks.spawn(self._take_tickets(room, invite))
        opened = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            # After an outage the old connection may take many seconds to come back, or never tell that it is dead.
            if reading.done() or (in_doubt() and time.monotonic() - opened > DOUBT_SECONDS):
                self.reachable_since = None if reading.done() else self.reachable_since
                if isinstance(fresh := await self._open_room(invite, self._haste), str):
                    self.reachable_since = None
                    if reading.done():
                        self._notes.once(f"lost the relay at {invite.url}; dialling it again.")
                    await asyncio.sleep(0.0 if in_doubt() else 0.4)
                    continue
                room.transport.abort()
                self.reachable_since = time.monotonic() if self.reachable_since is None else self.reachable_since
                room, reading, opened = fresh, self._tasks.spawn(self._take_tickets(fresh, invite)), time.monotonic()

    async def _take_tickets(self, room: ClientConnection, invite: Invite) -> None:
        with contextlib.suppress(ConnectionClosed):
            async with room:
                async for ticket in room:
                    if isinstance(ticket, str) and ticket.isascii() and ticket.isalnum():
                        self._unproven[self._tasks.spawn(self._answer_by_relay(f"{invite.url}/accept/{ticket}"))] = None
                        self._unproven = {task: None for task in self._unproven if not task.done()}
                        if len(self._unproven) > _MOST_UNPROVEN:
                            self._unproven.pop(oldest := next(iter(self._unproven)))
                            oldest.cancel()

    async def _answer_by_relay(self, url: str) -> None:
        try:
            connection = await sockets.dial(url)
        except sockets.DIAL_ERRORS:
            return  # The joiner dials again.
        await self._greet(connection)

    async def _answer_directly(self, connection: ServerConnection) -> None:
        with contextlib.suppress(ConnectionClosed):
            if sockets.route_of(connection)[0] != "join":
                await connection.close(relay.NOT_A_RELAY)
                return
            await connection.send(relay.READY)
            await self._greet(connection)

    async def _greet(self, connection: Connection) -> None:
        link = Link(connection, self._context)
        try:
            async with asyncio.timeout(sockets.HANDSHAKE_SECONDS):
                await link.shake_hands()
                greeting = (await link.receive()).message()
            self._limiter.let_in(connection)
            self._unproven.pop(asyncio.current_task(), None)
            await self._admit(link, greeting)
        except NotTrustedError:
            self._notes.once("turned away a machine that does not hold this pool's invite.")
        except (LinkLostError, ProtocolError, TimeoutError):
            pass
        finally:
            await link.close()

    async def _open_room(self, invite: Invite, patience: float) -> ClientConnection | str:
        """The open room, or why there is none."""
        try:
            room = await sockets.dial(f"{invite.url}/host/{invite.room}.{self._claim}", ping=True, patience=patience)
        except sockets.DIAL_ERRORS as error:
            return sockets.describe_failure(error)
        with contextlib.suppress(ConnectionClosed, TimeoutError):
            if await asyncio.wait_for(room.recv(), sockets.HANDSHAKE_SECONDS) == relay.READY:
                return room
        await sockets.hang_up(room)
        return _REFUSALS.get(room.close_code, "it is not a Potluck relay")


def _own_addresses() -> list[str]:
    """This machine's addresses on its networks. Those of containers and virtual machines count only if alone."""
    states, found = psutil.net_if_stats(), list[tuple[bool, str]]()
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries if name in states and states[name].isup else ():
            if entry.family == socket.AF_INET:
                address = ipaddress.ip_address(entry.address)
                if not address.is_loopback and not address.is_link_local:
                    found.append((name.startswith(_VIRTUAL_INTERFACES), str(address)))
    real = [address for is_virtual, address in found if not is_virtual]
    return (real or [address for _, address in found] or ["127.0.0.1"])[:_MOST_ADDRESSES]
