"""What a codec does: it shrinks a tensor for the link, and expands it again.

A codec only codes. When to send, and what to do with the part that was lost (error feedback), is the sync method's job.
A payload stays on its device, so that the method can copy many to the CPU at once.
"""

from typing import Protocol

import torch
from torch import Tensor

Payload = list[Tensor]


class Codec(Protocol):
    def encoded_bits(self, shape: torch.Size) -> float:
        """About what the payload costs on the link."""

    def encode(self, values: Tensor) -> Payload: ...


class GradientCodec(Codec, Protocol):
    """For `compressed` sync, which sums every rank's payload into one gradient."""

    @staticmethod
    def add_decoded(payload: Payload, out: Tensor) -> None: ...


class DeltaCodec(Codec, Protocol):
    """For `local` sync. `encode` may spoil its values, and `decode` must give the same bits on every device."""

    def decode(self, payload: Payload, like: Tensor, scale: float) -> Tensor:
        """A new tensor of `like`'s shape, in fp32 or better."""
