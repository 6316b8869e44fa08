"""Under `split`, the ranks of a lane each load their share. Random augmentation must not set them apart."""

import zlib
from typing import Any

import torch

from potluck.data import randomness
from potluck.distributed import p2p
from potluck.distributed.communicator import Group
from potluck.hardware.memory import on_the_host
from potluck.utils import tree, wire
from potluck.utils.errors import PotluckError

_COMPARED = (*tree.ARRAYS, str, bytes, int, float)


def align(batch: Any, group: Group, device: torch.device) -> Any:
    """The batch of the lane's first rank, whose generators are taken over too. Only what differs is sent."""
    first = group.lane * group.lane_width
    with on_the_host():
        values = [leaf for leaf in tree.leaves(batch) if isinstance(leaf, _COMPARED)]
        mine = [wire.encode(values), wire.encode(randomness.capture_rank(device))]
        checksums = group.meet_json("a split model's next batch", [zlib.crc32(part) for part in mine])
        taken = []
        for number, part in enumerate(mine):
            lane = range(first, first + group.lane_width)
            apart = [rank for rank in lane if checksums[rank][number] != checksums[first][number]]
            raw = p2p.tell(group, part, first, apart) if apart and group.rank in (first, *apart) else part
            taken.append(wire.decode(raw) if group.rank in apart else None)
    leaders, generators = taken
    if generators is not None:
        randomness.restore_rank(generators, device)
    if leaders is None:
        return batch
    if len(leaders) != len(values):
        raise PotluckError(
            f"ranks {first} and {group.rank} hold parts of one model, but their batches have different fields. "
            "Have the collate function return tensors, or seed what it draws."
        )
    supply = iter(leaders)
    return tree.map_leaves(lambda leaf: next(supply) if isinstance(leaf, _COMPARED) else leaf, batch)
