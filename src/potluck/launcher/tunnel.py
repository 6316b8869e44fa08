"""A public address for the host, from Cloudflare's `cloudflared`."""

import asyncio
import contextlib
import ctypes
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from potluck.distributed.pool.invite import check_url
from potluck.utils.errors import PotluckError
from potluck.utils.log import say
from potluck.utils.text import printable

_PATIENCE_SECONDS = 60
#: It prints the address alone in a box. Its other lines name its terms and its API.
_ADDRESS = re.compile(r"\|\s+(https?://[^\s|]+)\s+\||(https://(?!api\.)[\w-]+\.trycloudflare\.com)")
#: The address comes before any connection is tried. Releases before 2023 use the second wording.
_CONNECTED = re.compile(r"\bRegistered tunnel connection|\bConnection \S+ registered")
_OTHER_WAYS = "Or use --relay, or --listen with --public-url behind a tunnel of your own."
_PR_SET_PDEATHSIG = 1
_CREATE_NEW_PROCESS_GROUP = 0x200


@contextlib.asynccontextmanager
async def open_tunnel(local_url: str) -> AsyncIterator[str]:
    program = shutil.which("cloudflared")
    if program is None:
        raise PotluckError(
            "--tunnel needs cloudflared, which is not on PATH. "
            f"Install it from https://github.com/cloudflare/cloudflared/releases . {_OTHER_WAYS}"
        )
    with tempfile.TemporaryDirectory(prefix="potluck-", ignore_cleanup_errors=True) as folder:
        # The user's own configuration and variables overrule --url, and could publish another of their services.
        (configuration := Path(folder, "config.yml")).write_text("{}\n")
        process = await asyncio.create_subprocess_exec(
            *(program, "tunnel", "--config", str(configuration), "--no-autoupdate"),
            # The default, QUIC, has no fallback where UDP is blocked.
            *("--protocol", "http2", "--url", local_url.replace("ws://", "http://", 1)),
            env={name: value for name, value in os.environ.items() if not name.startswith("TUNNEL_")},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            **_out_of_ctrl_cs_reach(),
        )
        assert process.stdout is not None
        reading = None
        try:
            url = await _await_connection(process.stdout)
            reading = asyncio.create_task(_read_to_end(process.stdout))
            yield url
        finally:
            if reading is not None:
                reading.cancel()
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _out_of_ctrl_cs_reach() -> dict[str, Any]:
    """Saving still needs the other machines."""
    if sys.platform == "win32":
        return {"creationflags": _CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True, "preexec_fn": _die_with_parent if sys.platform == "linux" else None}


async def _await_connection(output: asyncio.StreamReader) -> str:
    """The public address, once it leads here."""
    last, last_error, address = "nothing", None, None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            async for line in output:
                last = line.decode(errors="replace").strip() or last
                last_error = last if "ERR" in last.split()[:2] else last_error
                if address is None and (found := _ADDRESS.search(last)):
                    address = check_url(found[1] or found[2], "cloudflared's address")
                elif address is not None and _CONNECTED.search(last):
                    return address
    said = printable(last_error or last, 300)
    if address is None:
        raise PotluckError(f"cloudflared gave no address; it last said: {said}. {_OTHER_WAYS}")
    raise PotluckError(
        f"cloudflared could not connect its tunnel; it said: {said}. Let it reach TCP port 7844. {_OTHER_WAYS}"
    )


async def _read_to_end(output: asyncio.StreamReader) -> None:
    while await output.read(1 << 16):
        pass
    say("cloudflared has stopped, so no other machine can reach this host. Start the host again for a new tunnel.")


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
