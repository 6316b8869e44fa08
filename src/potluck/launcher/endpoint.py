"""Where joiners find the host: at an address of its own, behind a tunnel, or at a relay."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from potluck.distributed.pool.acceptor import Door
from potluck.distributed.pool.identity import HostIdentity
from potluck.distributed.pool.invite import Invite
from potluck.distributed.pool.link import Link
from potluck.launcher.tunnel import open_tunnel


@dataclass(frozen=True)
class Venue:
    listen: tuple[str, int] | None = None
    relay: str | None = None
    #: What joiners dial, when that is not the address listened on.
    public_url: str | None = None
    tunnel: bool = False
    invite_file: Path | None = None
    patience: float = 30


@contextlib.asynccontextmanager
async def open_venue(
    venue: Venue, admit: Callable[[Link, dict[str, Any]], Awaitable[None]], in_doubt: Callable[[], bool]
) -> AsyncIterator[Invite]:
    """`in_doubt` says whether a member has fallen silent, which may be the fault of this machine's own line."""
    identity = HostIdentity.for_file(venue.invite_file)
    door = Door(identity, admit)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(door.close)
        url = venue.relay if venue.listen is None else await door.listen(*venue.listen)
        assert url is not None
        public_url = await stack.enter_async_context(open_tunnel(url)) if venue.tunnel else venue.public_url
        invite = identity.invite(public_url or url)
        if venue.invite_file is not None:
            identity.write(venue.invite_file, invite.url)
        if venue.listen is None:
            await door.wait_at_relay(identity.invite(url), venue.patience, in_doubt)
        yield invite
