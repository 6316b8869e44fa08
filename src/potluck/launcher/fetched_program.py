"""From an invite to the host's script on this machine, for the command and for a notebook's cell."""

import dataclasses
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from potluck.distributed.pool.invite import Invite
from potluck.launcher import environment, fetch
from potluck.launcher.job import Job

_Runner = Callable[[Callable[[], Coroutine[Any, Any, Any]]], Any]


@dataclass(frozen=True)
class Fetched:
    script: str
    arguments: list[str]
    folder: str
    files: frozenset[Path]
    python: str | None

    def place(self, job: Job) -> Job:
        """For a job of its script."""
        return dataclasses.replace(job, folder=self.folder, fetched=self.files, python=self.python)


def fetch_program(
    run: _Runner, invite: Invite, patience: float, ask: Callable[[Path], None] | None, installs: bool, flag: str
) -> Fetched:
    """`run` runs a coroutine. `ask` raises unless the user agrees; `installs` and `flag` are as for `python_for`."""
    listing, folder = run(lambda: fetch.read_listing(invite, patience)), fetch.folder_for(invite)
    fetch.show(listing, folder)
    if ask is not None:
        ask(folder)
    try:
        # Who has said not to be asked is not asked this either.
        python = environment.python_for(listing.packages, folder, installs or (None if ask else False), flag)
    except environment.MissingPackagesError as error:
        problem = error.summary
        run(lambda: fetch.tell_host(invite, problem))
        raise
    run(lambda: fetch.fetch_files(invite, patience, listing, folder))
    files = frozenset(folder / name for name, _, _ in listing.files)
    return Fetched(str(folder / listing.script), listing.arguments, str(folder), files, python)
