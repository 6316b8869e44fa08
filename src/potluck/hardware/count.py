"""Counts accelerators and cores for the launcher, which stays free of torch."""

import importlib.util
import os
import runpy
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from potluck.utils.errors import PotluckError

_PROBE = """
import torch
found = torch.accelerator.current_accelerator(check_available=True)
print(torch.get_device_module(found).device_count() if found else 0)
"""


def count_accelerators(environment: Mapping[str, str] | None = None) -> int:
    if _is_cpu_build():
        return 0
    command, variables = [sys.executable, "-P", "-c", _PROBE], {**os.environ, **(environment or {})}
    probe = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    if probe.returncode != 0:
        reason = (probe.stderr.strip().splitlines() or [f"exit status {probe.returncode}"])[-1]
        raise PotluckError(f"PyTorch failed while looking for devices ({reason}). Reinstall it, or pass --cpu.")
    return int(probe.stdout.split()[-1])


def _is_cpu_build() -> bool:
    """Read from torch's version file, which saves the seconds that importing torch takes."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise PotluckError("PyTorch is not installed. Install it from https://pytorch.org/get-started/locally/")
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return sys.platform != "darwin" and not any(version.get(kind) for kind in ("cuda", "hip", "xpu"))


def count_cores() -> int:
    """Physical cores, or fewer if this process is confined to fewer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
