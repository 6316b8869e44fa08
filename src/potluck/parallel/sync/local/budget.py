"""Spreads the bits that the link has for a round over the stacks, and so picks each one's codec."""

import math
from collections.abc import Sequence

from potluck.parallel.sync.codec import DeltaCodec
from potluck.parallel.sync.local.codecs import DENSE_BITS, Dense, LowRank, Sparse, Whole
from potluck.parallel.sync.local.stacks import WeightStack

_MOST_BITS = 8.0
#: A stack this small goes without loss when there is room.
_FEW_VALUES = 1 << 16


class Budget:
    """With room for it every value is sent. Otherwise all matrices get the same rank, which favours the small ones."""

    def __init__(self, stacks: Sequence[WeightStack]) -> None:
        self.values = sum(stack.shape.numel() for stack in stacks)
        self._vector_bits = sum(DENSE_BITS * stack.shape.numel() for stack in stacks if stack.kind == "vectors")
        self._bits_a_rank = sum(_of_rank(s, 2, 0).encoded_bits(s.shape) / 2 for s in stacks if s.kind != "vectors")

    def bits_for(self, rank: int) -> float:
        """For all stacks at that rank, or for every value if that is less."""
        return min(self._vector_bits + rank * self._bits_a_rank, DENSE_BITS * self.values)

    def codec_for(self, stack: WeightStack, bits: float, most_rank: int, turn: int) -> DeltaCodec:
        """`bits` is for all stacks together."""
        each = bits / self.values
        if each >= 32 and stack.shape.numel() <= _FEW_VALUES:
            return Whole()
        dense = Dense(min(max(each, DENSE_BITS), _MOST_BITS))
        if each >= DENSE_BITS or stack.kind == "vectors":
            return dense
        rank = max(1, round((bits - self._vector_bits) / self._bits_a_rank))
        if _of_rank(stack, rank, 0).encoded_bits(stack.shape) >= dense.encoded_bits(stack.shape):
            return dense
        return _of_rank(stack, min(rank, most_rank, *stack.shape[1:]), turn)


def _of_rank(stack: WeightStack, rank: int, seed: int) -> DeltaCodec:
    return Sparse(rank, math.ceil(rank / 2), seed) if stack.kind == "table" else LowRank(rank, seed)
