"""Under `split`, the ranks of one replica each load its share. Random augmentation must not set them apart."""

import zlib
from typing import Any

import torch

from potluck.data import randomness
from potluck.distributed import p2p
from potluck.distributed.communicator import Communicator
from potluck.hardware.memory import in_cpu_memory
from potluck.utils import tree, wire
from potluck.utils.errors import PotluckError

_COMPARED = (*tree.ARRAYS, str, bytes, int, float)


def align(batch: Any, comm: Communicator, device: torch.device) -> Any:
    """The batch of the replica's first rank, whose generators are taken over too. Only what differs is sent."""
    first = comm.data_parallel_rank * comm.ranks_per_share
    with in_cpu_memory():
        values = [leaf for leaf in tree.leaves(batch) if isinstance(leaf, _COMPARED)]
        mine = [wire.encode(values), wire.encode(randomness.capture_rank(device))]
        checksums = comm.all_gather_json("a split model's next batch", [zlib.crc32(part) for part in mine])
        taken = []
        for number, part in enumerate(mine):
            ranks = range(first, first + comm.ranks_per_share)
            apart = [rank for rank in ranks if checksums[rank][number] != checksums[first][number]]
            raw = p2p.broadcast_bytes(comm, part, first, apart) if apart and comm.rank in (first, *apart) else part
            taken.append(wire.decode(raw) if comm.rank in apart else None)
    leaders, generators = taken
    if generators is not None:
        randomness.restore_rank(generators, device)
    if leaders is None:
        return batch
    if len(leaders) != len(values):
        raise PotluckError(
            f"ranks {first} and {comm.rank} hold parts of one model, but their batches have different fields. "
            "Have the collate function return tensors, or seed what it draws."
        )
    supply = iter(leaders)
    return tree.map_leaves(lambda leaf: next(supply) if isinstance(leaf, _COMPARED) else leaf, batch)
