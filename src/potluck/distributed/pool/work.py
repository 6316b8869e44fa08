"""A pool's collective under way, as torch.distributed expects it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class PoolWork(dist.Work):
    def __init__(self, finish: Callable[[], object], results: Sequence[Tensor]) -> None:
        super().__init__()
        self._finish: Callable[[], object] | None = finish
        self._results = list(results)
        self._done = threading.Event()
        self._error: Exception | None = None
        self._future: torch.futures.Future[list[Tensor]] = torch.futures.Future()

    def complete(self) -> None:
        finish, self._finish = self._finish, None
        assert finish is not None
        try:
            with torch.inference_mode():
                finish()
        except Exception as error:
            self._error = error
        if self._error is None:
            self._future.set_result(self._results)
        else:
            self._future.set_exception(self._error)  # type: ignore[arg-type]
        self._done.set()

    def is_completed(self) -> bool:
        return self._done.is_set()

    def wait(self, timeout: Any = None) -> bool:
        self._done.wait()
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> Any:
        # DDP reads a future from C++, where only an exception raised in a callback counts as an error.
        return self._future.then(lambda future: future.value())
