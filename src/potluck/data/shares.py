"""How a global batch is cut among the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache


@lru_cache(maxsize=1024)
def cut(size: int, proportions: tuple[float, ...]) -> tuple[int, ...]:
    """Whole sizes that add up to `size`, each within one sample of its proportion."""
    total = sum(proportions)
    exact = [size * proportion / total for proportion in proportions]
    sizes = [int(part) for part in exact]
    by_remainder = sorted(range(len(sizes)), key=lambda rank: sizes[rank] - exact[rank])
    for rank in by_remainder[: size - sum(sizes)]:
        sizes[rank] += 1
    return tuple(sizes)


@dataclass
class Proportions:
    """Each rank's part of the batches that are cut from now on. All ranks change it at the same step."""

    current: tuple[float, ...]


def span(sizes: Sequence[int], rank: int) -> slice:
    """A rank's part of the batch. An empty part is replaced by a filler: the batch's first sample."""
    start = sum(sizes[:rank])
    return slice(start, start + sizes[rank]) if sizes[rank] else slice(0, 1)


@dataclass(eq=False, slots=True)
class Share:
    """One batch, as the loop on this rank sees it."""

    sizes: tuple[int, ...]
    rank: int
    #: The loader has no further batch in this pass.
    is_last: bool = False
    #: What the global batch is made of: its indices, or a stream's digest.
    identity: object = None
    #: Under micro-batches: whether this is its batch's first piece, and its last.
    begins_batch: bool = True
    ends_batch: bool = True
    #: On XLA: the copies that follow the samples, to keep the batch's shape.
    padding: int = 0
    #: Under micro-batches: the share that this is a piece of.
    whole: "Share | None" = None

    @property
    def size(self) -> int:
        """The samples that count on this rank: none for a filler."""
        return self.sizes[self.rank]

    @property
    def total(self) -> int:
        return sum(self.sizes)

    @property
    def fraction(self) -> float:
        """A piece's part of this rank's samples."""
        return 1.0 if self.whole is None else self.size / max(self.whole.size, 1)

    @property
    def part(self) -> float:
        """What this rank's mean counts for, of 1."""
        return self.size / self.total
