"""One loop over a loader, and the position from which it can be resumed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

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
        """The keys are part of the checkpoint format."""
        return {
            "loader": self.loader,
            "at_open": self.at_open,
            "at_draw": self.at_draw,
            "first": self.first,
            "batches": self.batches,
            "samples": self.samples,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(*(stored[key] for key in ("loader", "at_open", "at_draw", "first", "batches", "samples")))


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
    had_filler: bool = False
    is_open: bool = True
    is_finished: bool = False
    #: Called if the loop ends early.
    abandon: Callable[[], None] | None = None
