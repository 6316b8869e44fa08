"""Opens a run's process group on the right backend, and closes it when the script ends."""

import atexit
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from potluck.config.process_info import ProcessInfo
from potluck.distributed import current_call, launcher_client
from potluck.distributed.communicator import Communicator
from potluck.distributed.direct import open_direct_group
from potluck.distributed.watchdog import END, C10dStatusStore, StatusStore, Watchdog
from potluck.utils import network
from potluck.utils.compat import torch_compat
from potluck.utils.crash import has_crashed
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes, debug, say

# A slow rank is no fault, and a dead one closes its sockets, so collectives have no useful deadline.
_PATIENCE = timedelta(days=20)
_COORDINATOR_SECONDS = 300


@dataclass
class _DefaultGroup:
    """torch has one default group in a process, however many Runs it has, and so it has one end."""

    comm: Communicator
    watchdog: Watchdog
    is_ours: bool
    default: object
    owner: int = field(default_factory=os.getpid)
    groups: list[Communicator] = field(default_factory=list)
    exit_hook: list[Callable[[], None]] = field(default_factory=list)


_default_group: _DefaultGroup | None = None


def connect(info: ProcessInfo, device: torch.device, notes: Notes, is_elastic: bool = False) -> Communicator:
    """`is_elastic`: other ranks may come later, so even one alone opens a group."""
    global _default_group
    is_ours = not (dist.is_available() and dist.is_initialized())
    if is_ours and info.world_size == 1 and not is_elastic:
        return Communicator()
    status_store = _open_default_group(info) if is_ours else None
    carries_cpu = any(name in dist.get_backend() for name in ("gloo", "potluck"))
    comm = Communicator(dist.group.WORLD if carries_cpu else dist.new_group(backend="gloo", timeout=_PATIENCE))
    comm.is_elastic, comm.provisional = is_elastic, (info.rank, info.world_size) if info.is_loading else None
    if _default_group is None:
        status_store = status_store or C10dStatusStore(torch_compat.default_store(), comm.rank)
        _default_group = _DefaultGroup(
            comm, Watchdog(status_store, comm.rank, comm.size, notes), is_ours, dist.group.WORLD
        )
        atexit.register(_barrier_at_exit, _default_group)
    if is_elastic:
        _default_group.comm = comm
    _default_group.groups.append(comm)
    comm.device_group = open_direct_group(comm, info, device, notes, _PATIENCE)
    direct = "" if comm.device_group is None else f" and {dist.get_backend(comm.device_group)}"
    debug(f"connected to {comm.size} ranks by {dist.get_backend(comm.cpu_group)}{direct}, on {device}")
    torch_compat.demote_gloo_threads()
    return comm


def can_replace_default_group() -> bool:
    return not dist.is_initialized() or (_default_group is not None and _default_group.is_ours)


def leave_group() -> None:
    """In a pool, once this rank has waited for all of its collectives. `join_group` must follow."""
    from potluck.distributed.pool.backend import close_mailbox

    assert _default_group is not None
    _default_group.watchdog.stop()
    close_mailbox()
    dist.destroy_process_group()
    _default_group.groups = [_default_group.comm]


def join_group(info: ProcessInfo, notes: Notes) -> Any:
    """Open torch's default group anew, with the pool's new members."""
    status_store = _open_default_group(info)
    assert _default_group is not None and status_store is not None
    _default_group.watchdog = Watchdog(status_store, info.rank, info.world_size, notes)
    _default_group.default = dist.group.WORLD
    return dist.group.WORLD


def subgroup(comm: Communicator, parts: list[list[int]]) -> Communicator:
    """The part that holds this rank. Call it on all ranks, with the same parts, which are equally large."""
    if len(parts) == 1:
        return comm
    mine = Communicator()
    for ranks in parts if len(parts[0]) > 1 else []:
        on_cpu, on_device = (
            whole and dist.new_group(ranks, _PATIENCE, dist.get_backend(whole))
            for whole in (comm.cpu_group, comm.device_group)
        )
        if comm.rank in ranks:
            mine = Communicator(on_cpu)
            mine.device_group = on_device
    mine.stats = comm.stats
    if _default_group is not None:
        _default_group.groups.append(mine)
    torch_compat.demote_gloo_threads()
    return mine


def duplicate(comm: Communicator) -> Communicator:
    """The same ranks, for another thread: collectives match by their order. Call it on all of the run's ranks."""
    backend = dist.get_backend(comm.cpu_group) if comm.gathers_any_size else "gloo"
    copy = Communicator(dist.new_group(timeout=_PATIENCE, backend=backend))
    copy.stats = comm.stats
    if _default_group is not None:
        _default_group.groups.append(copy)
    torch_compat.demote_gloo_threads()
    return copy


def at_clean_end(comm: Communicator, exit_hook: Callable[[], None]) -> None:
    """Have this called, on all ranks together, if they all reach the end of the script."""
    if _default_group is not None and comm.may_have_peers:
        _default_group.exit_hook.append(exit_hook)
    else:
        owner = os.getpid()
        atexit.register(lambda: exit_hook() if os.getpid() == owner and not has_crashed() else None)


def _open_default_group(info: ProcessInfo) -> StatusStore | None:
    if not dist.is_available():
        raise PotluckError("this build of PyTorch has no torch.distributed. Install an official one, or use 1 device.")
    if info.pool_port is not None:
        from potluck.distributed.pool.backend import join_process_group

        return join_process_group(info)
    if info.store_file is None and not launcher_client.is_connected():
        _find_coordinator(info, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    # Gloo comes first, so that the ranks can compare devices before they commit to NCCL.
    store = dist.FileStore(info.store_file, info.world_size) if info.store_file else None
    try:
        dist.init_process_group("gloo", store=store, rank=info.rank, world_size=info.world_size, timeout=_PATIENCE)
    except RuntimeError as error:
        if "unsupported gloo device" not in str(error).lower():
            raise
        raise PotluckError(
            f"torch {torch.__version__} cannot connect ranks here: this build's Gloo has no transport. On Windows that "
            "came with 2.11, so install torch 2.11 or later from https://pytorch.org/get-started/locally/"
        ) from None
    return None


def _find_coordinator(info: ProcessInfo, host: str, port: int) -> None:
    """Under torchrun's or SLURM's variables. torch itself would wait in silence."""
    notes, started = Notes(speaks=info.local_rank == 0 or info.rank == 1), time.monotonic()
    # torchrun's own agents have met there already.
    while info.rank > 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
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


@current_call.named(END)
def _barrier_at_exit(state: _DefaultGroup) -> None:
    """Wait for the other ranks, so that one which still expects this rank is told, not left hanging."""
    if os.getpid() != state.owner:
        return
    try:
        for comm in state.groups:
            comm.stats.on_peer_lost = comm.stats.on_mismatch = comm.stats.on_stand_in = None
        if has_crashed():
            return
        # The script may have closed the group itself.
        if is_open := dist.is_initialized() and state.default is dist.group.WORLD:
            state.comm.all_gather_bytes(END)
            for exit_hook in state.exit_hook:
                exit_hook()
    except PotluckError as error:
        # The rank that is still working reports this, with an exit status that an exit handler cannot set.
        if not launcher_client.is_connected() and state.comm.rank == 0:
            say(str(error))
        return
    finally:
        state.watchdog.stop()
    state.default = None
    if state.is_ours and is_open:
        dist.destroy_process_group()
    # Gloo's threads must stop before the interpreter does.
    state.exit_hook.clear()
    for comm in state.groups:
        comm.cpu_group = comm.device_group = None
    state.groups.clear()
