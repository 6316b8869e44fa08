"""Which precision a device runs for a request. Pure rules, so that every card can be tested without one."""

import re
from dataclasses import dataclass

# These share the T4's capability, but have no tensor cores and can give NaN in fp16 convolutions.
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16\d\d|\bMX ?[45]50\b|\bT(400|500|550|600|1000|1200|2000)\b")
_ROCM_WITH_BF16 = re.compile(r"gfx(908|90a|9[45].|1[1-9]..)")


@dataclass(frozen=True)
class DeviceFacts:
    #: cpu, cuda, rocm, mps, xpu, or another backend's own name.
    kind: str
    name: str
    capability: tuple[int, int] = (0, 0)
    architecture: str = ""
    #: Used for the kinds whose support cannot be read from the capability or architecture.
    native_bf16: bool = False
    native_fp16: bool = False
    #: Set when a GPU is present but the installed torch cannot use it.
    idle_gpu: bool = False


@dataclass(frozen=True)
class PrecisionChoice:
    precision: str
    note: str | None = None
    #: Why not what was asked for.
    obstacle: str | None = None


def can_give_nan_in_fp16(card_name: str) -> bool:
    return bool(_TURING_WITHOUT_TENSOR_CORES.search(card_name))


def _why_not_bf16(device: DeviceFacts) -> str | None:
    if device.kind == "cuda":
        major, minor = device.capability
        return None if major >= 8 else f"it only emulates bf16 (capability {major}.{minor}; native from 8.0)"
    if device.kind == "rocm":
        return None if _ROCM_WITH_BF16.match(device.architecture) else f"{device.architecture} only emulates bf16"
    if device.native_bf16:
        return None
    return "bf16 needs macOS 14 or later" if device.kind == "mps" else "it has no bf16 instructions"


def _why_not_fp16(device: DeviceFacts) -> str | None:
    if device.kind == "cpu":
        if device.idle_gpu:
            return "this PyTorch cannot use the machine's GPU, and fp16 is slow on a CPU"
        return "fp16 is slow on a CPU"
    if device.kind == "cuda":
        if can_give_nan_in_fp16(device.name):
            return "it has no tensor cores and can give NaN in fp16"
        # The P100 is the one card before Volta with fast fp16.
        fast = device.capability >= (7, 0) or device.capability == (6, 0)
        return None if fast else "it has no fast fp16"
    return None if device.kind == "rocm" or device.native_fp16 else "it has no fp16 support"


def choose(requested: str, device: DeviceFacts) -> PrecisionChoice:
    """The precision to run, with one line of explanation unless it is simply what was asked for."""
    if requested == "fp32" or requested.endswith("-forced"):
        return PrecisionChoice(requested.removesuffix("-forced"))
    obstacles = {"bf16": _why_not_bf16(device), "fp16": _why_not_fp16(device)}
    best = next((precision for precision, obstacle in obstacles.items() if obstacle is None), "fp32")
    if requested == "auto":
        return PrecisionChoice(best, f"precision auto: {best} on {device.name}.")
    obstacle = obstacles[requested]
    if obstacle is None:
        return PrecisionChoice(requested)
    if requested == "bf16" and device.kind == "cpu":
        # Emulation gives the right numbers, and a CPU is where people rehearse a GPU run.
        return PrecisionChoice(
            "bf16", f"bf16 is emulated on {device.name}: {obstacle}. Precision auto or fp32 is faster."
        )
    return PrecisionChoice(
        best,
        f"running {best} instead of {requested} on {device.name}: {obstacle}. "
        f"Ask for precision auto to get the best per device, or {requested}-forced to insist.",
        obstacle,
    )
