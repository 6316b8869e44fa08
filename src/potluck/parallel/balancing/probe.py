"""Times the link between the ranks."""

import time
from typing import NamedTuple

import torch

from potluck.distributed import p2p
from potluck.distributed.communicator import Communicator
from potluck.hardware.memory import in_cpu_memory

_LABEL = "measuring the link"
_FIRST_BYTES, _MOST_BYTES, _ENOUGH_SECONDS = 1 << 16, 1 << 24, 0.2


class LinkSpeed(NamedTuple):
    #: Seconds in which every rank gets a short message from every other: half a round trip between two.
    delay: float
    #: The size of message that every rank can get to every other in a second.
    rate: float

    def seconds_for(self, size: float) -> float:
        return self.delay + size / self.rate

    def star_rate(self, ranks: int) -> float:
        """Between the host and each other rank, when the host need not pass on everyone's message."""
        return self.rate * (ranks - 1)


def probe_link(comm: Communicator, largest: int) -> LinkSpeed:
    """The same answer on every rank. It sends no message larger than `largest`, give or take."""
    comm.all_gather_bytes(_LABEL)
    size = first = _FIRST_BYTES // (comm.size - 1)
    *shorts, long = _time_swaps(comm, 1, 1, size)
    short = min(shorts, key=max)
    # Beyond two ranks, a message may pass through the host.
    delay = min(short) / 2 * min(comm.size - 1, 2)
    while True:
        seconds = max(max(long) - max(short), 1e-5)
        # Only the longest counts, since a link may let a short burst through at any speed.
        if size >= min(largest, _MOST_BYTES) or seconds >= _ENOUGH_SECONDS * (1 if size > first else 6):
            return LinkSpeed(delay, size / seconds / (comm.size - 1))
        size = min(int(size * min(max(1.25 * _ENOUGH_SECONDS / seconds, 2), 16)), max(largest, 2 * size), _MOST_BYTES)
        (long,) = _time_swaps(comm, size)


def _time_swaps(comm: Communicator, *sizes: int) -> list[tuple[float, ...]]:
    """For each size, every rank's seconds."""
    return list(zip(*comm.all_gather_json(_LABEL, [_time_swap(comm, size) for size in sizes]), strict=True))


def _time_swap(comm: Communicator, size: int) -> float:
    """This rank's seconds, while the host swaps a message with every other and all hear that it has arrived.

    That is a round trip from the sender, so the ranks' longest shows the slower direction, whoever started first.
    """
    peers = [0] if comm.rank else range(1, comm.size)
    with in_cpu_memory():
        mine, *theirs = (torch.zeros(size, dtype=torch.uint8, device="cpu") for _ in range(1 + len(peers)))
    started = time.perf_counter()
    receipts = [p2p.receive(comm, room, peer) for room, peer in zip(theirs, peers, strict=True)]
    for work in [p2p.send(comm, mine, peer) for peer in peers] + receipts:
        work.wait()
    comm.all_gather_bytes(_LABEL)
    return time.perf_counter() - started
