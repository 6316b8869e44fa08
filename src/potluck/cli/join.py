import functools
from typing import Annotated

import typer

from potluck.cli import common
from potluck.launcher.job import plan_job
from potluck.utils.log import say

_FLAGS_WITHOUT_VALUE = ("--cpu", "--yes", "-y", "--install", "--verbose", "--help", "-h")


def join(
    invite: Annotated[str, typer.Argument(metavar="INVITE", help="What the host printed, or a file that holds it.")],
    script: Annotated[
        str | None, typer.Argument(metavar="SCRIPT", help="Your own copy. Default: fetch the host's.")
    ] = None,
    arguments: common.Arguments = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Fetch and run the host's files without asking.")] = False,
    install: Annotated[
        bool, typer.Option("--install", help="Install the host's packages in a separate environment without asking.")
    ] = False,
    wait: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="How long to wait for the host. Default: 60, and 3600 once in."),
    ] = None,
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
    from potluck.launcher.fetched_program import fetch_program
    from potluck.launcher.join import PATIENCE, ProgramChangedError, join_pool, read_invite

    decoded = read_invite(invite)
    pooled.mention_notebook_terms()
    flags = {"devices": devices, "virtual": virtual, "precision": precision, "memory": memory, "speeds": speeds}
    if script is not None:
        job = plan_job(script, arguments or [], flags, cpu)
        return common.run(lambda: join_pool(job, decoded, wait))
    ask = None if yes else functools.partial(fetch.ask_consent, without_a_terminal="Add --yes.")
    while True:
        fetched = fetch_program(common.run, decoded, PATIENCE if wait is None else wait, ask, install, "--install")
        job = fetched.place(plan_job(fetched.script, fetched.arguments, flags, cpu))
        try:
            return common.run(functools.partial(join_pool, job, decoded, wait))
        except ProgramChangedError as error:
            say(str(error))
        # A flag agrees to the code that was offered then.
        ask, install = (
            functools.partial(fetch.ask_consent, without_a_terminal="Join again to get the new files."),
            False,
        )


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
