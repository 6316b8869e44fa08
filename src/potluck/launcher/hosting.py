"""From a host's options to a running pool, for the command and for a notebook's cell."""

import socket
from collections.abc import Sequence
from pathlib import Path

from potluck.config.settings import read_file
from potluck.distributed.pool.invite import check_url, split_address
from potluck.launcher import pooled
from potluck.launcher.endpoint import Endpoint
from potluck.launcher.host import NO_FILES, Host
from potluck.launcher.imports import keyword_strings
from potluck.launcher.job import Job
from potluck.launcher.shared_files import SharedFiles, list_shared_files
from potluck.utils import shell
from potluck.utils.errors import SettingError
from potluck.utils.log import say

_USUAL_PORT = 8765
_FROM_OUTSIDE = (
    "the invite works on this machine's own networks, Tailscale's among them; allow Python through the firewall if "
    "asked. For a machine outside them, start again with --tunnel or --relay URL."
)


def plan_endpoint(
    listen: str | None, relay: str | None, public_url: str | None, tunnel: bool, invite_file: Path | None, wait: float
) -> Endpoint:
    if tunnel and (relay or public_url):
        raise SettingError("--tunnel makes the public address itself. Leave out --relay and --public-url.")
    is_default = not (listen or relay or tunnel)
    listen = listen or ("127.0.0.1:0" if tunnel else None if relay else f"0.0.0.0:{_free_port()}")
    if listen and relay:
        raise SettingError(
            "give one of --listen ADDR:PORT, if the others can reach this machine, "
            "and --relay URL or --tunnel, if they cannot."
        )
    return Endpoint(
        listen=None if listen is None else split_address(listen, "--listen"),
        relay=None if relay is None else check_url(relay, "--relay"),
        public_url=None if public_url is None else check_url(public_url, "--public-url"),
        tunnel=tunnel,
        invite_file=invite_file,
        patience=wait,
        is_default=is_default and not public_url,
    )


def _free_port() -> int:
    """The usual one if it can be, so that a firewall's rule and a saved invite stay good."""
    try:
        socket.create_server(("", _USUAL_PORT)).close()
    except OSError:
        return 0
    return _USUAL_PORT


async def host_pool(job: Job, endpoint: Endpoint, machines: int, share_files: bool, chosen: Sequence[str] = ()) -> None:
    if chosen and not share_files:
        raise SettingError("--share offers files, and --no-share-files offers none. Leave one of them out.")
    given = read_file() | job.command_line
    logs = [*given.get("log_to", []), *keyword_strings(Path(job.script), "log_to")]
    written = [given.get("checkpoint_dir"), *(log for log in logs if log.endswith(".jsonl"))]
    private = [path for path in (endpoint.invite_file, *written) if path]
    shared_files = list_shared_files(job, private, chosen) if share_files else NO_FILES
    pooled.mention_notebook_terms()

    def show_invite(invite: str) -> None:
        shares_files = isinstance(shared_files, SharedFiles)
        if endpoint.is_default:
            say(_FROM_OUTSIDE)
        if isinstance(shared_files, SharedFiles) and (advice := shared_files.advice()):
            say(advice)
        if shares_files:
            what = "function, with all that it refers to" if job.is_from_a_cell else shared_files
            say(f"run this on each other machine. Keep it secret: it lets anyone join, and fetch the {what}.")
        else:
            if share_files:
                say(f"about this host: {shared_files}")
            same = "function" if job.is_from_a_cell else "script arguments"
            say(f"on each other machine, run this with the same {same}. Keep the invite secret.")
        if job.is_from_a_cell:
            print(f'potluck.join("{invite}"{"" if shares_files else ", FUNCTION"})', flush=True)
        else:
            print(shell.join("potluck", "join", invite, *([] if shares_files else [job.script])), flush=True)

    await Host(job, machines, shared_files).run(endpoint, show_invite)
