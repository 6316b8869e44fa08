"""Compressed sync: each rank sends its shrunken gradient to all, in a single round."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from potluck import wire
from potluck.group import Group, Meeting
from potluck.strategies import codec


class CompressedSync:
    """Sums the gradients of one `run.backward` in the loop, step after step."""

    def __init__(
        self, group: Group, parameters: list[Tensor], embeddings: set[int], statistics: Callable[[], list[Tensor]]
    ) -> None:
        """`statistics` gives BatchNorm's running ones, which travel along and are averaged."""
        self._group = group
        self._parameters = parameters
        self._embeddings = embeddings
        self._statistics = statistics
        self._encoder = codec.Encoder()
        self._room = 0

    def begin(self, meeting: Meeting, overlap: bool) -> None:
        pass

    def gradient_ready(self, key: int) -> None:
        pass

    def finish(self, weight: float) -> dict[int, Tensor]:
        """The summed gradients. Each rank's own are taken out of `p.grad`."""
        gradients = {key: p.grad.detach() for key, p in enumerate(self._parameters) if p.grad is not None}
        for key in gradients:
            self._parameters[key].grad = None
        pieces = self._encoder.encode(gradients, self._embeddings)
        # In place of a gradient that is not finite, a rank sends the keys alone.
        message = wire.encode([weight, list(gradients) if pieces is None else pieces, self._statistics()])
        del gradients
        raws = self._group.all_gather(message, self._room)
        # All messages must be padded to one size. Too little room costs a second round; too much, bytes.
        self._room = max(int(1.02 * max(map(len, raws))), int(0.98 * self._room))
        weights, everyone, statistics = zip(*map(wire.decode, raws), strict=True)
        self._average(weights, statistics)
        keys = sorted({key for theirs in everyone for key in theirs})
        if any(isinstance(theirs, list) for theirs in everyone):
            return {key: torch.full_like(self._parameters[key], math.nan) for key in keys}
        return {
            key: codec.decode([theirs[key] for theirs in everyone if key in theirs], self._parameters[key])
            for key in keys
        }

    def _average(self, weights: tuple[float, ...], statistics: tuple[list[Tensor], ...]) -> None:
        if total := sum(weights):
            for mine, *everyones in zip(self._statistics(), *statistics, strict=True):
                mean = sum(weight / total * theirs for weight, theirs in zip(weights, everyones, strict=True))
                mine.data.copy_(torch.as_tensor(mean))
