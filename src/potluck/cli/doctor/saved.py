"""Reads facts that were saved: doctor's own JSON, or what `python -m torch.utils.collect_env` printed."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from potluck.utils.errors import PotluckError
from potluck.utils.text import decode

_SHAPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("torch", "packages", "env", "tensorflow", "jax", "torch_xla"), (dict,)),
    **dict.fromkeys(("gpus", "checks", "system_cuda_libraries", "training_arguments"), (list,)),
    **dict.fromkeys(("shm_mib", "tensorflow_gpus"), (int, float)),
    "executable": (str,),
}
_ITEMS = {"gpus": dict, "checks": dict, "system_cuda_libraries": str}
_KEYS = {"os", "python", "driver", *_SHAPES}
_WANTED = "Give the output of `potluck doctor --json` or of `python -m torch.utils.collect_env`."


def read_facts(path: str) -> list[tuple[str | None, dict[str, Any]]]:
    """Each machine's name, if it has one, and its facts. A file of JSON lines holds several."""
    try:
        text = decode(sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes(), "replace")
    except OSError as error:
        raise PotluckError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if not text.lstrip().startswith(("{", "[")) and "PyTorch version:" in text:
        return [(None, _from_collect_env(text))]
    entries, rest = list[Any](), text.strip()
    try:
        while rest:
            entry, end = json.JSONDecoder().raw_decode(rest)
            entries, rest = entries + (entry if isinstance(entry, list) else [entry]), rest[end:].lstrip()
    except ValueError as error:
        if "PyTorch version:" in text:
            return [(None, _from_collect_env(text))]
        raise PotluckError(f"{path} holds no facts that can be read ({error}). {_WANTED}") from None
    if not entries:
        raise PotluckError(f"{path} is empty. {_WANTED}")
    return [_checked(entry, path) for entry in entries]


def _checked(entry: Any, path: str) -> tuple[str | None, dict[str, Any]]:
    facts = entry.get("facts", entry) if isinstance(entry, dict) else None
    if not isinstance(facts, dict) or not _KEYS & facts.keys():
        raise PotluckError(f"{path} holds JSON, but no facts about a machine. {_WANTED}")
    for key, value in facts.items():
        fits = value is None or isinstance(value, _SHAPES.get(key, object))
        if not fits or (key in _ITEMS and not all(isinstance(item, _ITEMS[key]) for item in value or [])):
            raise PotluckError(f"{key} in {path} is {json.dumps(value)[:80]}, which has the wrong form. {_WANTED}")
    return entry.get("name"), facts


def _from_collect_env(text: str) -> dict[str, Any]:
    """It may have been pasted with a prompt, quotation marks or a code fence around it."""
    text = re.sub(r"(?m)^[ \t>]+|[ \t\r]+$", "", text.replace("\xa0", " "))

    def field(name: str) -> str | None:
        found = (
            re.search(rf"(?m){re.escape(name)}:[ \t]*(.*)$", text)
            if name != "OS"
            else re.search(r"(?m)^OS: *(.*)$", text)
        )
        return None if found is None or found[1] in ("", "N/A", "None", "Could not collect", "No CUDA") else found[1]

    system, platform = field("OS") or "", field("Python platform") or ""
    is_mac = bool(re.search("macOS|Mac OS", system + platform))
    facts: dict[str, Any] = {"os": "macos" if is_mac else "windows" if "Windows" in system + platform else "linux"}
    facts["python"] = (field("Python version") or "").partition(" ")[0] or None
    facts["driver"] = field("Nvidia driver version")
    if "icrosoft" in platform and facts["os"] == "linux":
        facts["wsl"] = 2 if "microsoft-standard" in platform else 1
    if is_mac:
        facts["os_version"] = (re.findall(r"\d+\.[\d.]+", system) or [None])[0]
        facts["machine"] = "arm64" if "arm64" in system + platform else "x86_64"
        facts["rosetta"] = "x86_64" in system + platform and bool(re.search(r"(?m)^Apple M\d", text))
    names = re.findall(r"GPU \d+: (.+)", text) or list(filter(None, [field("GPU models and configuration")]))
    facts["gpus"] = [{"name": name} | _architecture_in(name) for name in names]
    listed = re.findall(r"(?m)^\[pip3?\] +([\w.-]+)==(\S+)", text)
    facts["packages"] = dict(re.findall(r"(?m)^\[conda\] +([\w.-]+) +(\d\S*)", text) + listed)
    if (release := field("PyTorch version")) is not None:
        facts["torch"] = {"version": release, "cuda": field("CUDA used to build PyTorch")}
        facts["torch"] |= {"hip": field("ROCM used to build PyTorch"), "xpu": "+xpu" in release or None}
        if (available := field("Is CUDA available")) is not None:
            facts["torch"]["cuda_available"] = available in ("True", "Yes")
    elif "torch" in facts["packages"]:
        facts["torch"] = {"version": facts["packages"]["torch"], "error": "collect_env could not import torch"}
    return {key: value for key, value in facts.items() if value is not None}


def _architecture_in(name: str) -> dict[str, str]:
    found = re.search(r"gfx\w+", name)
    return {"architecture": found[0]} if found else {}
