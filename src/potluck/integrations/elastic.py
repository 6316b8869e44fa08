"""How another library's loop outlives a change of members that needs a restart: through that library's own checkpoint.

Rank 0 writes one, without the others, and the script starts again and resumes from it.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import nn

from potluck.distributed.restart import RestartController
from potluck.integrations.file_broadcast import broadcast_files
from potluck.integrations.regrouper import LibraryRegrouper
from potluck.integrations.runtime import IntegrationRuntime
from potluck.utils import atomic
from potluck.utils.log import say

#: A script may train several times, and each has a folder of its own.
_LOOPS = itertools.count()
_ENDED = "ended"


class LibraryElasticCallback:
    def __init__(self, runtime: IntegrationRuntime, save: Callable[[Path], None]) -> None:
        """`save` writes the last finished step into a folder. Only for a divided model is it called on all ranks."""
        #: What `saved` gave is from the end of training, which may have come early. No step is left.
        self.had_ended = False
        self._runtime = runtime
        self._save = save
        self._folder = Path(runtime.info.snapshot_dir or os.devnull, f"loop{next(_LOOPS)}")
        self._has_unsaved_steps = False
        self._restarts: RestartController | None = None
        self._regrouper: LibraryRegrouper | None = None
        if runtime.info.machine:
            self._restarts = RestartController(
                runtime.comm, runtime.stop_signal, lambda: self._write("from an earlier step, or from the beginning")
            )

    def regroup_with(self, regrouper: LibraryRegrouper, model: nn.Module, save: Callable[[Path], None]) -> None:
        """Spare restarts where it can. A newcomer could not tell a script's later loops from its first."""
        if self._restarts is not None and self._folder.name == "loop0":
            self._regrouper = regrouper
            regrouper.attach(self._restarts, model, save)

    @contextlib.contextmanager
    def saved(self) -> Iterator[Path | None]:
        """What was saved before the script started again, if anything. Call it on all ranks."""
        if self._regrouper is not None and self._runtime.comm.is_loading:
            with self._regrouper.caught_up() as state:
                yield state
            return
        if not self._runtime.has_restarted:
            yield None
            return
        is_there = self._runtime.comm.rank == 0 and self._folder.is_dir()
        with broadcast_files(self._runtime.process, self._folder if is_there else None) as folder:
            self.had_ended = folder is not None and Path(folder, _ENDED).exists()
            yield None if folder is None else Path(folder)

    def step_ended(self, can_regroup: bool = False) -> None:
        """`can_regroup` must be the same on all ranks."""
        if self._regrouper is not None:
            self._regrouper.on_step_end()
        if self._restarts is not None:
            self._has_unsaved_steps = True
            may_be_divided = self._runtime.whole.is_divided or self._runtime.resolved.main.strategy in (
                "shard",
                "split",
            )
            self._restarts.on_step_end(True, can_regroup and self._regrouper is not None and not may_be_divided)

    def checkpoint_saved(self) -> None:
        """Collective. Rank 0 cannot save a divided model once a machine is gone, so the pool then goes back to here."""
        if self._restarts is not None and self._runtime.whole.is_divided:
            self._write("from an earlier step, or from the beginning", is_together=True)

    @property
    def is_wanted(self) -> bool:
        """All ranks know that the members are to change."""
        return self._runtime.stop_signal.restart_agreed

    def leave_if_wanted(self) -> None:
        """Collective. Call it between steps."""
        if self._restarts is not None and self.is_wanted and not self._runtime.comm.stats.tolerates_loss:
            self._restarts.restart(self._save_together)

    def training_ended(self) -> None:
        """Save once more, so that losing a machine later does not repeat this loop."""
        self._runtime.reducer.flush("the end of training", complete=True)
        if self._restarts is not None:
            self._restarts.allow_regrouping(False)
        if (
            self._restarts
            and self._write("and would repeat this training after a loss", is_together=True)
            and self._folder.is_dir()
        ):
            (self._folder / _ENDED).touch()

    def _save_together(self) -> bool:
        self._runtime.reducer.flush("a change of members", complete=True)
        return bool(
            self._runtime.process.from_rank(
                "a change of members", self._write("with the members that it has", is_together=True)
            )
        )

    def _write(self, or_else: str, is_together: bool = False) -> bool:
        is_divided = self._runtime.whole.is_divided
        if not self._has_unsaved_steps or (is_divided and not is_together):
            return True
        if self._runtime.comm.rank > 0:
            if is_divided:
                self._save(self._folder)
                self._has_unsaved_steps = False
            return True
        try:
            with atomic.draft(self._folder.with_suffix(".new")) as draft:
                draft.mkdir()
                self._save(draft)
                atomic.publish(draft, self._folder, replaces_folder=True)
        except Exception as error:
            # The other ranks of a divided model must save when this one does.
            self._has_unsaved_steps = not is_divided
            say(f"cannot save the last step in {self._folder.parent} ({error}). The pool goes on, {or_else}.")
            return False
        self._has_unsaved_steps = False
        return True
