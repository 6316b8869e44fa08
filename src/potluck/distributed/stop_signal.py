"""Ctrl-C and SIGTERM as a request to stop at the next step, which all ranks come to share."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from potluck.distributed import launcher_client
from potluck.utils.log import Notes


class Stopped(SystemExit):
    """The run has saved and stopped on request. It ends the script as `sys.exit` does."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(128 + signal_number)
        self.message = message


class Interrupted(KeyboardInterrupt):
    """`Stopped`, for scripts that expect Ctrl-C to raise what it usually does."""


class StopSignal:
    """This rank's wish to stop or restart, and what all ranks know of. Each step's header joins the two."""

    def __init__(self) -> None:
        #: The signal that reached this rank, and the one that all ranks know of; or 0.
        self.asked = 0
        self.agreed = 0
        #: The same for a pool's wish to start its workers again with other members.
        self.restart_asked = self.restart_agreed = False
        #: Under local sync: a lost peer will be handled when the step has ended; and a peer has been lost.
        self.can_defer_peer_loss = self.has_lost_a_rank = False

    def is_wanted(self) -> bool:
        return bool(self.asked or self.agreed)

    def stop(self, message: str, notes: Notes) -> NoReturn:
        """Once the run has saved. Under a launcher, that says the message."""
        if not launcher_client.is_connected():
            notes.once(message)
        number, self.asked, self.agreed = self.agreed, 0, 0
        raise Stopped(number, message)

    def listen(self, is_training: Callable[[], bool], is_alone: Callable[[], bool]) -> bool:
        """Outside training, and the second time, a signal does what it did before. Says whether this could be set."""
        if threading.current_thread() is not threading.main_thread():
            return False
        owner = os.getpid()
        earlier: dict[int, Any] = {}

        def handle(number: int, frame: FrameType | None) -> None:
            # A launcher passes signals on, so they may come twice. It counts them itself.
            if self.asked and launcher_client.is_connected():
                return
            if not self.asked and is_training():
                self.asked, self.agreed = number, number if is_alone() else self.agreed
                if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
                    # The signal may have killed a DataLoader's workers, and torch would raise that in mid-step.
                    # Not SIG_DFL, for which Python prints an error if SIGCHLD has come already.
                    signal.signal(signal.SIGCHLD, lambda *_: None)
                if os.getpid() == owner and not launcher_client.is_connected():
                    os.write(2, f"potluck: {launcher_client.SAVING_NOTICE}\n".encode())
            elif callable(earlier[number]):
                earlier[number](number, frame)
            elif self.asked or earlier[number] != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        for number in (signal.SIGINT, signal.SIGTERM):
            earlier[number] = signal.signal(number, handle)
        launcher_client.report(launcher_client.SAVES)
        return True
