"""Picks this process's device and reads what it can do."""

import importlib.util
import platform
import shutil
import sys
from collections.abc import Callable
from typing import Any

import torch

from potluck.config.process_info import ProcessInfo
from potluck.hardware import tpu
from potluck.hardware.diagnosis.facts import Finding
from potluck.hardware.diagnosis.probe import describe_torch
from potluck.hardware.diagnosis.rules import diagnose
from potluck.hardware.diagnosis.system import system_facts
from potluck.hardware.precision import DeviceFacts
from potluck.utils.compat import torch_compat
from potluck.utils.log import Notes

_NO_CODE_FOR_THE_CARD = ("gpu-not-in-build", "rocm-target-missing")


def claim_device(info: ProcessInfo, notes: Notes) -> torch.device:
    """This rank's device, made the current one."""
    if not info.cpu and tpu.is_wanted():
        return torch.device(tpu.start(info.world_size))
    accelerator = None if info.cpu else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        if not info.cpu and _has_idle_gpu():
            _say_what_is_wrong(
                "running on the CPU.", notes, lambda f: f.severity == "error" or "driver" in f.code, True
            )
        return torch.device("cpu")
    module = torch.get_device_module(accelerator)
    count = module.device_count()
    index = 0 if info.virtual else info.local_rank % count
    if hasattr(module, "set_device"):
        module.set_device(index)
    if accelerator.type == "cuda" and info.local_rank == 0:
        _say_what_is_wrong("this will fail.", notes, lambda f: f.code in _NO_CODE_FOR_THE_CARD, asks_driver=False)
    return torch.device(accelerator.type, index)


def describe(device: torch.device) -> DeviceFacts:
    if device.type == "cpu":
        return DeviceFacts("cpu", "the CPU", native_bf16=_cpu_has_bf16(), idle_gpu=_has_idle_gpu())
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return DeviceFacts("rocm", card.name, architecture=card.gcnArchName.split(":")[0])
        return DeviceFacts("cuda", card.name, capability=(card.major, card.minor))
    if device.type == "xla":
        return DeviceFacts("xla", "the TPU", native_bf16=True)
    if device.type == "mps":
        recent = torch.backends.mps.is_macos_or_newer(14, 0)
        return DeviceFacts("mps", "the Apple GPU", native_bf16=recent, native_fp16=True)
    if device.type == "xpu":
        gpu = torch.xpu.get_device_properties(device)
        bf16 = torch.xpu.is_bf16_supported(including_emulation=False)
        return DeviceFacts("xpu", gpu.name, native_bf16=bf16, native_fp16=gpu.has_fp16)
    dtypes: list[torch.dtype] = getattr(torch.get_device_module(device), "get_amp_supported_dtype", list)()
    return DeviceFacts(device.type, str(device), native_bf16=torch.bfloat16 in dtypes, native_fp16=torch.half in dtypes)


def name_of(device: torch.device) -> str:
    is_card = device.type in ("cuda", "xpu")
    return str(torch.get_device_module(device).get_device_name(device)) if is_card else device.type


def _cpu_has_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        features = torch.cpu.get_capabilities()
        # An ARM CPU's instructions help only where this build has oneDNN to use them.
        arm = features.get("bf16") and torch.backends.mkldnn.is_available()
        return bool(features.get("avx512_bf16") or features.get("amx_bf16") or arm)
    return torch_compat.cpu_has_avx512_bf16()


def _has_idle_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None and not torch.cuda.is_available()


def _say_what_is_wrong(opening: str, notes: Notes, wanted: Callable[[Finding], bool], asks_driver: bool) -> None:
    """By `potluck doctor`'s rules. Asking the driver takes a moment, so a GPU that torch sees is spared that."""
    known: dict[str, Any] = system_facts() if asks_driver else {"os": sys.platform}
    known |= {"python": platform.python_version(), "executable": sys.executable, "torch": describe_torch(torch)}
    known["gpus"] = known.get("gpus") or known["torch"].get("devices", [])
    known["packages"] = {name: "" for name in ("torchvision", "torchaudio") if importlib.util.find_spec(name)}
    finding = next(filter(wanted, diagnose(known)), None)
    if finding is not None and not asks_driver:
        _say_what_is_wrong(opening, notes, wanted, asks_driver=True)
    elif finding is not None:
        notes.once(f"{opening} {finding.as_line()} (`potluck doctor` says more)")
