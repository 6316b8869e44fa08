"""The backend that carries device tensors between GPUs, such as NCCL: which one there is, and whether it works."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from potluck.config.process_info import ProcessInfo
from potluck.distributed.communicator import Communicator
from potluck.utils import network
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes, debug

#: NCCL's first call connects all the GPUs, which takes tens of seconds on a large machine.
_DEADLINE_SECONDS = 90.0
#: Enough for the path that gradients take. Tiny messages take another.
_TRIAL_VALUES = 1 << 20
#: Those that have failed in this process.
_broken: set[str] = set()


def open_direct_group(
    comm: Communicator, info: ProcessInfo, device: torch.device, notes: Notes, patience: timedelta
) -> dist.ProcessGroup | None:
    """Collective. None if device tensors must go through the CPU."""
    backends, cards = zip(*comm.all_gather_json("potluck.Run()", _backend_and_card(info, device)), strict=True)
    if (backend := backends[0]) is None or len(set(backends)) > 1 or backend in _broken:
        return None
    if len(set(cards)) < len(cards):
        notes.once(f"some ranks share a GPU, which {backend} refuses, so they all talk over Gloo.")
        return None
    group: dist.ProcessGroup = dist.new_group(backend=backend, timeout=patience)
    debug(f"trying a sum over {backend}")
    faults = comm.all_gather_json("potluck.Run()'s trial sum", _fault_of(lambda: _try_a_sum(group, device)))
    if not any(faults):
        return group
    _broken.add(backend)
    rank, fault = next((rank, fault) for rank, fault in enumerate(faults) if fault)
    problem, fix = f"a trial sum over {backend} failed on rank {rank}: {fault}", _fix(info)
    # A kernel that waits for ever would hold up the device.
    if any(comm.all_gather_json("potluck.Run()'s trial sum", _fault_of(lambda: _abort(group)))):
        raise PotluckError(f"{problem}, and {backend} cannot be stopped. {fix}")
    notes.once(f"{problem}. The ranks talk over Gloo instead, which is slower. {fix}")
    return None


def _backend_and_card(info: ProcessInfo, device: torch.device) -> tuple[str | None, str]:
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    if backend == "gloo" or info.pool_port is not None or info.virtual or not dist.is_backend_available(backend):
        return None, ""
    card = torch.get_device_module(device).get_device_properties(device)
    return backend, f"{socket.gethostname()} {getattr(card, 'uuid', device.index)}"


def _try_a_sum(group: dist.ProcessGroup, device: torch.device) -> None:
    module, size = torch.get_device_module(device), group.size()
    if hasattr(module, "set_device"):
        # Each thread has its own current device.
        module.set_device(device)
    pattern = torch.arange(_TRIAL_VALUES, device="cpu").remainder(251).add(1).float()
    total = (pattern * (group.rank() + 1)).to(device)
    group.allreduce([total]).wait()
    if not torch.equal(total.cpu(), pattern * (size * (size + 1) // 2)):
        raise ValueError("its result was wrong")


def _abort(group: dist.ProcessGroup) -> None:
    group.abort()
    with contextlib.suppress(RuntimeError, ValueError):
        dist.destroy_process_group(group)


def _fault_of(work: Callable[[], None]) -> str | None:
    """On a thread that can be left behind, since nothing interrupts a wait inside a driver."""
    outcome: Future[Any] = Future()

    def attempt() -> None:
        try:
            work()
        except Exception as error:
            outcome.set_result((str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip("."))
        else:
            outcome.set_result(None)

    threading.Thread(target=attempt, name="potluck-trial-sum", daemon=True).start()
    try:
        fault: str | None = outcome.result(_DEADLINE_SECONDS)
    except TimeoutError:
        return f"it did not end in {_DEADLINE_SECONDS:g} s"
    return fault


def _fix(info: ProcessInfo) -> str:
    if info.spans_machines:
        interface = os.environ.get(network.GLOO_INTERFACE, "the interface that joins the machines")
        return f"Set NCCL_SOCKET_IFNAME to {interface}, or NCCL_IB_DISABLE to 1."
    return "Set NCCL_P2P_DISABLE to 1, and run `potluck doctor`."
