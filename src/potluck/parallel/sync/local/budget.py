"""Spreads the bits that the link has for a round over the stacks, and so picks each one's codec."""

import math
from collections.abc import Sequence

from potluck.parallel.sync.codec import DeltaCodec
from potluck.parallel.sync.local.codecs import DENSE_BITS, Dense, LowRank, Sparse, Whole
from potluck.parallel.sync.local.stacks import WeightStack

_MOST_BITS = 8.0
#: A stack this small goes without loss when there is room.
_FEW_VALUES = 1 << 16
#: A CPU's round is held to this rank for each of its steps, but never below that rank or those bits.
_CPU_RANK_A_STEP, _CPU_RANK, _CPU_BITS = 5, 32, 2e6


class Budget:
    """With room for it every value is sent. Otherwise all matrices get the same rank, which favours the small ones."""

    def __init__(self, stacks: Sequence[WeightStack]) -> None:
        self.values = sum(stack.shape.numel() for stack in stacks)
        self._vector_bits = sum(DENSE_BITS * stack.shape.numel() for stack in stacks if stack.kind == "vectors")
        self._bits_a_rank = sum(_of_rank(s, 2, 0).encoded_bits(s.shape) / 2 for s in stacks if s.kind != "vectors")

    def bits_for(self, rank: float) -> float:
        """For all stacks at that rank, or for every value if that is less."""
        return min(self._vector_bits + rank * self._bits_a_rank, DENSE_BITS * self.values)

    def most_cpu_bits(self, steps: float) -> float:
        """For a round of `steps`. On a CPU, each byte that is sent takes time from them."""
        return max(self.bits_for(max(_CPU_RANK_A_STEP * steps, _CPU_RANK)), _CPU_BITS)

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
