"""Lets the members of a pool change under another library's loop, with no restart.

A step that loses a machine is run again inside the library's own step. A newcomer resumes from the library's own
checkpoint, which here holds no weights. A loss that shows anywhere else, as in an evaluation, restarts the scripts.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from torch import nn

from potluck.distributed import launcher_client
from potluck.distributed.pool.paths import is_portable
from potluck.distributed.restart import RestartController
from potluck.integrations.runtime import IntegrationRuntime
from potluck.training.pool.pass_members import PassMembers
from potluck.utils.errors import PotluckError
from potluck.utils.text import printable

#: The starts of the labels of those calls whose result needs every rank's value.
_NEED_ALL = "gather", "all_gather", "reduce", "run."


class LibraryRegrouper(PassMembers):
    def __init__(self, runtime: IntegrationRuntime) -> None:
        super().__init__(runtime, lambda: runtime.engine.step)
        self.is_between_steps = True
        #: Called after each change, on all ranks.
        self.on_change: Callable[[], None] = lambda: None
        self._library = runtime
        self._restarts: RestartController | None = None
        self._save: Callable[[Path], None] = lambda _: None
        self._is_in_a_step = self._is_repeating = False
        runtime.comm.stats.on_stand_in = self._on_stand_in

    def attach(self, restarts: RestartController, model: nn.Module, save: Callable[[Path], None]) -> None:
        """As training begins. `save` writes what a newcomer needs besides the weights, and calls no collective."""
        self._restarts, self._group.model, self._save = restarts, model, save
        restarts.welcome = self._group.describe_start

    @contextlib.contextmanager
    def caught_up(self) -> Iterator[Path]:
        """On a newcomer, which gets the weights. Gives the folder with the rest."""
        with tempfile.TemporaryDirectory(prefix="potluck-", ignore_cleanup_errors=True) as folder:
            for name, raw in self._group.catch_up().items():
                if not is_portable(name) or "/" in name:
                    raise PotluckError(f"rank 0's checkpoint holds {printable(name)!r}, an unsafe name. Rename it.")
                raw.tofile(Path(folder, name))
            yield Path(folder)

    @contextlib.contextmanager
    def in_a_step(self) -> Iterator[None]:
        """Values may be missing here, since the step is then run again, or is this rank's own."""
        self._is_in_a_step = True
        try:
            yield
        finally:
            self._is_in_a_step = launcher_client.may_lack_results = False

    @property
    def is_step_incomplete(self) -> bool:
        """After its last backward."""
        return bool(self._comm.lost) and self._runtime.reducer.method.global_gradients

    def set_the_pass_back(self) -> None:
        """For a prepared loader, which then gives the step's batches again."""
        self._library.ddp.forget_step()
        self._lost_shares.void_step()
        self._is_repeating = True

    def on_step_end(self) -> None:
        self._group.on_step_end()

    def enter(self) -> bool:
        """Says whether this rank is a newcomer that has now entered the group."""
        must_enter = self._group.must_enter
        self._group.enter()
        return must_enter

    def regroup(self, admits: bool) -> int:
        """Collective. Gives the number of newcomers."""
        return self._group.change(admits, self._files)

    def shared_state(self) -> Any:
        scale = self._library.ddp.scale
        return [self._runtime.engine.step, scale and scale.state_dict()]

    def on_regroup(self, state: Any) -> None:
        self._runtime.engine.step, scale = state
        if self._library.ddp.scale is not None:
            self._library.ddp.scale.load_state_dict(scale)
        self._library.show_the_ranks()
        self.on_change()

    def _files(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="potluck-") as folder:
            self._save(Path(folder))
            return {path.name: np.fromfile(path, np.uint8) for path in Path(folder).iterdir()}

    def _on_stand_in(self, label: str) -> None:
        launcher_client.may_lack_results = self._is_in_a_step
        if not self._is_in_a_step and label.startswith(_NEED_ALL):
            self._restart()

    def _has_ended_a_step(self) -> bool:
        return self.is_between_steps

    def _regroup(self, admits: bool) -> None:
        is_repeating, self._is_repeating = self._is_repeating, False
        self.regroup(admits and not is_repeating)

    def _restart(self) -> NoReturn:
        if self._restarts is None:
            launcher_client.exit_to_restart()
        self._restarts.on_peer_lost()
