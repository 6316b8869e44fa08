"""What is known about a machine. An absent key means unknown, and an absent `torch` means that it is not installed."""

import functools
import re
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

from potluck.utils import shell

Version = tuple[int, ...]
_OTHER_MAKERS = re.compile(r"\b(AMD|Radeon|Instinct|Apple|Intel)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Finding:
    code: str
    #: `error` means that something is broken.
    severity: Literal["error", "warning", "info"]
    evidence: str
    cause: str
    fix: str
    #: To type, in order.
    commands: tuple[str, ...] = ()

    def as_line(self) -> str:
        return f"{self.cause} {self.fix} {'; '.join(self.commands)}".strip()


@functools.cache
def tables() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("compatibility.toml").read_text(encoding="utf-8"))


def version(text: object, parts: int = 2) -> Version:
    """Its first numbers, so `2.4.0+cu121` gives (2, 4). Empty if it is unknown."""
    found = re.match(r"\s*v?(\d+(?:\.\d+)*)", str(text))
    return (*map(int, found[1].split(".")), 0, 0)[:parts] if found else ()


def spelt(numbers: Version) -> str:
    return ".".join(map(str, numbers))


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Version
    #: AMD's, such as gfx1030.
    architecture: str

    @property
    def is_nvidia(self) -> bool:
        return not self.architecture and not _OTHER_MAKERS.search(self.name)


class Facts:
    def __init__(self, known: Mapping[str, Any]) -> None:
        self.known = known
        self.os = {"darwin": "macos", "win32": "windows"}.get(name := str(known.get("os")).lower(), name)
        self.python = version(known.get("python"))
        self.driver = version(known.get("driver"), 1)
        self.torch: Mapping[str, Any] = known.get("torch") or {}
        self.env: Mapping[str, Any] = known.get("env") or {}
        self.packages = {re.sub(r"[_.]", "-", k.lower()): str(v) for k, v in (known.get("packages") or {}).items()}
        self.gpus = [_gpu(entry) for entry in known.get("gpus") or []]
        self.nvidia = [gpu for gpu in self.gpus if gpu.is_nvidia]
        self.torch_version = version(self.torch.get("version"))
        self.cuda = version(self.torch.get("cuda"))

    @property
    def is_cpu_build(self) -> bool:
        """`torch.version.cuda` tells, not the version's suffix, which PyPI's wheels lack."""
        if "cuda" not in self.torch:
            return str(self.torch.get("version")).endswith("+cpu")
        return not any(self.torch.get(kind) for kind in ("cuda", "hip", "xpu"))

    def least_driver(self, cuda: Version) -> Version:
        drivers = tables()["drivers"]
        entry = drivers.get(spelt(cuda)) or drivers.get(spelt(cuda[:1]))
        return (entry[self.os == "windows"],) if entry else ()

    def pip(self, verb: str, *arguments: str) -> str:
        """For the interpreter that was examined."""
        python = self.known.get("executable") or ("python" if self.os == "windows" else "python3")
        words = [f'"{word}"' if re.search(r"[*<>\[]", word) else word for word in arguments]
        if self.known.get("pip") is False:
            return " ".join(["uv pip", verb, "--python", self._quoted(python), *words])
        return " ".join([self._as_program(python), "-m pip", verb, *["-y"] * (verb == "uninstall"), *words])

    def set_variable(self, name: str, value: str | None) -> str:
        if self._in_powershell:
            return f"$env:{name}=" + ("$null" if value is None else f'"{value}"')
        if self.os == "windows":
            return f"set {name}={value or ''}"
        return f"unset {name}" if value is None else f"export {name}={value}"

    @property
    def _in_powershell(self) -> bool:
        """Variables are the one thing that it and cmd cannot spell alike."""
        return self.os == "windows" and self.known.get("shell") in ("powershell", "pwsh")

    def _quoted(self, path: str) -> str:
        """`~` stands for the home folder, whose name is kept out of reports."""
        if self.os != "windows":
            return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)
        path = re.sub(r"^~", "%USERPROFILE%", path)
        return shell.quote_for_windows(re.sub(r"%(USER\w+)%", r"${env:\1}", path) if self._in_powershell else path)

    def _as_program(self, path: str) -> str:
        if self.os == "windows" and not re.search(r"^~|%USER", path):
            return shell.join(path, windows=True)
        return "& " * self._in_powershell + self._quoted(path)


def _gpu(entry: Mapping[str, Any]) -> Gpu:
    name, architecture = str(entry.get("name") or "a GPU"), str(entry.get("architecture") or "").partition(":")[0]
    by_name = (capability for pattern, capability in tables()["capabilities"].items() if re.search(pattern, name))
    return Gpu(name, version(entry.get("capability")) or version(next(by_name, None)), architecture)
