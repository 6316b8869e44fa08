"""The facts that need no framework: the system, its GPUs and its variables."""

import contextlib
import csv
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

#: Only these are reported, since others may hold secrets.
VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *("CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH", "HSA_OVERRIDE_GFX_VERSION", "NCCL_P2P_DISABLE"),
    *("PJRT_DEVICE", "PYTORCH_ENABLE_MPS_FALLBACK", "WSL_DISTRO_NAME"),
)
_LIBRARIES = ("libcudnn.so.?", "libcublas.so.??", "libcudart.so.??", "libnvJitLink.so.??")
_SMI_SECONDS = 10
_NVIDIA, _DISPLAY = "0x10de", "0x03"


def system_facts() -> dict[str, Any]:
    facts: dict[str, Any] = {"os": {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)}
    facts["os_version"] = platform.mac_ver()[0] or platform.release()
    facts["env"] = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    facts |= _nvidia_facts()
    if facts["os"] == "linux":
        facts["gpus"] += _amd_gpus()
        facts |= _linux_facts()
    if facts["os"] == "windows":
        with contextlib.suppress(psutil.Error):
            names = (Path(parent.name()).stem.lower() for parent in psutil.Process().parents())
            facts["shell"] = next((name for name in names if name in ("cmd", "powershell", "pwsh")), None)
    return facts


def _linux_facts() -> dict[str, Any]:
    kernel, facts = platform.release(), dict[str, Any]()
    facts["wsl"] = 2 if "microsoft-standard" in kernel or "WSL2" in kernel else int(kernel.endswith("-Microsoft"))
    marks = map(os.path.exists, ("/.dockerenv", "/run/.containerenv", "/.singularity.d"))
    facts["container"] = any(marks) or bool(re.search("docker|kubepods|containerd|lxc", _read("/proc/1/cgroup")))
    with contextlib.suppress(OSError):
        facts["shm_mib"] = shutil.disk_usage("/dev/shm").total >> 20
    with contextlib.suppress(OSError):
        facts["distribution"] = platform.freedesktop_os_release().get("ID")
    cards = Path("/sys/bus/pci/devices").glob("*")
    facts["nvidia_on_pci"] = sum(
        _read(c / "vendor") == _NVIDIA and _read(c / "class").startswith(_DISPLAY) for c in cards
    )
    folders = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    others = [folder for folder in folders if "site-packages" not in folder.parts and os.access(folder, os.R_OK)]
    facts["system_cuda_libraries"] = [
        str(path) for folder in others for name in _LIBRARIES for path in folder.glob(name)
    ]
    return facts


def _amd_gpus() -> list[dict[str, Any]]:
    gpus = []
    for node in sorted(Path("/sys/class/kfd/kfd/topology/nodes").glob("*")):
        if found := re.search(r"gfx_target_version ([1-9]\d*)(\d\d)(\d\d)", _read(node / "properties")):
            gpus.append({"name": "AMD GPU", "architecture": f"gfx{found[1]}{int(found[2]):x}{int(found[3]):x}"})
    return gpus


def _nvidia_facts() -> dict[str, Any]:
    older_place = os.path.join(os.environ.get("PROGRAMFILES", "/"), "NVIDIA Corporation", "NVSMI")
    program = shutil.which("nvidia-smi") or shutil.which(
        "nvidia-smi", path=f"/usr/lib/wsl/lib{os.pathsep}{older_place}"
    )
    if program is None:
        return {"gpus": []}
    # Drivers before 510 refuse compute_cap.
    for fields in ("name,driver_version,memory.total,compute_cap", "name,driver_version,memory.total"):
        status, text = _run(program, f"--query-gpu={fields}", "--format=csv,noheader,nounits")
        rows = [row for row in csv.reader(text.splitlines(), skipinitialspace=True) if len(row) > 2]
        rows = [row for row in rows if re.fullmatch(r"\d+\.[\d.]+", row[1])]
        if rows:
            return {"driver": rows[0][1], "gpus": [_gpu(name, *rest) for name, _, *rest in rows]}
        if status is None:
            break
    return {"gpus": [], "nvidia_smi_error": " ".join(text.split())[:300] or f"exit status {status}, and no output"}


def _gpu(name: str, memory: str, capability: str = "", *_: str) -> dict[str, Any]:
    """A field that the card does not report reads [N/A]."""
    gpu: dict[str, Any] = {"name": name}
    if re.fullmatch(r"\d+\.\d+", capability.strip()):
        gpu["capability"] = capability.strip()
    if found := re.match(r"\d+", memory):
        gpu["memory_gib"] = round(int(found[0]) / 1024, 1)
    return gpu


def _run(*command: str) -> tuple[int | None, str]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SMI_SECONDS)
    except subprocess.TimeoutExpired:
        return None, f"no answer in {_SMI_SECONDS} s"
    except OSError as error:
        return None, str(error.strerror)
    return done.returncode, done.stdout + done.stderr


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
