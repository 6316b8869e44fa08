"""Puts the real Accelerate, and a Hugging Face Trainer that stays on it, on the launcher's ranks.

Left alone it runs each CPU process as if there were no others, and gives ranks on one GPU to NCCL, which refuses them.
"""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from potluck.config import settings
from potluck.config.process_info import ProcessInfo
from potluck.distributed import launcher_client
from potluck.hardware import memory
from potluck.hardware.devices import claim_device, describe
from potluck.hardware.precision import choose
from potluck.integrations import process
from potluck.utils.compat import accelerate_compat
from potluck.utils.log import Notes

_FIX = "Import Accelerator from potluck.accelerate, or for a Trainer leave out --stock-trainer."
_CANNOT_RESUME = "the script cannot go on from a saved step. A Trainer can, without --stock-trainer."
_IN_FORCE_ANYWAY = {"strategy": "replicate", "sync": "exact", "accumulate": 1, "stock_trainer": True}


def patch_state(module: ModuleType) -> None:
    """`module` is `accelerate.state`."""
    if not hasattr(module.PartialState.__init__, "__wrapped__"):
        _patch_devices(module.PartialState, getattr(module, "check_cuda_p2p_ib_support", lambda: True))
        _patch_settings(module.AcceleratorState, module.PartialState)


def show_the_ranks(cpu: bool) -> None:
    """For what a script still imports from the real Accelerate, such as its logger and `set_seed`."""
    module = sys.modules.get("accelerate.state")
    if module is not None and module.PartialState.__module__ == "accelerate.state":
        patch_state(module)
        module.PartialState(cpu)


def _patch_devices(state: Any, has_peer_copies: Callable[[], bool]) -> None:
    plain = state.__init__

    @functools.wraps(plain)
    def start(self: Any, cpu: bool = False, **options: Any) -> None:
        if accelerate_compat.is_initialised(state):
            plain(self, cpu, **options)
            return
        launcher_client.report(launcher_client.RUNNING)
        info = process.this_process_info(cpu)
        device = claim_device(info, Notes(speaks=False))
        if _ddp_cannot_use(info, device):
            _notes(info.local_rank == 0).once(
                f"Accelerate cannot sum {device.type} tensors over these ranks, so they run on the CPU. To use the "
                f"GPU: {_FIX}"
            )
            device, cpu = torch.device("cpu"), True
        variables = {"ACCELERATE_TORCH_DEVICE": str(device), "LOCAL_RANK": str(info.local_rank)}
        if info.world_size == 1 and torch.accelerator.device_count() == int(device.type != "cpu"):
            # Nothing to choose, and this variable would have it open a group of one.
            variables["LOCAL_RANK"] = "-1"
        elif _needs_our_group(info, device):
            if not dist.is_initialized():
                process.current(cpu)
            options.pop("backend", None)
            # It insists on an address, though the group is open.
            variables["MASTER_ADDR"] = os.environ.get("MASTER_ADDR", "127.0.0.1")
            # As CPU ranks with another device, since for GPU ranks it assumes NCCL, and that rank N has GPU N.
            cpu = True
        if device.type == "cuda" and not has_peer_copies():
            # On RTX 4000 cards it refuses to start without these, which its own launcher sets.
            os.environ.update({name: os.environ.get(name, "1") for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")})
        earlier = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        try:
            plain(self, cpu, **options)
            if info.is_loading:
                # It is alone in torch's group for now, and must not take itself for rank 0.
                accelerate_compat.set_ranks(state, info.rank, info.world_size)
        finally:
            for name, value in earlier.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})

    state.__init__ = start


def _needs_our_group(info: ProcessInfo, device: torch.device) -> bool:
    """Separate GPUs are left to Accelerate and NCCL."""
    has_nccl = device.type != "cuda" or dist.is_nccl_available()
    return device.type in ("cpu", "mps") or info.virtual or info.pool_port is not None or not has_nccl


def _ddp_cannot_use(info: ProcessInfo, device: torch.device) -> bool:
    """Gloo and the pool carry only CPU and CUDA tensors. Potluck's own loops copy the others through the CPU."""
    steps_in = "transformers.trainer" in sys.modules and not info.command_line.get("stock_trainer")
    is_potlucks = steps_in or process.has_runtime() or "potluck.transformers" in sys.modules
    return (
        info.world_size > 1
        and device.type not in ("cpu", "cuda")
        and _needs_our_group(info, device)
        and not is_potlucks
    )


def _patch_settings(state: Any, partial: Any) -> None:
    plain = state.__init__

    @functools.wraps(plain)
    def start(self: Any, mixed_precision: str | None = None, cpu: bool = False, *args: Any, **options: Any) -> None:
        if (
            not accelerate_compat.is_from_an_accelerator(options)
            and process.has_runtime()
            and not accelerate_compat.is_initialised(state)
        ):
            # It would demand one of its own Accelerators first, where the script has made Potluck's.
            vars(self).update(vars(partial(cpu)))
            return
        if accelerate_compat.is_from_an_accelerator(options) and launcher_client.is_connected():
            info = process.this_process_info(cpu)
            if _ddp_cannot_use(info, claim_device(info, Notes(speaks=False))):
                info = process.this_process_info(cpu=True)
            mixed_precision = _apply_settings(info, mixed_precision)
        plain(self, mixed_precision, cpu, *args, **options)

    state.__init__ = start


@functools.cache
def _notes(speaks: bool) -> Notes:
    return Notes(speaks)


def _apply_settings(info: ProcessInfo, in_code: str | None) -> str | None:
    """The precision to run. What only Potluck's own loop can do gets a note."""
    process.refuse_a_check()
    notes = _notes(info.local_rank == 0)
    device = claim_device(info, notes)
    given = info.command_line.items()
    unmet = [key for key, value in given if key != "precision" and value and value != _IN_FORCE_ANYWAY.get(key)]
    unmet += ["shares"] * (info.shares is not None) + ["speeds"] * (info.speed < 1)
    if unmet:
        notes.once(f"Accelerate runs this loop, so {', '.join(map(settings.as_flag, unmet))} has no effect. {_FIX}")
    if info.pool_port is not None:
        notes.once(f"Accelerate runs this loop, and sends whole gradients. To compress them: {_FIX}")
    if info.machine and info.rank == 0:
        launcher_client.report(launcher_client.TRAINING, _CANNOT_RESUME)
    if info.memory is not None:
        memory.cap(device, info.memory, notes)
    in_code = None if in_code == "no" else in_code
    requested = info.command_line.get("precision") or in_code or settings.read_file().get("precision")
    if requested not in settings.PRECISIONS:
        return in_code
    choice = choose(requested, describe(device))
    if choice.note:
        notes.once(choice.note)
    if choice.precision == "fp16" and device.type == "cpu":
        notes.once(f"Accelerate runs fp32 when it is asked for fp16 on a CPU. {_FIX}")
    return "no" if choice.precision == "fp32" else choice.precision
