"""Shrinks a stack of matrices, [count, rows, columns], to small integers and their step sizes.

Decoding gives the same bits on every device: products and sums of small integers are exact in any order and at any
matmul precision, and each is then multiplied once. The channel compresses the integers to about their entropy.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from potluck.parallel.sync.codec import Payload

#: What a value costs once compressed, if its step is the values' root mean square.
FACTOR_BITS = 2.3
#: Below this many bits a value, factors keep more of a change than rounding each value does.
DENSE_BITS = 3.0
#: 256 products of two int8 values stay below 2**24, which fp32 holds exactly.
MOST_RANK = 256
_TINY = 1e-30


class Whole(NamedTuple):
    def encoded_bits(self, shape: torch.Size) -> float:
        return 32.0 * shape.numel()

    def encode(self, values: Tensor) -> Payload:
        return [values]

    def decode(self, payload: Payload, like: Tensor, scale: float) -> Tensor:
        return payload[0] * scale


class Dense(NamedTuple):
    """Every value, rounded to a step of its row's own."""

    bits: float

    def encoded_bits(self, shape: torch.Size) -> float:
        return self.bits * shape.numel()

    def encode(self, values: Tensor) -> Payload:
        values, along = values.float(), -1 if values.shape[-1] >= 32 else -2
        # A normal variable that is rounded to a step s has an entropy of log2(4.13 / s).
        step = _root_mean_square(values, along) * (4.13 / 2 ** (self.bits - 0.25))
        step = torch.maximum(step, values.abs().amax(along, keepdim=True) / 126).clamp_min(_TINY).bfloat16()
        return [values.div_(step).round_().to(torch.int8), step]

    def decode(self, payload: Payload, like: Tensor, scale: float) -> Tensor:
        levels, step = payload
        return levels.float().mul_(step.float() * scale)


class LowRank(NamedTuple):
    """Each matrix's strongest directions, as two thin factors."""

    rank: int
    #: Picks the columns from which the search starts. It changes each time, so that no direction is missed for long.
    seed: int

    def encoded_bits(self, shape: torch.Size) -> float:
        return FACTOR_BITS * self.rank * shape[0] * (shape[1] + shape[2])

    def encode(self, values: Tensor) -> Payload:
        values, rows, stride = values.float(), values.shape[1], values.shape[2] // self.rank
        first = self.seed % (values.shape[2] - stride * (self.rank - 1))
        left = _orthonormal(values[:, :, first::stride][:, :, : self.rank])
        left = _orthonormal(values @ _unit_columns((left.mT @ values).mT))
        left = left.mul_(math.sqrt(rows)).round_().clamp_(-127, 127)
        # Least squares makes up for the rounding, and never leaves more than there was.
        whitening = _whitening(left, ridge=1e-3 * rows)
        right = whitening @ whitening.mT @ (left.mT @ values)
        # One step for all directions gives the strong ones more bits.
        sizes = _root_mean_square(right, -1)
        step = sizes.maximum(sizes.amax(1, keepdim=True) / 30).log().mean(1, keepdim=True).exp()
        step = torch.maximum(step, right.abs().amax((1, 2), keepdim=True) / 127).clamp_min(_TINY)
        return [left.to(torch.int8), right.div_(step).round_().to(torch.int8), step]

    def decode(self, payload: Payload, like: Tensor, scale: float) -> Tensor:
        left, right, step = payload
        return (left.float() @ right.float()).mul_(step * scale)


class Sparse(NamedTuple):
    """For an embedding: the rows that changed most, and factors for the rest, which change together in a tied one."""

    rows: int
    rank: int
    seed: int

    def encoded_bits(self, shape: torch.Size) -> float:
        # Most rows of the left factor are zeros, which cost next to nothing.
        factors = LowRank(self.rank, 0).encoded_bits(torch.Size([shape[0], shape[1] // 4, shape[2]]))
        return factors + shape[0] * self.rows * (DENSE_BITS * shape[2] + 32)

    def encode(self, values: Tensor) -> Payload:
        chosen = torch.linalg.vector_norm(values, dim=2).topk(self.rows).indices.sort().values
        places = chosen[:, :, None].expand(-1, -1, values.shape[2])
        rows = Dense(DENSE_BITS).encode(values.gather(1, places))
        gaps = chosen.diff(prepend=torch.zeros_like(chosen[:, :1])).int()
        return [gaps, *rows, *LowRank(self.rank, self.seed).encode(values.scatter_(1, places, 0.0))]

    def decode(self, payload: Payload, like: Tensor, scale: float) -> Tensor:
        places = payload[0].cumsum(1)[:, :, None].expand(-1, -1, like.shape[2])
        rest = LowRank(self.rank, self.seed).decode(payload[3:], like, scale)
        return rest.scatter_(1, places, Dense(DENSE_BITS).decode(payload[1:3], like, scale))


CODECS: dict[str, type] = {codec.__name__: codec for codec in (Whole, Dense, LowRank, Sparse)}


def _root_mean_square(values: Tensor, dim: int) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(values, dim=dim, keepdim=True)
    return norms / math.sqrt(values.shape[dim])


def _unit_columns(matrices: Tensor) -> Tensor:
    return torch.nn.functional.normalize(matrices, dim=1, eps=_TINY)


def _orthonormal(matrices: Tensor) -> Tensor:
    """By Cholesky, which unlike QR works on a whole stack at once and never waits for the device."""
    matrices = _unit_columns(matrices)
    return _unit_columns(matrices @ _whitening(matrices, ridge=1e-6))


def _whitening(matrices: Tensor, ridge: float) -> Tensor:
    """W such that the columns of `matrices @ W` are orthonormal."""
    # Apple's GPUs and TPUs have no float64.
    wide = (matrices.cpu() if matrices.device.type in ("mps", "xla") else matrices).double()
    identity = torch.eye(wide.shape[2], dtype=wide.dtype, device=wide.device)
    upper = torch.linalg.cholesky_ex(torch.baddbmm(identity, wide.mT, wide, beta=ridge), upper=True).L
    inverse: Tensor = torch.linalg.solve_triangular(upper, identity.expand_as(upper), upper=True)
    return inverse.float().to(matrices.device)
