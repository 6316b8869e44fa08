"""A prepared loader as Lightning needs it. Lightning reads a stream one batch ahead, and never asks past the end."""

from collections.abc import Iterator
from typing import Any

from potluck.data import randomness
from potluck.data.loader import PreparedLoader, length_of
from potluck.data.loader_pass import LoaderPass, LoaderPosition
from potluck.data.shares import Share
from potluck.integrations.runtime import IntegrationRuntime


class LightningLoader:
    def __init__(
        self, prepared: PreparedLoader, runtime: IntegrationRuntime, resume: dict[str, Any] | None = None
    ) -> None:
        """`resume` is an earlier one's `position`."""
        self.has_begun = False
        self._prepared = prepared
        self._runtime = runtime
        self._resume = resume
        self._batches: Any = None
        self._loop: LoaderPass | None = None
        #: A batch that Lightning holds and has not begun.
        self._ahead: Share | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "_prepared":
            raise AttributeError(name)
        return getattr(self._prepared, name)

    def __len__(self) -> int:
        return len(self._prepared)

    def __iter__(self) -> Iterator[Any]:
        self.close()
        self.has_begun = True
        resume, self._resume = self._resume, None
        if resume is None:
            self._batches = iter(self._prepared)
        elif resume["pass"] is None:
            self._prepared.restore(resume["loader"])
            randomness.set_states(resume["random"])
            self._batches = iter(self._prepared)
        else:
            self._batches = self._prepared.resume_from(LoaderPosition.from_dict(resume["pass"]))
            randomness.set_states(resume["random"])
            self._prepared.diverge_from_main(resume["pass"]["batches"])
        return self._follow(self._batches)

    def next_again(self) -> Any:
        """After the pass has been set back, a batch that Lightning has had already."""
        return next(self._batches)

    def close(self) -> None:
        """At the same point on all ranks, since the end of a pass may be a collective."""
        batches, self._batches, self._loop, self._ahead = self._batches, None, None, None
        if batches is not None:
            batches.close()

    def position(self, is_over: bool) -> dict[str, Any]:
        """`is_over`: Lightning wants no more of this pass."""
        loop, place = self._loop, None
        if loop is not None and not is_over:
            held = (0, 0) if self._ahead is None else (1, self._ahead.total)
            place = loop.start.as_dict() | {"batches": loop.batches - held[0], "samples": loop.samples - held[1]}
        return {"pass": place, "loader": self._prepared.capture(), "random": randomness.get_states()}

    def _follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        is_read_ahead = length_of(self._prepared) is None
        for batch in batches:
            loop = self._loop = self._runtime.loop_tracker.open[-1]
            if not is_read_ahead:
                yield batch
                continue
            share = loop.share
            loop.share, self._ahead = self._ahead or share, share
            yield batch
            if share is not None and share.is_last:
                loop.share, self._ahead = share, None
                return
