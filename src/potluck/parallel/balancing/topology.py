"""Who is in the run: each rank's machine and device."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from potluck.config.process_info import Place
from potluck.distributed.communicator import Group
from potluck.hardware.devices import name_of
from potluck.hardware.headroom import Headroom
from potluck.utils.errors import printable


@dataclass(frozen=True)
class Roster:
    names: list[str]
    devices: list[str]
    #: Each machine's ranks.
    machines: list[range]
    #: What to start with: the user's shares, or else ones that follow each device's memory.
    first_shares: tuple[float, ...]
    #: Each device's memory for tensors, in bytes.
    rooms: list[int]
    is_pool: bool
    look_alike: bool
    follows_speed: bool

    def describe(self, rank: int) -> str:
        return f"rank {rank} ({self.devices[rank]} on {self.names[rank]})"


def parts_by_memory(capacities: Sequence[int | None]) -> list[float]:
    largest = max((capacity for capacity in capacities if capacity), default=1)
    # A CPU without a cap counts as roomy.
    parts = [float(capacity or max(largest, 1 << 33)) for capacity in capacities]
    return [1.0] * len(parts) if max(parts) < 1.2 * min(parts) else parts


def call_the_roll(place: Place, device: torch.device, headroom: Headroom, group: Group) -> Roster:
    mine = [place.machine or socket.gethostname(), name_of(device), place.speed, headroom.capacity, place.local_rank]
    roll = group.meet_json("potluck.Run()'s roll", [*mine, headroom.room(), place.shares])
    names, devices, speeds, capacities, local_ranks, rooms, (shares, *_) = zip(*roll, strict=True)
    is_pool = bool(place.machine)
    # Over a rehearsed link, each rank stands for a machine.
    each_alone = place.pool_port is not None and not is_pool
    starts = [rank for rank, local in enumerate(local_ranks) if rank == 0 or local == 0 or each_alone]
    look_alike = not is_pool and len(set(zip(devices, speeds, strict=True))) == 1
    return Roster(
        names=[printable(name, 64) for name in names],
        devices=[printable(name, 64) for name in devices],
        machines=[range(start, end) for start, end in zip(starts, [*starts[1:], group.size], strict=True)],
        first_shares=tuple(shares or parts_by_memory(capacities)),
        rooms=list(rooms),
        is_pool=is_pool,
        look_alike=look_alike,
        # Timing like cards under NCCL would stall them for nothing.
        follows_speed=shares is None and group.size > 1 and not (look_alike and group.direct is not None),
    )
