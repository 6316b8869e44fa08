"""Ctrl-C and SIGTERM in another library's loop: all ranks stop after a step, with that library's own checkpoint."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NoReturn

from potluck.integrations.runtime import IntegrationRuntime


class Interruption:
    def __init__(self, runtime: IntegrationRuntime) -> None:
        self._runtime = runtime

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        # The handler outlives this, and must not keep the model alive.
        is_training, runtime = threading.Event(), self._runtime
        is_training.set()
        # On a joiner, Ctrl-C only takes that machine out of the pool.
        if not runtime.is_joiner:
            runtime.stop_signal.listen(is_training.is_set, lambda: runtime.comm.size == 1)
        try:
            yield
        finally:
            is_training.clear()

    @property
    def is_agreed(self) -> bool:
        """The same on all ranks."""
        return bool(self._runtime.stop_signal.agreed)

    def agree(self) -> None:
        """Collective, for when no step follows that would tell the other ranks."""
        signal = self._runtime.stop_signal
        signal.agreed = max(self._runtime.comm.all_gather_json("the end of training", signal.asked))

    def stop(self, step: int, path: str, how_to_resume: str) -> NoReturn:
        """Collective. Call it once the checkpoint has been written."""
        runtime, signal = self._runtime, self._runtime.stop_signal
        runtime.comm.all_gather_bytes("stopping on request")
        message = f"stopped on request, and saved step {step} as {path}. To resume, {how_to_resume}."
        signal.stop(message, runtime.notes)
