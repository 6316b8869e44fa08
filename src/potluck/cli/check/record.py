"""A worker's side of a check: the record that the run on one device leaves, and the findings."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from potluck.cli.check.comparison import FINDINGS
from potluck.config.process_info import CHECK_VARIABLE
from potluck.distributed.communicator import Communicator
from potluck.utils import wire
from potluck.utils.errors import PeerLostError
from potluck.utils.log import Notes


class Record:
    def __init__(self, comm: Communicator, notes: Notes) -> None:
        folder, self._most_steps = json.loads(os.environ[CHECK_VARIABLE])
        self.is_written = comm.size == 1
        self.backwards = self.steps = 0
        self._folder = Path(folder)
        self._comm = comm
        self._notes = notes

    @property
    def is_complete(self) -> bool:
        return bool(self.steps >= self._most_steps)

    def exchange(self, name: str, mine: dict[str, Any]) -> dict[str, Any] | None:
        """What the run on one device had at this point; None if it never got here."""
        path = self._folder / name
        if self.is_written:
            path.write_bytes(wire.encode(mine))
            return mine
        return wire.decode(path.read_bytes()) if path.exists() else None

    def report(self, **more: str) -> None:
        if self._comm.rank == 0:
            findings = {"backwards": self.backwards, "steps": self.steps, **more}
            (self._folder / FINDINGS).write_text(json.dumps(findings))

    def differ(self, what: str, step: int, detail: str, cause: str) -> NoReturn:
        """Collective. A guard that has spoken knows the cause better than the numbers tell it."""
        cause = cause if what == "batches" else self._warning() or cause
        self.report(difference=f"First difference: the {what} at step {step}: {detail}.\nLikely cause: {cause}")
        self._exit()

    def leave(self) -> NoReturn:
        """Collective."""
        with contextlib.suppress(PeerLostError):
            if warning := self._warning():
                self.report(difference=f"The weights agree so far, but {warning}")
        self._exit()

    def _warning(self) -> str | None:
        said = self._comm.all_gather_json("the end of potluck check", self._notes.warnings)
        return next((warning for theirs in said for warning in theirs), None)

    def _exit(self) -> NoReturn:
        """At once, so that no `finally` or exit handler saves a half-trained model over a good one."""
        with contextlib.suppress(PeerLostError):
            self._comm.all_gather_bytes("the end of potluck check")
        sys.stdout.flush()
        os._exit(0)
