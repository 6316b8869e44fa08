"""Which batch the script is working on. Loops nest, as when evaluation runs in the middle of an epoch."""

from dataclasses import dataclass

import torch

from potluck.data.shares import Share


@dataclass(eq=False, slots=True)
class Pass:
    """One loop over one loader."""

    share: Share | None = None
    #: Its batch was drawn with gradients on, so a loss may come from it.
    may_train: bool = True
    is_open: bool = True


class Cursor:
    def __init__(self) -> None:
        self._open: list[Pass] = []
        # `next(iter(loader))` ends its loop at once, and the script then works on that batch.
        self._abandoned: Pass | None = None

    def advance(self, loop: Pass, share: Share) -> None:
        loop.share, loop.may_train = share, torch.is_grad_enabled()
        if not self._open or self._open[-1] is not loop:
            self._open = [other for other in self._open if other is not loop] + [loop]

    def close(self, loop: Pass, finished: bool) -> None:
        loop.is_open = False
        self._open = [other for other in self._open if other is not loop]
        if loop.share is not None and not self._open:
            self._abandoned = None if finished else loop

    def latest(self) -> Pass | None:
        if torch.is_grad_enabled():
            for loop in reversed(self._open):
                if loop.may_train:
                    return loop
        return self._open[-1] if self._open else self._abandoned

    @property
    def share(self) -> Share | None:
        loop = self.latest()
        return None if loop is None else loop.share
