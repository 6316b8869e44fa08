"""Where joiners find the host: at an address of its own, behind a tunnel, or at a relay."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from potluck.distributed.pool.acceptor import Acceptor
from potluck.distributed.pool.identity import HostIdentity
from potluck.distributed.pool.invite import Invite
from potluck.launcher.members import Membership
from potluck.launcher.tunnel import open_tunnel


@dataclass(frozen=True)
class Endpoint:
    listen: tuple[str, int] | None = None
    relay: str | None = None
    #: What joiners dial, when that is not the address listened on.
    public_url: str | None = None
    tunnel: bool = False
    invite_file: Path | None = None
    patience: float = 30
    #: The user has not said how the host is reached.
    is_default: bool = False


@contextlib.asynccontextmanager
async def open_endpoint(endpoint: Endpoint, membership: Membership) -> AsyncIterator[Invite]:
    identity = HostIdentity.for_file(endpoint.invite_file)
    acceptor = Acceptor(identity, membership.admit)
    # A tunnel or a proxy may close all connections at once, and this machine cannot tell.
    if not (endpoint.tunnel or endpoint.public_url):
        membership.reachable_since = lambda: acceptor.reachable_since
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(acceptor.close)
        url = endpoint.relay if endpoint.listen is None else await acceptor.listen(*endpoint.listen)
        assert url is not None
        public_url = await stack.enter_async_context(open_tunnel(url)) if endpoint.tunnel else endpoint.public_url
        invite = identity.invite(public_url or url)
        if endpoint.invite_file is not None:
            identity.write(endpoint.invite_file, invite.url)
        if endpoint.listen is None:
            await acceptor.wait_at_relay(identity.invite(url), endpoint.patience, lambda: membership.in_doubt)
        yield invite
