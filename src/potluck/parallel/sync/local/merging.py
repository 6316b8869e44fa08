"""The arithmetic of one stack's turn. Each function gives what this rank must add to its own weights.

A member sends q, a shrunken form of its own weights less the agreed ones. All ranks add the same merged change g to
the agreed weights, and each adds g - q to its own, which keeps what it has not sent and what it has done since.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from potluck.hardware.transfer import move_together
from potluck.parallel.sync.codec import DeltaCodec, Payload
from potluck.parallel.sync.local.codecs import CODECS
from potluck.parallel.sync.local.stacks import WeightStack
from potluck.utils.errors import PotluckError

#: Above this, a merge overshoots too far in directions on which the ranks agree.
_MOST_RATE = 1.5


def merge_factors(samples: Sequence[float], is_adaptive: bool) -> list[float]:
    """What each rank's change counts for.

    Under SGD that is its part of the samples. Adam divides by the gradient's noise, which on a part w of the batch is
    larger by 1 / sqrt(w); so a rank's step is too short by sqrt(w), and its factor is w / sqrt(w).
    """
    total = math.fsum(samples)
    parts = [count / total if total else 1 / len(samples) for count in samples]
    if not is_adaptive:
        return parts
    roots = list(map(math.sqrt, parts))
    return [root * min(1.0, _MOST_RATE / math.fsum(roots)) for root in roots]


class Change(NamedTuple):
    """As it travels: plain values, and tensors on the CPU."""

    codec: str
    settings: Sequence[Any]
    payload: Payload

    def decode(self, stack: WeightStack, scale: float) -> Tensor:
        codec: DeltaCodec = CODECS[self.codec](*self.settings)
        values = codec.decode(move_together(self.payload, stack.agreed.device), stack.agreed, scale)
        if values.shape != stack.shape:
            raise PotluckError("the ranks train different parameters. Call run.prepare alike on all of them.")
        return values


def encode(values: Tensor, codec: Any) -> Change:
    return Change(type(codec).__name__, list(codec), move_together(codec.encode(values), "cpu"))


class Reply(NamedTuple):
    """The host's answer. The merged change is `factor * change + own_factor * what the member sent`."""

    change: Change
    factor: float
    own_factor: float


def answer(
    stack: WeightStack, codec: DeltaCodec, members: list[Change], samples: list[float], is_whole: bool = False
) -> tuple[Reply, Tensor]:
    """On the host, whose samples come first. With `is_whole`, the reply alone always gives the merged change."""
    own, *theirs = merge_factors(samples, stack.is_adaptive)
    if len(members) == 1 and not is_whole:
        # One member knows the rest of the sum, so the whole answer is spent on the host's change.
        mine = encode(stack.change(), codec)
        return Reply(mine, own, theirs[0]), _merge(stack, mine, own, members[0], theirs[0])
    # What the answer cannot hold stays in the host's weights, divided by its factor, which must not be too small.
    own = max(own, math.fsum([own, *theirs]) / len(samples) / 4)
    received = members[0].decode(stack, theirs[0] / own)
    for change, factor in zip(members[1:], theirs[1:], strict=True):
        received.add_(change.decode(stack, factor / own))
    merged = encode(stack.change().add_(received), codec)
    total = merged.decode(stack, own)
    stack.agreed.add_(total)
    return Reply(merged, own, 0.0), received.add_(total, alpha=1 - 1 / own)


def accept(stack: WeightStack, sent: Change, reply: Reply) -> Tensor:
    """On a member."""
    return _merge(stack, sent, reply.own_factor, reply.change, reply.factor)


def _merge(stack: WeightStack, mine: Change, my_factor: float, theirs: Change, their_factor: float) -> Tensor:
    # Multiplied and added apart: a fused operation rounds differently on different devices.
    total, own = theirs.decode(stack, their_factor), mine.decode(stack, my_factor or 1.0)
    if my_factor:
        total.add_(own)
    stack.agreed.add_(total)
    return total.sub_(own, alpha=1 / (my_factor or 1.0))
