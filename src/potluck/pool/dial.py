"""A joiner's call to the host."""

import asyncio
import ssl
import time
from typing import Any

from websockets.exceptions import ConnectionClosed

from potluck.errors import Notes, PotluckError
from potluck.pool import relay, sockets
from potluck.pool.identity import fingerprint_of, joiner_context
from potluck.pool.invite import Invite
from potluck.pool.link import Link, LinkLostError, NotTrustedError
from potluck.pool.packets import control

_ASK_AGAIN = "Ask the host for the invite that it printed last."


class _NotYetError(Exception):
    """Nobody is there now, but somebody may be soon."""


async def call_host(invite: Invite, greeting: dict[str, Any], patience: float) -> tuple[Link, dict[str, Any]]:
    """An authenticated link and the host's answer, waiting up to `patience` seconds for the relay and the host."""
    context, notes, started = joiner_context(invite), Notes(speaks=True), time.monotonic()
    while True:
        try:
            return await _call_once(invite, context, greeting)
        except _NotYetError as reason:
            if time.monotonic() - started >= patience:
                raise PotluckError(f"{reason} To wait longer than {patience:g} s, pass --wait SECONDS.") from None
        notes.once(f"waiting up to {patience:g} s for the pool at {invite.url} ...")
        await asyncio.sleep(0.5)


async def _call_once(invite: Invite, context: ssl.SSLContext, greeting: dict[str, Any]) -> tuple[Link, dict[str, Any]]:
    try:
        connection = await sockets.dial(f"{invite.url}/join/{invite.room}")
    except sockets.DIAL_ERRORS as error:
        raise _NotYetError(
            f"cannot reach the relay or host at {invite.url}: {sockets.describe_failure(error)}. "
            "Check that it is running and that its port is open."
        ) from None
    link = Link(connection, context)
    try:
        async with asyncio.timeout(2 * sockets.HANDSHAKE_SECONDS):
            if await connection.recv() != relay.READY:
                raise PotluckError(f"{invite.url} is not a Potluck relay or host. {_ASK_AGAIN}")
            if fingerprint_of(await link.shake_hands()) != invite.fingerprint:
                raise PotluckError(f"the host at {invite.url} is not the one that made this invite. {_ASK_AGAIN}")
            await link.send(control(**greeting))
            answer = (await link.receive()).message()
    except BaseException as error:
        await link.close()
        if isinstance(error, NotTrustedError):
            raise PotluckError(f"the host at {invite.url} refused this invite. {_ASK_AGAIN}") from None
        if isinstance(error, ConnectionClosed | LinkLostError | TimeoutError):
            raise _NotYetError(
                f"no host for this invite answers at {invite.url}. Check that `potluck host` is running. {_ASK_AGAIN}"
            ) from None
        raise
    link.keep_alive()
    return link, answer
