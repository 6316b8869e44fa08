"""Which batch the script is working on. Loops nest, as when evaluation runs in the middle of an epoch."""

import sys
from collections.abc import Callable

import torch

from potluck.data.callback import Callback
from potluck.data.loader_pass import LoaderPass
from potluck.data.shares import Share


class LoopTracker:
    """Knows the open loader passes and the current share, and holds the run's callbacks."""

    #: A loop that a script leaves open is closed as the interpreter ends, when modules have lost their globals.
    is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self) -> None:
        self.open: list[LoaderPass] = []
        self.callbacks: list[Callback] = []
        self.moment = 0
        self.backwards = 0
        #: The moment at which `run.gather` was last called, and last returned a tensor with a gradient.
        self.gathered_at = self.gathered_gradient_at = -1
        # `next(iter(loader))` ends its loop at once, and the script then works on that batch.
        self._abandoned: LoaderPass | None = None
        #: The loop that ended last, if it ran to its end and no other is open.
        self.finished: LoaderPass | None = None

    def hooks(self, name: str) -> list[Callable[[LoaderPass], None]]:
        """The callbacks' methods of that name which do something. Empty calls would slow a tiny model's step."""
        return [getattr(w, name) for w in self.callbacks if getattr(type(w), name) is not getattr(Callback, name)]

    def begin(self, loop: LoaderPass) -> None:
        for callback in self.callbacks:
            callback.on_pass_start(loop)

    def end(self, loop: LoaderPass) -> None:
        self.close(loop)
        for callback in [] if self.is_finalizing() else self.callbacks:
            callback.on_pass_end(loop)

    def advance(self, loop: LoaderPass, share: Share) -> None:
        self.moment = loop.yielded_at = self.moment + 1
        loop.share, loop.may_train, loop.batch_is_spent = share, torch.is_grad_enabled(), False
        loop.batches += 1
        loop.samples += sum(share.sizes)
        loop.own_samples += share.sizes[share.rank]
        if 0 in share.sizes:
            loop.had_filler = True
        if not self.open or self.open[-1] is not loop:
            self.open = [other for other in self.open if other is not loop] + [loop]

    def on_backward(self) -> LoaderPass | None:
        """Note a backward, and return the loop that its loss comes from."""
        self.backwards += 1
        if not self.open:
            return self._abandoned
        for loop in self.open:
            if loop.may_train:
                loop.has_trained = loop.batch_is_spent = True
        # `latest` would give the same, at a cost that shows in a tiny model's step.
        return loop if loop.may_train else self.latest()

    @property
    def has_gathered_gradient(self) -> bool:
        """For the batch in hand."""
        return self.gathered_gradient_at == self.moment

    def close(self, loop: LoaderPass) -> None:
        loop.is_open = False
        self.open = [other for other in self.open if other is not loop]
        if loop.share is not None and not self.open:
            self._abandoned, self.finished = (None, loop) if loop.is_finished else (loop, None)

    def latest(self) -> LoaderPass | None:
        if torch.is_grad_enabled():
            for loop in reversed(self.open):
                if loop.may_train:
                    return loop
        return self.open[-1] if self.open else self._abandoned

    @property
    def share(self) -> Share | None:
        loop = self.latest()
        return None if loop is None else loop.share
