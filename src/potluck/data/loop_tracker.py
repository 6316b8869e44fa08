"""Which batch the script is working on. Loops nest, as when evaluation runs in the middle of an epoch."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch

from potluck.data.shares import Share


@dataclass(slots=True)
class LoaderPosition:
    """All that is needed to start a pass again in the same order, and to skip what is done."""

    #: The state of the loader's own generators and counters when the pass opened.
    loader: dict[str, Any]
    #: The global generators then, and again just before the sampler's first draw.
    at_open: list[Any]
    at_draw: list[Any] | None = None
    #: A checksum of the first sample's index, which shows whether the order came out the same.
    first: int | None = None
    batches: int = 0
    samples: int = 0

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(eq=False, slots=True)
class LoaderPass:
    """One loop over one loader."""

    name: str
    start: LoaderPosition
    length: int | None
    #: Moments are counted in batches handed out by all loaders.
    opened_at: int
    yielded_at: int = 0
    share: Share | None = None
    batches: int = 0
    samples: int = 0
    own_samples: int = 0
    #: Its batch was drawn with gradients on, so a loss may come from it.
    may_train: bool = True
    #: There was a backward since its first batch, and since its latest.
    has_trained: bool = False
    batch_is_spent: bool = False
    is_open: bool = True
    is_finished: bool = False


class Callback:
    """Hears of the script's way through epochs and batches."""

    def on_pass_start(self, loop: LoaderPass) -> None:
        pass

    def on_batch_end(self, loop: LoaderPass) -> None:
        """The loop's body has ended, and the next batch is about to be loaded."""

    def on_batch_start(self, loop: LoaderPass) -> None:
        """There is one, and the script has not seen it yet."""

    def on_pass_end(self, loop: LoaderPass) -> None:
        """Unless it `is_finished`, this may be called while an exception unwinds, on one rank alone."""

    def on_epoch_end(self, was_last: bool) -> None:
        pass

    def on_train_end(self, finished: bool) -> None:
        pass

    def on_save(self) -> None:
        """On all ranks. The script may stop or start again afterwards."""


class LoopTracker:
    def __init__(self) -> None:
        self.open: list[LoaderPass] = []
        self.callbacks: list[Callback] = []
        self.moment = 0
        self.backwards = 0
        # `next(iter(loader))` ends its loop at once, and the script then works on that batch.
        self._abandoned: LoaderPass | None = None

    def hooks(self, name: str) -> list[Callable[[LoaderPass], None]]:
        """The watchers' methods of that name which do something. Empty calls would show in a tiny model's step."""
        return [getattr(w, name) for w in self.callbacks if getattr(type(w), name) is not getattr(Callback, name)]

    def begin(self, loop: LoaderPass) -> None:
        for callback in self.callbacks:
            callback.on_pass_start(loop)

    def end(self, loop: LoaderPass) -> None:
        self.close(loop)
        for callback in self.callbacks:
            callback.on_pass_end(loop)

    def advance(self, loop: LoaderPass, share: Share) -> None:
        self.moment = loop.yielded_at = self.moment + 1
        loop.share, loop.may_train, loop.batch_is_spent = share, torch.is_grad_enabled(), False
        loop.batches += 1
        loop.samples += sum(share.sizes)
        loop.own_samples += share.sizes[share.rank]
        if not self.open or self.open[-1] is not loop:
            self.open = [other for other in self.open if other is not loop] + [loop]

    def spend(self) -> LoaderPass | None:
        """Note a backward, and return the loop that its loss comes from."""
        self.backwards += 1
        for loop in self.open:
            if loop.may_train:
                loop.has_trained = loop.batch_is_spent = True
        return self.latest()

    def close(self, loop: LoaderPass) -> None:
        loop.is_open = False
        self.open = [other for other in self.open if other is not loop]
        if loop.share is not None and not self.open:
            self._abandoned = None if loop.is_finished else loop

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
