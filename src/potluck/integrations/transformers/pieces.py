"""Micro-batches for Trainer. Each piece is collated apart, since a collator may give a sample several rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from potluck.data.shares import Share, cut, span

#: A batch holds its pieces under this key, beside its own fields, from which Trainer counts tokens.
_KEY = "potluck_pieces"


@dataclass(frozen=True)
class CollateInPieces:
    collate: Callable[[list[Any]], Mapping[str, Any]]
    count: int

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        sizes = [size for size in cut(len(samples), (1.0,) * self.count) if size]
        return {**self.collate(samples), _KEY: [self.collate(samples[span(sizes, n)]) for n in range(len(sizes))]}


def pieces_of(batch: Any) -> list[Any]:
    return batch[_KEY] if isinstance(batch, dict) and _KEY in batch else [batch]


def weighted_pieces(
    batch: Any, share: Share | None, count: int, count_labels: Callable[[Any], Any]
) -> Iterator[tuple[Any, float, bool]]:
    """Each piece, its part of this rank's loss, and whether it is the last. All ranks get equally many.

    `count_labels` gives None for a model that takes its own mean.
    """
    pieces = pieces_of(batch)
    if pieces[0] is batch or share is None:
        yield batch, 1.0, True
        return
    weights: list[int] = [size for size in cut(max(share.size, 1), (1.0,) * count) if size]
    counted = ((piece, count_labels(piece)) for piece in pieces)
    if any(labels := [_labels_in(piece) if number is None else int(number) for piece, number in counted]):
        weights = labels
    turns = min(count, max(share.sizes))
    for number in range(turns):
        part = weights[number] / sum(weights) if number < len(pieces) else 0.0
        yield pieces[number] if number < len(pieces) else dict(pieces[0]), part, number == turns - 1


def _labels_in(piece: Mapping[str, Any]) -> int:
    labels = piece.get("labels")
    return int(labels.ne(-100).sum()) if hasattr(labels, "ne") and labels is not None else 0
