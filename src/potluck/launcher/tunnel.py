"""A public address for the host, from Cloudflare's `cloudflared`."""

import asyncio
import contextlib
import ctypes
import re
import shutil
import signal
import sys
from collections.abc import AsyncIterator

from potluck.distributed.pool.invite import check_url
from potluck.utils.errors import PotluckError
from potluck.utils.log import say
from potluck.utils.text import printable

_PATIENCE_SECONDS = 60
#: It prints the address alone in a box. Its other lines name its terms and its API.
_ADDRESS = re.compile(r"\|\s+(https?://[^\s|]+)\s+\||(https://(?!api\.)[\w-]+\.trycloudflare\.com)")
_OTHER_WAYS = "Or use --relay, or --listen with --public-url behind a tunnel of your own."
_PR_SET_PDEATHSIG = 1


@contextlib.asynccontextmanager
async def open_tunnel(local_url: str) -> AsyncIterator[str]:
    program = shutil.which("cloudflared")
    if program is None:
        raise PotluckError(
            "--tunnel needs cloudflared, which is not on PATH. "
            f"Install it from https://github.com/cloudflare/cloudflared/releases . {_OTHER_WAYS}"
        )
    process = await asyncio.create_subprocess_exec(
        *(program, "tunnel", "--no-autoupdate", "--url", local_url.replace("ws://", "http://", 1)),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        # Out of Ctrl-C's reach, since saving still needs the other machines.
        start_new_session=True,
        preexec_fn=_die_with_parent if sys.platform == "linux" else None,
    )
    assert process.stdout is not None
    reading = None
    try:
        url = await _read_address(process.stdout)
        reading = asyncio.create_task(_read_to_end(process.stdout))
        yield url
    finally:
        if reading is not None:
            reading.cancel()
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _read_address(output: asyncio.StreamReader) -> str:
    last = "nothing"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            async for line in output:
                last = line.decode(errors="replace").strip() or last
                if found := _ADDRESS.search(last):
                    return check_url(found[1] or found[2], "cloudflared's address")
    raise PotluckError(f"cloudflared gave no address; it last said: {printable(last, 300)}. {_OTHER_WAYS}")


async def _read_to_end(output: asyncio.StreamReader) -> None:
    while await output.read(1 << 16):
        pass
    say("cloudflared has stopped, so no other machine can reach this host. Start the host again for a new tunnel.")


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
