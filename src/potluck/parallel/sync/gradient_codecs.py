"""The codecs of `compressed` sync. Each is a `GradientCodec`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from potluck.parallel.sync.codec import GradientCodec, Payload

RANK = 32


class Bfloat16:
    """Every value. Complex ones stay as they are."""

    def encoded_bits(self, shape: torch.Size) -> float:
        return 16 * shape.numel()

    def encode(self, values: Tensor) -> Payload:
        return [values if values.is_complex() else values.bfloat16()]

    @staticmethod
    def add_decoded(payload: Payload, out: Tensor) -> None:
        out.add_(payload[0])


class SparseBfloat16(Bfloat16):
    """A sparse tensor's indices and values. Its shape gives only an upper bound for its size."""

    def encode(self, values: Tensor) -> Payload:
        values = values.coalesce()
        return [values.indices(), values.values().bfloat16()]

    @staticmethod
    def add_decoded(payload: Payload, out: Tensor) -> None:
        out.index_put_(tuple(payload[0]), payload[1].to(out.dtype), accumulate=True)


@dataclass(frozen=True)
class Int8Rows:
    """Each row has its own scale, since Adam makes a rare word's or label's small gradient count in full."""

    #: The rows to send. By default, all.
    rows: Tensor | None = None

    def encoded_bits(self, shape: torch.Size) -> float:
        return 8 * (shape[0] if self.rows is None else len(self.rows)) * math.prod(shape[1:])

    def encode(self, values: Tensor) -> Payload:
        rows = torch.arange(len(values), device=values.device) if self.rows is None else self.rows
        levels, steps = _quantised((values if self.rows is None else values[rows]).flatten(1).float().T)
        return [rows.int(), levels.T, steps]

    @staticmethod
    def add_decoded(payload: Payload, out: Tensor) -> None:
        rows, levels, steps = payload
        out.view(len(out), -1).index_add_(0, rows, (levels * steps[:, None]).to(out.dtype))


@dataclass
class Int8Factors:
    """Two thin factors, by power iteration. It starts from the last step's right factor, so each matrix has its own."""

    generator: torch.Generator | None = None
    basis: Tensor | None = None

    def encoded_bits(self, shape: torch.Size) -> float:
        return 8 * RANK * (shape[0] + math.prod(shape[1:]))

    def encode(self, values: Tensor) -> Payload:
        if self.basis is None:
            start = torch.randn(values.shape[1], RANK, generator=self.generator, dtype=torch.float32, device="cpu")
            self.basis = start.to(values.device)
        right = self.basis
        for _ in range(2):
            left = _orthonormal(values @ _unit_columns(right))
            right = (left.T @ values).T
        self.basis = torch.where(right.any(), right, self.basis)
        (left, left_steps), (right, right_steps) = _quantised(left), _quantised(right)
        return [left, right, left_steps * right_steps]

    @staticmethod
    def add_decoded(payload: Payload, out: Tensor, scale: float = 1.0) -> None:
        out.view(len(out), -1).addmm_(*_multipliers([payload], out), alpha=scale)

    @staticmethod
    def write_sum(payloads: Sequence[Payload], out: Tensor) -> None:
        """The factors go side by side, so that one product makes the sum."""
        torch.mm(*_multipliers(payloads, out), out=out.view(len(out), -1))


#: By the name that travels with a payload.
CODECS: dict[str, type[GradientCodec]] = {
    codec.__name__: codec for codec in (Bfloat16, SparseBfloat16, Int8Rows, Int8Factors)
}


def _multipliers(payloads: Sequence[Payload], like: Tensor) -> tuple[Tensor, Tensor]:
    left = torch.cat([left * steps for left, _, steps in payloads], dim=1)
    return left.to(like), torch.cat([right for _, right, _ in payloads], dim=1).to(like).T


def _orthonormal(matrix: Tensor) -> Tensor:
    has_qr = matrix.device.type not in ("mps", "xla")
    left: Tensor = torch.linalg.qr(matrix if has_qr else matrix.cpu()).Q
    return left.to(matrix.device)


def _unit_columns(matrix: Tensor) -> Tensor:
    return matrix / matrix.abs().amax(dim=0).clamp_min(1e-30)


def _quantised(matrix: Tensor) -> tuple[Tensor, Tensor]:
    steps = matrix.abs().amax(dim=0).clamp_min(1e-30) / 127
    return (matrix / steps).round().to(torch.int8), steps
