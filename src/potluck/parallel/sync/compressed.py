"""Compressed sync: each rank sends its shrunken gradient to all, and waits for the link once a step.

Nothing leaves before backward has ended, because error feedback needs the whole gradient's norm. In a pool it then goes
in a fixed number of messages that say what they hold, so the link works while the rest is being shrunk.
"""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from potluck.distributed.work import GatherWork
from potluck.hardware.transfer import move_together
from potluck.parallel.batchnorm import average_statistics
from potluck.parallel.parameters import ParameterRegistry
from potluck.parallel.sync import gradient_encoder
from potluck.parallel.sync.base import Gradients, StepInfo, SyncContext, SyncMethod
from potluck.utils import wire

_BYTES_PER_MESSAGE, _MOST_MESSAGES = 100_000, 16


class CompressedSync(SyncMethod):
    name = "compressed"

    def __init__(self, context: SyncContext) -> None:
        super().__init__(context)
        self._slots: dict[int, _CompressedSum] = {}

    @classmethod
    def bytes_per_step(cls, registry: ParameterRegistry) -> int:
        return gradient_encoder.compressed_bytes(registry.parameters, registry.embeddings)

    @classmethod
    def device_bytes(cls, trained: Sequence[Tensor], embeddings: Collection[int], ranks: int) -> int:
        residuals = sum(gradient_encoder.residual_bytes(p) for key, p in enumerate(trained) if key not in embeddings)
        # This rank's message and everyone's, each as bytes and as tensors.
        return residuals + 2 * (1 + ranks) * gradient_encoder.compressed_bytes(trained, embeddings)

    def after_backward(self, step: StepInfo) -> Gradients:
        if step.slot not in self._slots:
            self._slots[step.slot] = _CompressedSum(self.context)
        return self._slots[step.slot].finish(step.weight)


class _CompressedSum:
    """Sums the gradients of one `run.backward` in the loop, step after step."""

    def __init__(self, context: SyncContext) -> None:
        comm, parameters, embeddings = context.comm, context.registry.parameters, context.registry.embeddings
        self._comm = comm
        self._parameters = parameters
        self._device = parameters[0].device if parameters else torch.device("cpu")
        self._embeddings = embeddings
        self._norms = context.norms
        self._is_scaled = context.is_scaled
        self._encoder = gradient_encoder.GradientEncoder()
        size = gradient_encoder.compressed_bytes(parameters, embeddings)
        self._count = max(1, min(_MOST_MESSAGES, size // _BYTES_PER_MESSAGE)) if comm.gathers_any_size else 1
        self._room = max(size, 1) / self._count

    def finish(self, weight: float) -> dict[int, Tensor]:
        """The summed gradients. Each rank's own are taken out of `p.grad`."""
        with torch.autocast(self._device.type, enabled=False):
            return self._sum(weight)

    def _sum(self, weight: float) -> dict[int, Tensor]:
        spent = {key: p.grad.detach() for key, p in enumerate(self._parameters) if p.grad is not None}
        for key in spent:
            self._parameters[key].grad = None
        # They travel with the gradients, and are averaged.
        statistics = self._norms.running_statistics(only_training=True)
        works = self._send(spent, closing=[weight, statistics])
        # The order is the same on every rank, and so are the sums.
        pieces: dict[int, list[gradient_encoder.Piece]] = {}
        for message_work in works:
            everyone = move_together([wire.decode(raw) for raw in message_work.wait()], self._device)
            for theirs, _ in everyone:
                for key, piece in theirs.items():
                    pieces.setdefault(key, []).append(piece)
        average_statistics(statistics, *zip(*(closing for _, closing in everyone), strict=True))
        with self._comm.stats.spent_coding():
            if any(piece is None for parts in pieces.values() for piece in parts):
                if self._is_scaled:
                    return {key: torch.full_like(self._parameters[key], math.nan) for key in pieces}
                # One rank's fault must not spoil the others' weights.
                pieces = {key: [piece for piece in parts if piece is not None] for key, parts in pieces.items()}
                pieces = {key: parts for key, parts in pieces.items() if parts}
            return {
                key: gradient_encoder.decode(parts, self._parameters[key], spent.get(key))
                for key, parts in pieces.items()
            }

    def _send(self, gradients: dict[int, Tensor], closing: object) -> list[GatherWork]:
        """Each message leaves while the next is made. In place of gradients that are not finite go their keys."""
        batches: list[list[int]] = [[] for _ in range(self._count)]
        filled = 0
        for key in gradients:
            batches[min(int(filled / self._room), self._count - 1)].append(key)
            filled += gradient_encoder.piece_bytes(self._parameters[key], key in self._embeddings)
        with self._comm.stats.spent_coding():
            is_finite = self._encoder.begin(gradients.values())
        works = []
        for keys in batches:
            with self._comm.stats.spent_coding():
                pieces = {
                    key: self._encoder.encode(key, gradients[key], key in self._embeddings) if is_finite else None
                    for key in keys
                }
                message = wire.encode(move_together([pieces, closing if keys is batches[-1] else None], "cpu"))
            works.append(self._comm.all_gather_bytes_async(message))
        return works
