"""Times the link between the ranks."""

import time
from typing import NamedTuple

import torch

from potluck.distributed import p2p
from potluck.distributed.communicator import Group
from potluck.hardware.memory import on_the_host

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


def probe_link(group: Group, largest: int) -> LinkSpeed:
    """The same answer on every rank. It sends no message larger than `largest`, give or take."""
    group.meet(_LABEL)
    short = min((_time_swap(group, 1) for _ in range(2)), key=max)
    # Beyond two ranks, a message may pass through the host.
    delay = min(short) / 2 * min(group.size - 1, 2)
    size = first = _FIRST_BYTES // (group.size - 1)
    while True:
        seconds = max(max(_time_swap(group, size)) - max(short), 1e-5)
        # Only the longest counts, since a link may let a short burst through at any speed.
        if size >= min(largest, _MOST_BYTES) or seconds >= _ENOUGH_SECONDS * (1 if size > first else 6):
            return LinkSpeed(delay, size / seconds / (group.size - 1))
        size = min(int(size * min(max(1.25 * _ENOUGH_SECONDS / seconds, 2), 16)), max(largest, 2 * size), _MOST_BYTES)


def _time_swap(group: Group, size: int) -> list[float]:
    """Each rank's seconds, while the host swaps a message with every other and all hear that it has arrived.

    That is a round trip from the sender, so the longest shows the slower direction, whoever started first.
    """
    peers = [0] if group.rank else range(1, group.size)
    with on_the_host():
        mine, *theirs = (torch.zeros(size, dtype=torch.uint8, device="cpu") for _ in range(1 + len(peers)))
    started = time.perf_counter()
    receipts = [p2p.receive(group, room, peer) for room, peer in zip(theirs, peers, strict=True)]
    for pending in [p2p.send(group, mine, peer) for peer in peers] + receipts:
        pending.wait()
    group.meet(_LABEL)
    return group.meet_json(_LABEL, time.perf_counter() - started)
