import dataclasses
from typing import Annotated

import typer

from potluck.cli import common
from potluck.launcher.job import plan_job

_FLAGS_WITHOUT_VALUE = ("--cpu", "--yes", "-y", "--verbose", "--help", "-h")


def join(
    invite: Annotated[str, typer.Argument(metavar="INVITE", help="What the host printed, or a file that holds it.")],
    script: Annotated[
        str | None, typer.Argument(metavar="SCRIPT", help="Your own copy. Default: fetch the host's.")
    ] = None,
    arguments: common.Arguments = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Fetch and run the host's files without asking.")] = False,
    wait: common.Wait = 60,
    devices: common.Devices = None,
    virtual: common.Virtual = None,
    cpu: common.Cpu = False,
    memory: common.Memory = None,
    speeds: common.Speeds = None,
    precision: Annotated[str | None, typer.Option(metavar="P", help="For this machine. Default: the host's.")] = None,
    verbose: common.Verbose = False,
) -> None:
    """Add this machine to a pool. It only dials out."""
    from potluck.launcher import fetch, pooled
    from potluck.launcher.join import join_pool, read_invite

    decoded = read_invite(invite)
    pooled.mention_notebook_terms()
    flags = {"devices": devices, "virtual": virtual, "precision": precision, "memory": memory, "speeds": speeds}
    if script is None:
        listing, folder = common.run(lambda: fetch.read_listing(decoded, wait)), fetch.folder_for(decoded)
        fetch.ask_consent(listing, folder, yes)
        common.run(lambda: fetch.fetch_files(decoded, wait, listing, folder))
        job = plan_job(str(folder / listing.script), listing.arguments, flags, cpu)
        job = dataclasses.replace(job, folder=str(folder))
    else:
        job = plan_job(script, arguments or [], flags, cpu)
    common.run(lambda: join_pool(job, decoded, wait))


def options_first(words: list[str]) -> list[str]:
    """Options may stand on either side of the invite, but the parser stops looking for them at it."""
    options: list[str] = []
    invite: list[str] = []
    rest = list(words)
    while rest and rest[0] != "--" and (rest[0].startswith("-") or not invite):
        word = rest.pop(0)
        (options if word.startswith("-") else invite).append(word)
        if word.startswith("-") and "=" not in word and word not in _FLAGS_WITHOUT_VALUE and rest:
            options.append(rest.pop(0))
    return options + invite + (rest[1:] if rest[:1] == ["--"] else rest)
