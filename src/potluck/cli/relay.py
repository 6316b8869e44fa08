import contextlib
from typing import Annotated

import typer

from potluck.cli import common
from potluck.distributed.pool.invite import split_address, url_of
from potluck.launcher.failures import RunFailedError


def relay(
    listen: Annotated[str, typer.Option(metavar="ADDR:PORT", help="Take connections here.")],
    verbose: common.Verbose = False,
) -> None:
    """Forward encrypted bytes between machines that cannot accept connections."""
    from potluck.distributed.pool import sockets
    from potluck.distributed.pool.relay import Relay

    address, port = split_address(listen, "--listen")

    async def serve() -> None:
        async with await Relay().listen(address, port) as server:
            print(f"relay listening on {url_of(address, sockets.bound_port(server))}", flush=True)
            await server.serve_forever()

    # A signal is how a relay is meant to end.
    with contextlib.suppress(RunFailedError):
        common.run(serve)
