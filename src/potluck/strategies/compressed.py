"""Compressed sync: each rank sends its shrunken gradient to all, and waits for the link once a step.

In a pool, a gradient is shrunk and sent as soon as backward has made it. It goes in a fixed number of parcels that say
what they hold, so the ranks need not agree on which gradients are ready when.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from potluck import wire
from potluck.group import Group, Meeting, Parcel
from potluck.strategies import codec

_BYTES_A_PARCEL, _MOST_PARCELS = 100_000, 16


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
        size = codec.compressed_bytes(parameters, embeddings)
        self._count = max(1, min(_MOST_PARCELS, size // _BYTES_A_PARCEL)) if group.posts_any_size else 1
        self._room = size / self._count
        #: Gradients that came in several parts, as under reentrant checkpointing. They wait for the end.
        self._unsteady: set[int] = set()
        self._meeting: Meeting | None = None
        self._overlaps = False
        self._ready: dict[int, int] = {}
        self._sent: dict[int, Tensor] = {}
        self._parcels: list[Parcel] = []

    def begin(self, meeting: Meeting, overlap: bool) -> None:
        self._meeting, self._overlaps = meeting, overlap
        self._ready, self._sent, self._parcels = {}, {}, []

    def gradient_ready(self, key: int) -> None:
        assert self._meeting is not None
        if key in self._sent:
            self._unsteady.add(key)
        if self._overlaps and key not in self._unsteady:
            self._ready[key] = self._size_of(key)
            # Nothing without a card may be sent until the ranks are known to be in the same call.
            if self._has_full_parcel() and self._meeting.done():
                self._meeting.wait()
                self._send()

    def finish(self, weight: float) -> dict[int, Tensor]:
        """The summed gradients. Each rank's own are taken out of `p.grad`."""
        self._ready = {}
        for key in reversed(range(len(self._parameters))):
            if self._parameters[key].grad is not None:
                self._ready[key] = self._size_of(key)
                if self._has_full_parcel():
                    self._send()
        while len(self._parcels) < self._count - 1:
            self._send()
        self._send([weight, self._statistics()])

        # The order is the same on every rank, and so are the sums.
        pieces: dict[int, list[codec.Piece]] = {}
        for parcel in self._parcels:
            everyone = [wire.decode(raw) for raw in parcel.wait()]
            for theirs, _ in everyone:
                for key, piece in theirs.items():
                    pieces.setdefault(key, []).append(piece)
        self._parcels, spent, self._sent = [], self._sent, {}
        average_statistics(self._statistics(), *zip(*(closing for _, closing in everyone), strict=True))
        with self._group.usage.spent_coding():
            if any(piece is None for parts in pieces.values() for piece in parts):
                return {key: torch.full_like(self._parameters[key], math.nan) for key in pieces}
            return {key: codec.decode(parts, self._parameters[key], spent.get(key)) for key, parts in pieces.items()}

    def _size_of(self, key: int) -> int:
        return codec.piece_bytes(self._parameters[key], key in self._embeddings)

    def _has_full_parcel(self) -> bool:
        return len(self._parcels) < self._count - 1 and sum(self._ready.values()) >= self._room

    def _send(self, closing: object = None) -> None:
        pieces: dict[int, codec.Piece | None] = {}
        with self._group.usage.spent_coding():
            for key in self._ready:
                parameter = self._parameters[key]
                if parameter.grad is not None:
                    gradient, parameter.grad = parameter.grad.detach(), None
                    pieces[key] = self._encoder.encode(key, gradient, key in self._embeddings, key in self._sent)
                    self._sent[key] = gradient
            message = wire.encode([pieces, closing])
        self._ready = {}
        self._parcels.append(self._group.post(message))


def average_statistics(own: list[Tensor], weights: Sequence[float], everyones: Sequence[list[Tensor]]) -> None:
    if total := sum(weights):
        for mine, *theirs in zip(own, *everyones, strict=True):
            mean = sum(weight / total * values for weight, values in zip(weights, theirs, strict=True))
            mine.data.copy_(torch.as_tensor(mean))
