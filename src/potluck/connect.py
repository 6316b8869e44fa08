"""Opens a run's process group on the right backend, and closes it when the script ends."""

import atexit
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from potluck.errors import PotluckError, say
from potluck.group import Group
from potluck.place import Place

# A slow rank is no fault, and a dead one closes its sockets, so collectives have no useful deadline.
_PATIENCE = timedelta(days=20)


def connect(place: Place, device: torch.device) -> Group:
    if dist.is_available() and dist.is_initialized():
        carries_cpu = any(name in dist.get_backend() for name in ("gloo", "potluck"))
        group = Group(dist.group.WORLD if carries_cpu else dist.new_group(backend="gloo", timeout=_PATIENCE))
    elif place.world_size == 1:
        return Group()
    else:
        _open_default_group(place)
        group = Group(dist.group.WORLD)
        atexit.register(_close, group, os.getpid())
    backends = set(group.meet_json("potluck.Run()", _direct_backend(place, device)))
    if len(backends) == 1 and None not in backends:
        group.direct = dist.new_group(backend=backends.pop(), timeout=_PATIENCE)
    return group


def _open_default_group(place: Place) -> None:
    if not dist.is_available():
        raise PotluckError("this build of PyTorch has no torch.distributed. Install an official one, or use 1 device.")
    if place.pool_port is not None:
        from potluck.pool.backend import join_process_group

        join_process_group(place)
        return
    # Gloo comes first, so that the ranks can compare devices before they commit to NCCL.
    store = dist.FileStore(place.store_file, place.world_size) if place.store_file else None
    dist.init_process_group("gloo", store=store, rank=place.rank, world_size=place.world_size, timeout=_PATIENCE)


def _direct_backend(place: Place, device: torch.device) -> str | None:
    """The backend that could carry this rank's device tensors. NCCL refuses two ranks on one GPU."""
    if device.type == "cpu" or place.pool_port is not None or place.virtual:
        return None
    if place.local_size > torch.get_device_module(device).device_count():
        return None
    if device.type == "cuda" and dist.is_nccl_available():
        return "nccl"
    if device.type == "xpu" and dist.is_xccl_available():
        return "xccl"
    return None


def _close(group: Group, owner: int) -> None:
    """Wait for the other ranks, so that one which still expects this rank is told, not left hanging."""
    crashed = getattr(sys, "last_value", None) is not None
    if os.getpid() != owner or crashed or not dist.is_initialized():
        return
    try:
        group.meet("the end of the script")
    except PotluckError as error:
        # The rank that is still working reports this, with an exit status that an exit handler cannot set.
        if "POTLUCK_PLACE" not in os.environ and group.rank == 0:
            say(str(error))
        return
    dist.destroy_process_group()
    # Gloo's threads must stop before the interpreter does.
    group.host = group.direct = None
