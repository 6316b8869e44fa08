"""What a trace of one step holds.

The batch has a prime number of samples, so a size that it divides grows with the batch. One trace serves all batches.
"""

from dataclasses import dataclass

BATCH = 10007
FOREVER = 1 << 30


def at_batch(amount: int, samples: int) -> int:
    if amount and amount % BATCH == 0:
        return at_batch(amount // BATCH, samples) * samples
    return amount


@dataclass(slots=True)
class TensorLifetime:
    size: int
    #: In operations.
    born: int
    #: The unit of a split model that makes it; None if every rank does.
    unit: str | None
    died: int = FOREVER
    #: The name of the parameter whose gradient it ends up as.
    gradient_of: str | None = None
    #: It is autocast's copy of a weight.
    is_cast: bool = False


@dataclass(frozen=True, slots=True)
class Operation:
    flops: int
    #: The bytes of each tensor that it reads or writes.
    traffic: tuple[int, ...]
    unit: str | None


@dataclass(frozen=True)
class Trace:
    lives: list[TensorLifetime]
    operations: list[Operation]
    #: How many of the operations come before backward.
    turn: int
    #: The bytes of each unit's output.
    outputs: dict[str, int]
