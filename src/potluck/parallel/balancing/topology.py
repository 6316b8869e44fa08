"""Who is in the run: each rank's machine and device."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from potluck.config.process_info import ProcessInfo
from potluck.distributed.communicator import Communicator
from potluck.hardware.devices import name_of
from potluck.hardware.headroom import Headroom
from potluck.utils.text import printable


@dataclass(frozen=True)
class Topology:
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
    #: Each device's part of a split model's memory; and whether the user has set those.
    model_parts: tuple[float, ...] = ()
    are_shares_given: bool = False
    #: The part of its speed at which each device is rehearsed.
    throttles: tuple[float, ...] = ()

    def describe(self, rank: int) -> str:
        return f"rank {rank} ({self.devices[rank]} on {self.names[rank]})"


def parts_by_memory(capacities: Sequence[int | None]) -> list[float]:
    largest = max((capacity for capacity in capacities if capacity), default=1)
    # A CPU without a cap counts as roomy.
    parts = [float(capacity or max(largest, 1 << 33)) for capacity in capacities]
    return [1.0] * len(parts) if max(parts) < 1.2 * min(parts) else parts


def gather_topology(
    info: ProcessInfo, device: torch.device, headroom: Headroom, comm: Communicator, has_equal_shares: bool = False
) -> Topology:
    """`has_equal_shares`: unless the user has set others."""
    mine = [info.machine or socket.gethostname(), name_of(device), info.speed, headroom.capacity, info.local_rank]
    reports = comm.all_gather_json("potluck.Run()'s roll", [*mine, headroom.room(), info.shares])
    names, devices, speeds, capacities, local_ranks, rooms, (shares, *_) = zip(*reports, strict=True)
    is_pool = bool(info.machine)
    # Over a rehearsed link, each rank stands for a machine.
    each_alone = info.pool_port is not None and not is_pool
    starts = [rank for rank, local in enumerate(local_ranks) if rank == 0 or local == 0 or each_alone]
    look_alike = not is_pool and len(set(zip(devices, speeds, strict=True))) == 1
    parts, is_fixed = tuple(shares or parts_by_memory(capacities)), has_equal_shares and shares is None
    return Topology(
        names=[printable(name, 64) for name in names],
        devices=[printable(name, 64) for name in devices],
        machines=[range(start, end) for start, end in zip(starts, [*starts[1:], comm.size], strict=True)],
        first_shares=(1.0,) * comm.size if is_fixed else parts,
        rooms=list(rooms),
        is_pool=is_pool,
        look_alike=look_alike,
        # Timing like cards under NCCL would stall them for nothing.
        follows_speed=shares is None
        and comm.size > 1
        and not (is_fixed or (look_alike and comm.device_group is not None)),
        model_parts=parts,
        are_shares_given=shares is not None,
        throttles=speeds,
    )
