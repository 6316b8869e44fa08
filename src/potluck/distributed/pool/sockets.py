"""WebSocket clients and servers, set up for bulk ciphertext."""

import asyncio
import ctypes
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from websockets.asyncio.client import ClientConnection, connect
from websockets.asyncio.connection import Connection
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import WebSocketException

from potluck.distributed.pool.coalescing import CoalescingClient
from potluck.distributed.pool.handshake_limits import HandshakeLimiter
from potluck.distributed.pool.packets import MAX_BODY
from potluck.utils import network
from potluck.utils.errors import PotluckError
from potluck.utils.log import debug, library_logger, say

HANDSHAKE_SECONDS = 10
DIAL_ERRORS = (OSError, EOFError, WebSocketException)

#: The common ones, for which Windows' own sentences are long and obscure.
_WINDOWS_FAILURES = {
    **dict.fromkeys((1225, 10061), "connection refused"),
    10013: "permission denied, or the port is reserved",
    10048: "address already in use",
    10049: "cannot assign requested address",
}
_OPTIONS: dict[str, Any] = {
    "compression": None,
    "max_size": 2 * MAX_BODY,
    "max_queue": 4,
    "open_timeout": HANDSHAKE_SECONDS,
    "close_timeout": 2,
    # A stranger's failed handshake is not the user's problem, so these are only diagnostics.
    "logger": library_logger("websockets"),
    # A ping tests one hop and queues behind data. Links have an end-to-end heartbeat instead.
    "ping_interval": None,
}


async def dial(
    url: str, *, ping: bool = False, direct: bool = False, patience: float = HANDSHAKE_SECONDS
) -> ClientConnection:
    options = {**_OPTIONS, "ping_interval": 10 if ping else None, "open_timeout": patience}
    options["create_connection"] = CoalescingClient
    # A proxy that the environment names is honoured. Loopback goes direct, unless it is wss:// and the proxy is here.
    proxies = [proxy for scheme, proxy in getproxies().items() if scheme != "no"]
    is_out_of_reach = _is_local(url) and not (url.startswith("wss:") and all(map(_is_local, proxies)))
    # The path holds a room's name, and what comes before an @ may be a password.
    address = urlsplit(url).netloc.rpartition("@")[2]
    debug(f"dialling {address}")
    try:
        return await connect(url, proxy=None if is_out_of_reach or direct else True, **options)
    except DIAL_ERRORS as error:
        # websockets' own messages may quote the whole URL.
        cause = type(error).__name__ if isinstance(error, WebSocketException) else describe_failure(error)
        debug(f"dialling {address} failed: {cause}")
        raise
    except ImportError:
        raise PotluckError('a SOCKS proxy needs a package: pip install "python-socks[asyncio]"') from None


def _is_local(url: str) -> bool:
    return urlsplit(url if "://" in url else f"//{url}").hostname in ("127.0.0.1", "::1", "localhost")


async def hang_up(connection: Connection) -> None:
    """A polite close waits for the other end, which may never read it."""
    try:
        await asyncio.wait_for(connection.close(), 2)
    except TimeoutError:
        pass
    finally:
        connection.transport.abort()


async def listen(
    handler: Callable[[ServerConnection], Awaitable[None]],
    host: str,
    port: int,
    *,
    ping: bool = False,
    limiter: HandshakeLimiter | None = None,
) -> Server:
    options = {**_OPTIONS, "ping_interval": 10 if ping else None, "backlog": 512}
    if sys.platform == "win32" and not network.is_loopback(host):
        say("if Windows asks, let Python through its firewall on this network, or no other machine can connect.")
    try:
        return await serve(
            handler, host, port, create_connection=limiter.connection_class if limiter else None, **options
        )
    except OSError as error:
        raise PotluckError(
            f"cannot listen on {host}:{port}: {describe_failure(error)}. "
            "Choose a free port, and an address of this machine (0.0.0.0 means all of them)."
        ) from None


def bound_port(server: Server) -> int:
    return int(next(iter(server.sockets)).getsockname()[1])


def route_of(connection: ServerConnection) -> tuple[str, str]:
    """The last two parts of the path, a verb and a name. A reverse proxy may put more before them."""
    assert connection.request is not None
    verb, name = ["", "", *connection.request.path.split("/")][-2:]
    return verb, name


def describe_failure(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    if type(error).__module__ == "builtins" and isinstance(error, OSError) and error.errno:
        if sys.platform != "win32":
            return os.strerror(error.errno).lower()
        # There `os.strerror` knows none of Winsock's codes, and asyncio's own text adds the address.
        code = error.winerror or error.errno
        return _WINDOWS_FAILURES.get(code) or ctypes.FormatError(code).rstrip(".").lower()
    return str(error) or type(error).__name__
