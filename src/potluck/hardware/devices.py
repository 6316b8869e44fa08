"""Picks this process's device and reads what it can do."""

import shutil

import torch

from potluck.errors import Notes
from potluck.hardware.precision import DeviceFacts
from potluck.place import Place


def claim_device(place: Place, notes: Notes) -> torch.device:
    """This rank's device, made the current one."""
    accelerator = None if place.cpu else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        if not place.cpu and _has_idle_gpu():
            notes.once(_explain_idle_gpu())
        return torch.device("cpu")
    module = torch.get_device_module(accelerator)
    count = module.device_count()
    index = 0 if place.virtual else place.local_rank % count
    if hasattr(module, "set_device"):
        module.set_device(index)
    return torch.device(accelerator.type, index)


def describe(device: torch.device) -> DeviceFacts:
    if device.type == "cpu":
        return DeviceFacts("cpu", "the CPU", native_bf16=_cpu_has_bf16(), idle_gpu=_has_idle_gpu())
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return DeviceFacts("rocm", card.name, architecture=card.gcnArchName.split(":")[0])
        return DeviceFacts("cuda", card.name, capability=(card.major, card.minor))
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
    return bool(torch.cpu._is_avx512_bf16_supported())  # type: ignore[attr-defined, unused-ignore]


def _has_idle_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None and not torch.cuda.is_available()


def _explain_idle_gpu() -> str:
    if torch.version.cuda is None:
        return (
            f"running on the CPU: this machine has an NVIDIA driver, but torch {torch.__version__} is a CPU build. "
            "Install a CUDA build from https://pytorch.org/get-started/locally/"
        )
    return (
        f"running on the CPU: torch is built for CUDA {torch.version.cuda} but sees no GPU. "
        "Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` lists the card with a driver for that CUDA version."
    )
