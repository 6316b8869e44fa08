"""Keeps a loop going until it has saved, when a stop signal reaches the DataLoader's workers too."""

import functools
import itertools
import signal
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader


def ignoring_ctrl_c(loader: DataLoader[Any]) -> Callable[[int], None]:
    """The loader's `worker_init_fn`, in a form that can be pickled. The main process stops the workers itself."""
    return functools.partial(_start_worker, loader.worker_init_fn)


def _start_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if users_own is not None:
        users_own(number)


class IndicesInFlight:
    """The batches that workers have been asked for, and have not delivered."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start
        self._asked: deque[Any] = deque()
        self._unasked: Iterator[Any] = iter(())

    def start(self) -> Iterator[Any]:
        self._asked.clear()
        self._unasked = self._start()
        return map(self._note, self._unasked)

    def rest(self) -> Iterator[Any]:
        return itertools.chain(self._asked, self._unasked)

    def outliving_workers(
        self, batches: Iterator[Any], is_stopping: Callable[[], bool], load_here: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        """A worker cannot ignore SIGTERM, nor Ctrl-C while it starts. `load_here` then loads the `rest`."""
        try:
            for batch in batches:
                self._asked.popleft()
                yield batch
            return
        except Exception:
            if not is_stopping():
                raise
        yield from load_here()

    def _note(self, indices: Any) -> Any:
        self._asked.append(indices)
        return indices
