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
from potluck.integrations.file_broadcast import broadcast_files
from potluck.integrations.runtime import IntegrationRuntime
from potluck.utils.errors import say

#: A script may train several times, and each has a folder of its own.
_LOOPS = itertools.count()
_ENDED = "ended"


class LibraryElasticCallback:
    def __init__(self, runtime: IntegrationRuntime, save: Callable[[Path], None]) -> None:
        """`save` writes the last finished step into a folder, and calls no collective."""
        #: What `saved` gave is from the end of training, which may have come early. No step is left.
        self.had_ended = False
        self._runtime = runtime
        self._save = save
        self._folder = Path(runtime.info.rescue_dir or os.devnull, f"loop{next(_LOOPS)}")
        self._is_pool = bool(runtime.info.machine)
        self._has_unsaved_steps = self._has_reported = False
        if self._is_pool:
            runtime.comm.stats.on_peer_lost = launcher_client.on_peer_lost = self._save_and_restart

    @contextlib.contextmanager
    def saved(self) -> Iterator[Path | None]:
        """What was saved before the script started again, if anything. Call it on all ranks."""
        if not self._runtime.has_restarted:
            yield None
            return
        is_there = self._runtime.comm.rank == 0 and self._folder.is_dir()
        with broadcast_files(self._runtime.process, self._folder if is_there else None) as folder:
            self.had_ended = folder is not None and Path(folder, _ENDED).exists()
            yield None if folder is None else Path(folder)

    def step_ended(self) -> None:
        if not self._is_pool:
            return
        stop_signal, comm = self._runtime.stop_signal, self._runtime.comm
        if comm.rank == 0 and not self._has_reported:
            launcher_client.report(launcher_client.TRAINING, launcher_client.RESUMABLE)
        self._has_unsaved_steps = self._has_reported = True
        stop_signal.poll_restart(comm.rank, comm.size)

    @property
    def is_wanted(self) -> bool:
        return self._runtime.stop_signal.restart_agreed

    def leave_if_wanted(self) -> None:
        """Between steps, on all ranks."""
        if not self.is_wanted:
            return
        self._runtime.reducer.flush("a change of members", complete=True)
        if self._runtime.process.from_rank("a change of members", self._write("with the members that it has")):
            launcher_client.exit_to_restart()
        self._runtime.stop_signal.cancel_restart()

    def training_ended(self) -> None:
        """Saves once more, so that a later loss does not repeat this loop."""
        self._runtime.reducer.flush("the end of training", complete=True)
        if self._is_pool and self._write("and would repeat this training after a loss") and self._folder.is_dir():
            (self._folder / _ENDED).touch()

    def _save_and_restart(self) -> NoReturn:
        self._write("from an earlier step, or from the beginning")
        launcher_client.exit_to_restart()

    def _write(self, or_else: str) -> bool:
        if self._runtime.comm.rank > 0 or not self._has_unsaved_steps:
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
