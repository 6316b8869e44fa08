"""A worker's part in a pool's change of members: rank 0 saves, and every worker starts the script again."""

import json
from collections.abc import Callable
from typing import NoReturn

from potluck.distributed import launcher_client
from potluck.distributed.communicator import Communicator
from potluck.distributed.stop_signal import StopSignal
from potluck.utils.log import debug


class RestartController:
    def __init__(self, comm: Communicator, stop_signal: StopSignal, save_alone: Callable[[], object]) -> None:
        """`save_alone` is for a lost peer: on rank 0 it writes the last finished step, with no collective."""
        self._comm = comm
        self._stop_signal = stop_signal
        self._save_alone = save_alone
        self._has_reported = False
        #: Gives what a latecomer needs to load its script.
        self.welcome: Callable[[], object] = dict
        comm.stats.on_peer_lost = launcher_client.on_peer_lost = self.on_peer_lost

    def on_step_end(self, can_resume: bool, can_regroup: bool = False) -> None:
        """Tell the launcher that training has begun, and look whether it wants a restart.

        Rank 0 hears of that, and the next step's header tells the other ranks.
        """
        comm, signal = self._comm, self._stop_signal
        if comm.is_loading:
            return
        self.allow_regrouping(can_regroup)
        if comm.rank == 0 and not self._has_reported:
            self._has_reported = True
            launcher_client.report(launcher_client.TRAINING, launcher_client.RESUMABLE * can_resume)
        signal.restart_asked = comm.rank == 0 and bool(launcher_client.messages.get("restart"))
        if comm.size == 1:
            signal.restart_agreed, signal.agreed = signal.restart_asked, signal.asked

    def allow_regrouping(self, is_allowed: bool) -> None:
        """On all ranks: whether the members can change without a restart."""
        if self._comm.stats.tolerates_loss != is_allowed and self._comm.rank == 0:
            launcher_client.report(launcher_client.WELCOME, json.dumps(self.welcome() if is_allowed else None))
        self._comm.stats.tolerates_loss = is_allowed

    def restart(self, save_together: Callable[[], bool]) -> None:
        """Collective. Save, and end the script. If `save_together` returns False, training goes on as it is."""
        if save_together():
            debug("saved for a change of members")
            launcher_client.exit_to_restart()
        signal = self._stop_signal
        signal.restart_agreed = signal.restart_asked = launcher_client.messages["restart"] = False

    def on_peer_lost(self) -> NoReturn:
        debug("another rank is gone, so this one ends for a restart")
        self._save_alone()
        launcher_client.exit_to_restart()
