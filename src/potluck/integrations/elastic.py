"""How another library's loop outlives a change of a pool's members: through that library's own checkpoint.

Rank 0 writes one, without the others, and the script starts again and resumes from it.
"""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from potluck.distributed import launcher_client
from potluck.integrations.file_broadcast import lent
from potluck.integrations.runtime import Harness
from potluck.utils.errors import say

#: A script may train several times, and each has a folder of its own.
_LOOPS = itertools.count()
_ENDED = "ended"


class Regrouper:
    def __init__(self, harness: Harness, save: Callable[[Path], None]) -> None:
        """`save` writes the last finished step into a folder, and calls no collective."""
        #: What `saved` gave is from the end of training, which may have come early. No step is left.
        self.had_ended = False
        self._harness = harness
        self._save = save
        self._folder = Path(harness.place.rescue_dir or os.devnull, f"loop{next(_LOOPS)}")
        self._is_pool = bool(harness.place.machine)
        self._has_unsaved_steps = self._has_reported = False
        if self._is_pool:
            harness.group.usage.on_loss = launcher_client.on_loss = self._hand_over

    @contextlib.contextmanager
    def saved(self) -> Iterator[Path | None]:
        """What was saved before the script started again, if anything. Call it on all ranks."""
        if not self._harness.has_regrouped:
            yield None
            return
        is_there = self._harness.group.rank == 0 and self._folder.is_dir()
        with lent(self._harness.process, self._folder if is_there else None) as folder:
            self.had_ended = folder is not None and Path(folder, _ENDED).exists()
            yield None if folder is None else Path(folder)

    def step_ended(self) -> None:
        if not self._is_pool:
            return
        halt, group = self._harness.halt, self._harness.group
        if group.rank == 0 and not self._has_reported:
            launcher_client.tell(launcher_client.TRAINING, launcher_client.RESUMABLE)
        self._has_unsaved_steps = self._has_reported = True
        halt.notice_regroup(group.rank, group.size)

    @property
    def is_wanted(self) -> bool:
        return self._harness.halt.regroup_agreed

    def leave_if_wanted(self) -> None:
        """Between steps, on all ranks."""
        if not self.is_wanted:
            return
        self._harness.replicas.agree("a change of members", thorough=True)
        if self._harness.process.from_rank("a change of members", self._write("with the members that it has")):
            launcher_client.leave_to_regroup()
        self._harness.halt.call_off_regroup()

    def training_ended(self) -> None:
        """Saves once more, so that a later loss does not repeat this loop."""
        self._harness.replicas.agree("the end of training", thorough=True)
        if self._is_pool and self._write("and would repeat this training after a loss") and self._folder.is_dir():
            (self._folder / _ENDED).touch()

    def _hand_over(self) -> NoReturn:
        self._write("from an earlier step, or from the beginning")
        launcher_client.leave_to_regroup()

    def _write(self, or_else: str) -> bool:
        if self._harness.group.rank > 0 or not self._has_unsaved_steps:
            return True
        fresh = self._folder.with_suffix(".new")
        try:
            fresh.mkdir()
            self._save(fresh)
        except Exception as error:
            shutil.rmtree(fresh, ignore_errors=True)
            say(f"cannot save the last step in {fresh.parent} ({error}). The pool goes on, {or_else}.")
            return False
        shutil.rmtree(self._folder, ignore_errors=True)
        fresh.rename(self._folder)
        self._has_unsaved_steps = False
        return True
