"""Opens a run's process group on the right backend, and closes it when the script ends."""

import atexit
import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from potluck.config.process_info import Place
from potluck.distributed import launcher_client
from potluck.distributed.communicator import Group
from potluck.distributed.watchdog import END, Board, StoreBoard, Watchdog
from potluck.utils import network
from potluck.utils.errors import Notes, PotluckError, say

# A slow rank is no fault, and a dead one closes its sockets, so collectives have no useful deadline.
_PATIENCE = timedelta(days=20)
_COORDINATOR_SECONDS = 300


@dataclass
class _Ending:
    """torch has one default group in a process, however many Runs it has, and so it has one end."""

    group: Group
    watchdog: Watchdog
    is_ours: bool
    default: object
    owner: int = field(default_factory=os.getpid)
    groups: list[Group] = field(default_factory=list)
    last_words: list[Callable[[], None]] = field(default_factory=list)


_ending: _Ending | None = None


def connect(place: Place, device: torch.device, notes: Notes) -> Group:
    global _ending
    is_ours = not (dist.is_available() and dist.is_initialized())
    if is_ours and place.world_size == 1:
        return Group()
    board = _open_default_group(place) if is_ours else None
    carries_cpu = any(name in dist.get_backend() for name in ("gloo", "potluck"))
    group = Group(dist.group.WORLD if carries_cpu else dist.new_group(backend="gloo", timeout=_PATIENCE))
    if _ending is None:
        board = board or StoreBoard(dist.distributed_c10d._get_default_store(), group.rank)
        _ending = _Ending(group, Watchdog(board, group.rank, group.size), is_ours, dist.group.WORLD)
        atexit.register(meet_at_end, _ending)
    _ending.groups.append(group)
    backends, cards = zip(*group.meet_json("potluck.Run()", _direct_backend(place, device)), strict=True)
    if len(set(backends)) == 1 and None not in backends:
        if len(set(cards)) == len(cards):
            group.direct = dist.new_group(backend=backends[0], timeout=_PATIENCE)
        else:
            notes.once(f"some ranks share a GPU, which {backends[0]} refuses, so they all talk over Gloo.")
    _calm_gloo()
    return group


def subgroup(group: Group, parts: list[list[int]]) -> Group:
    """The part that holds this rank. Call it on all ranks, with the same parts, which are equally large."""
    if len(parts) == 1:
        return group
    mine = Group()
    for ranks in parts if len(parts[0]) > 1 else []:
        host, direct = (
            whole and dist.new_group(ranks, _PATIENCE, dist.get_backend(whole)) for whole in (group.host, group.direct)
        )
        if group.rank in ranks:
            mine = Group(host)
            mine.direct = direct
    mine.usage = group.usage
    if _ending is not None:
        _ending.groups.append(mine)
    _calm_gloo()
    return mine


def duplicate(group: Group) -> Group:
    """The same ranks, for another thread: collectives match by their order. Call it on all of the run's ranks."""
    backend = dist.get_backend(group.host) if group.posts_any_size else "gloo"
    twin = Group(dist.new_group(timeout=_PATIENCE, backend=backend))
    twin.usage = group.usage
    if _ending is not None:
        _ending.groups.append(twin)
    _calm_gloo()
    return twin


def _calm_gloo() -> None:
    """Keep Gloo's socket threads from preempting others.

    One that wakes while a sender holds its lock spins until the sender runs again. On a busy core that is a whole time
    slice, so a small collective takes two to three times as long.
    """
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").glob("*"):
            with contextlib.suppress(OSError):
                if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def at_clean_end(group: Group, last_words: Callable[[], None]) -> None:
    """Have this called, on all ranks together, if they all reach the end of the script."""
    if _ending is not None and group.size > 1:
        _ending.last_words.append(last_words)
    else:
        owner = os.getpid()
        atexit.register(lambda: last_words() if os.getpid() == owner and not _has_crashed() else None)


def _open_default_group(place: Place) -> Board | None:
    if not dist.is_available():
        raise PotluckError("this build of PyTorch has no torch.distributed. Install an official one, or use 1 device.")
    if place.pool_port is not None:
        from potluck.distributed.pool.backend import join_process_group

        return join_process_group(place)
    if place.store_file is None and not launcher_client.is_held():
        _find_coordinator(place, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    # Gloo comes first, so that the ranks can compare devices before they commit to NCCL.
    store = dist.FileStore(place.store_file, place.world_size) if place.store_file else None
    dist.init_process_group("gloo", store=store, rank=place.rank, world_size=place.world_size, timeout=_PATIENCE)
    return None


def _find_coordinator(place: Place, host: str, port: int) -> None:
    """Under torchrun's or SLURM's variables. torch itself would wait in silence."""
    notes, started = Notes(speaks=place.local_rank == 0 or place.rank == 1), time.monotonic()
    # torchrun's own agents have met there already.
    while place.rank > 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        try:
            socket.create_connection((host, port), timeout=2).close()
            break
        except OSError as error:
            problem = f"cannot reach the coordinator at {host}:{port} ({error.strerror or 'no answer'})"
        if time.monotonic() - started > _COORDINATOR_SECONDS:
            raise PotluckError(f"{problem}. Check MASTER_ADDR and MASTER_PORT, and that rank 0 is running.")
        if time.monotonic() - started > 3:
            notes.once(f"{problem}; trying for up to {_COORDINATOR_SECONDS} s. Is rank 0 running there?")
        time.sleep(0.1)
    address = network.address_towards(host)
    if address and not network.is_loopback(address) and (interface := network.interface_with(address)):
        os.environ.setdefault(network.GLOO_INTERFACE, interface)


def _direct_backend(place: Place, device: torch.device) -> tuple[str | None, str]:
    """The backend that could carry this rank's device tensors, and which physical card it has."""
    if device.type not in ("cuda", "xpu") or place.pool_port is not None or place.virtual:
        return None, ""
    card = torch.get_device_module(device).get_device_properties(device)
    identity = f"{socket.gethostname()} {getattr(card, 'uuid', device.index)}"
    if device.type == "cuda":
        return "nccl" if dist.is_nccl_available() else None, identity
    return "xccl" if dist.is_xccl_available() else None, identity


def _has_crashed() -> bool:
    return getattr(sys, "last_value", None) is not None


def meet_at_end(ending: _Ending) -> None:
    """Wait for the other ranks, so that one which still expects this rank is told, not left hanging."""
    if os.getpid() != ending.owner:
        return
    try:
        for group in ending.groups:
            group.usage.on_loss = None
        if _has_crashed():
            return
        # The script may have closed the group itself.
        if is_open := dist.is_initialized() and ending.default is dist.group.WORLD:
            ending.group.meet(END)
            for last_words in ending.last_words:
                last_words()
    except PotluckError as error:
        # The rank that is still working reports this, with an exit status that an exit handler cannot set.
        if not launcher_client.is_held() and ending.group.rank == 0:
            say(str(error))
        return
    finally:
        ending.watchdog.stop()
    ending.default = None
    if ending.is_ours and is_open:
        dist.destroy_process_group()
    # Gloo's threads must stop before the interpreter does.
    ending.last_words.clear()
    for group in ending.groups:
        group.host = group.direct = None
    ending.groups.clear()
