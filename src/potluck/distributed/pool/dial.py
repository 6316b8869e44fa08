"""A joiner's call to the host, which it makes again whenever the line is in doubt."""

import asyncio
import contextlib
import dataclasses
import secrets
import ssl
import time
from collections.abc import AsyncIterator
from typing import Any

from websockets.exceptions import ConnectionClosed

from potluck.distributed.pool import relay, sockets
from potluck.distributed.pool.channel import DOUBT_SECONDS, TICK_SECONDS, Channel
from potluck.distributed.pool.identity import fingerprint_of, joiner_context
from potluck.distributed.pool.invite import Invite
from potluck.distributed.pool.link import Link, LinkLostError, NotTrustedError
from potluck.distributed.pool.packets import ProtocolError, control
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes, debug
from potluck.utils.text import printable

_ASK_AGAIN = "Ask the host for the invite that it printed last."


class _NotYetError(Exception):
    """Nobody is there now, but somebody may be soon."""


@contextlib.asynccontextmanager
async def channel_to_host(invite: Invite, greeting: dict[str, Any], patience: float) -> AsyncIterator[Channel]:
    """Waits up to `patience` seconds for the relay and the host."""
    context, notes, started = joiner_context(invite), Notes(speaks=True), time.monotonic()
    # The same on each try, so that a call whose answer was lost does not count as a second machine.
    name = secrets.token_hex(16)
    invites = [dataclasses.replace(invite, url=url) for url in invite.urls]
    while True:
        try:
            dialled = time.monotonic()
            invite = await _nearest(invites, context)
            link, answer = await _call(invite, context, {**greeting, "channel": name}, sockets.HANDSHAKE_SECONDS)
            break
        except _NotYetError as reason:
            if time.monotonic() - started >= patience:
                raise PotluckError(f"{reason} To wait longer than {patience:g} s, pass --wait SECONDS.") from None
        notes.once(f"waiting up to {patience:g} s for the pool at {_listed(invites)} ...")
        await asyncio.sleep(0.5)
    if "refused" in answer:
        await link.close()
        raise PotluckError(f"the host turned this machine away: {printable(answer['refused'])}")
    channel = Channel()
    # A dial into an outage hangs while TCP backs off, so it is better given up soon and made again.
    haste = min(max(0.7, time.monotonic() - dialled), 3.0)
    keeper = asyncio.create_task(_keep_up(channel, link, invite, context, name, haste))
    try:
        yield channel
    finally:
        try:
            await channel.close(3)
        finally:
            keeper.cancel()
            await asyncio.gather(keeper, return_exceptions=True)


def _listed(invites: list[Invite]) -> str:
    return " or ".join(invite.url for invite in invites)


async def _nearest(invites: list[Invite], context: ssl.SSLContext) -> Invite:
    """The first address at which the host proves itself. On another network, one may be some other machine's."""

    async def try_one(invite: Invite) -> Invite:
        link, _ = await _call(invite, context, {"resume": True}, sockets.HANDSHAKE_SECONDS)
        link.abort()
        return invite

    if len(invites) == 1:
        return invites[0]
    tries = [asyncio.create_task(try_one(invite)) for invite in invites]
    try:
        for attempt in asyncio.as_completed(tries):
            with contextlib.suppress(_NotYetError, PotluckError):
                return await attempt
    finally:
        for task in tries:
            task.cancel()
        await asyncio.gather(*tries, return_exceptions=True)
    raise _NotYetError(
        f"no host for this invite answers at {_listed(invites)}. Check that it is running, and that its firewall lets "
        "Python in. If it is on another network, it needs --tunnel or --relay, or both machines need Tailscale."
    )


async def _keep_up(
    channel: Channel, link: Link, invite: Invite, context: ssl.SSLContext, name: str, haste: float
) -> None:
    carrying = asyncio.create_task(channel.carry(link))
    try:
        while channel.loss is None:
            await asyncio.sleep(TICK_SECONDS)
            if channel.loss is not None or not (carrying.done() or channel.quiet >= DOUBT_SECONDS):
                continue
            debug(f"the link to the host has {'closed' if carrying.done() else 'gone quiet'}")
            try:
                fresh, answer = await _call(invite, context, {"channel": name, "resume": True}, haste)
            except (_NotYetError, PotluckError):
                continue
            link.abort()
            link = fresh
            if "refused" in answer:
                channel.end("it has gone on without this machine, or has started again")
            else:
                carrying = asyncio.create_task(channel.carry(link))
    finally:
        carrying.cancel()
        await link.close()


async def _call(
    invite: Invite, context: ssl.SSLContext, greeting: dict[str, Any], patience: float
) -> tuple[Link, dict[str, Any]]:
    try:
        connection = await sockets.dial(f"{invite.url}/join/{invite.room}", patience=patience)
    except sockets.DIAL_ERRORS as error:
        raise _NotYetError(
            f"cannot reach the relay or host at {invite.url}: {sockets.describe_failure(error)}. "
            "Check that it is running and that its port is open."
        ) from None
    link = Link(connection, context)
    try:
        async with asyncio.timeout(2 * patience) as deadline:
            if await connection.recv() != relay.READY:
                raise PotluckError(f"{invite.url} is not a Potluck relay or host. {_ASK_AGAIN}")
            deadline.reschedule(asyncio.get_running_loop().time() + max(3.0, patience))
            if fingerprint_of(await link.shake_hands()) != invite.fingerprint:
                raise PotluckError(f"the host at {invite.url} is not the one that made this invite. {_ASK_AGAIN}")
            await link.send(control(**greeting))
            return link, (await link.receive()).message()
    except BaseException as error:
        link.abort()
        if isinstance(error, NotTrustedError):
            raise PotluckError(f"the host at {invite.url} refused this invite. {_ASK_AGAIN}") from None
        if isinstance(error, ConnectionClosed) and connection.close_code == relay.FULL:
            raise _NotYetError(f"the relay at {invite.url} is full. Try later, or use another.") from None
        if isinstance(error, ConnectionClosed | LinkLostError | ProtocolError | TimeoutError):
            raise _NotYetError(
                f"no host for this invite answers at {invite.url}. Check that `potluck host` is running. {_ASK_AGAIN}"
            ) from None
        raise
