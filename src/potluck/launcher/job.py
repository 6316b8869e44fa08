"""What a launcher is asked to run, and on what: checked before any process starts or any machine is invited."""

import importlib.util
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from potluck.config import settings
from potluck.config.process_info import ProcessInfo
from potluck.hardware.count import count_accelerators, count_cores
from potluck.launcher.imports import outside_imports
from potluck.utils import shell
from potluck.utils.errors import PotluckError, SettingError
from potluck.utils.log import say

MOST_RANKS = 256
_HINTS = {
    ("lightning", "pytorch_lightning"): "for Lightning, pass strategy=potluck.lightning.PotluckStrategy() to Trainer.",
    ("keras", "tensorflow"): "for Keras, use potluck.keras.strategy(), or pass potluck.keras.PoolCallback() to fit.",
}


@dataclass(frozen=True)
class Job:
    """One machine's part of a run."""

    script: str
    arguments: list[str] = field(default_factory=list)
    ranks: int = 1
    cpu: bool = False
    virtual: bool = False
    #: For each rank; None leaves it to torch.
    threads: int | None = None
    shares: list[float] | None = None
    #: What makes virtual devices behave like real ones. `link` is bytes a second, and a round trip in seconds.
    memory: list[int] | None = None
    speeds: list[float] | None = None
    link: tuple[float, float] | None = None
    environment: dict[str, str] = field(default_factory=dict)
    #: A file for all that the workers print, in place of the launcher's own streams.
    output: str | None = None
    #: The workers' working folder, if it is not the launcher's.
    folder: str | None = None
    #: The files in that folder that came from a pool's host.
    fetched: frozenset[Path] = frozenset()
    #: The workers' interpreter, if it is not the launcher's.
    python: str | None = None
    #: `script` names a module.
    is_module: bool = False
    #: `script` only calls a notebook's function, and what the workers print must reach the cell.
    is_from_a_cell: bool = False
    #: The settings for `Run` that were given as flags.
    command_line: dict[str, Any] = field(default_factory=dict)

    def process_infos(self, first_rank: int, world_size: int, **common: Any) -> list[ProcessInfo]:
        common = {"cpu": self.cpu, "virtual": self.virtual, "command_line": self.command_line, **common}
        common["memories"] = self.memory
        caps: Sequence[int | None] = self.memory or [None] * self.ranks
        return [
            ProcessInfo(first_rank + local, world_size, local, self.ranks, memory=caps[local], speed=speed, **common)
            for local, speed in enumerate(self.speeds or [1.0] * self.ranks)
        ]

    def may_need_one_process(self) -> bool:
        """TensorFlow drives all its devices from one."""
        return self.ranks > 1 and "potluck.keras" in self._imports()

    def hint(self) -> str | None:
        """For a script that made no use of Potluck."""
        libraries = {name.partition(".")[0] for name in self._imports()}
        return next((hint for names, hint in _HINTS.items() if libraries.intersection(names)), None)

    def _imports(self) -> set[str]:
        script = Path(self.script).resolve()
        return set() if self.is_module else outside_imports(script, script.parent)

    def require_shares_for(self, count: int, noun: str) -> None:
        if self.shares is not None and len(self.shares) != count:
            example = ",".join(["2", *["1"] * (count - 1)])
            raise SettingError(
                f"--shares has {_counted(len(self.shares), 'number')}, but the run has {_counted(count, noun)}. "
                f"Give one for each {noun}, such as --shares {example}."
            )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def plan_job(
    script: str,
    arguments: list[str],
    flags: Mapping[str, Any],
    cpu: bool,
    environment: Mapping[str, str] | None = None,
    is_module: bool = False,
) -> Job:
    _require_module(script) if is_module else _require_script(script)
    given = settings.checked(flags, settings.as_flag)
    stored = settings.read_file()
    # A device count on the command line replaces both of the file's.
    counts = given if given.keys() & {"devices", "virtual"} else stored
    devices, virtual = counts.get("devices"), counts.get("virtual")
    if devices and virtual:
        raise SettingError("--devices and --virtual exclude each other: the first uses real devices, the second one.")
    ranks = virtual or _count_ranks(devices, cpu, environment)
    if ranks > MOST_RANKS:
        raise SettingError(f"{ranks} ranks are too many for one machine: each is a process. Use {MOST_RANKS} at most.")
    asked = stored | given
    if "stock_trainer" in asked:
        # All machines need it before they connect, so it travels as a flag does.
        given["stock_trainer"] = asked["stock_trainer"]
    speeds, memory = asked.get("speeds"), asked.get("memory")
    memory = [memory] * ranks if isinstance(memory, int) else memory
    for flag, values in (("--speeds", speeds), ("--memory", memory)):
        if values and len(values) != ranks:
            raise SettingError(
                f"{flag} has {_counted(len(values), 'number')} for {_counted(ranks, 'device')}. Give one each."
            )
    if speeds and max(speeds) > 1:
        say(f"--speeds can only slow a device, so {max(speeds):g} stands for full speed.")
        speeds = [speed / max(speeds) for speed in speeds]
    if "link" in asked and ranks == 1:
        raise SettingError("--link is the network between virtual devices, and there is one. Add --virtual 2.")
    divides = ranks > 1 and "OMP_NUM_THREADS" not in {**os.environ, **(environment or {})}
    return Job(
        script,
        arguments,
        ranks,
        cpu,
        virtual=bool(virtual),
        threads=max(1, count_cores() // ranks) if divides else None,
        shares=asked.get("shares"),
        memory=memory,
        speeds=speeds,
        link=asked.get("link"),
        environment=dict(environment or {}),
        is_module=is_module,
        command_line={key: value for key, value in given.items() if key in settings.Settings.__dataclass_fields__},
    )


def _require_script(script: str) -> None:
    path = Path(script)
    if path.is_dir():
        raise PotluckError(f"{script} is a folder. Give the path of the Python script to run.")
    if not path.is_file():
        if path.stem.startswith("python") and shutil.which(script):
            raise PotluckError(f"leave out `{script}`: give the script alone, and Potluck starts Python itself.")
        raise PotluckError(f"the script {script} does not exist (looked in {path.absolute().parent}). Check its path.")
    if path.suffix == ".ipynb":
        export = shell.join("jupyter", "nbconvert", "--to", "script", script)
        raise PotluckError(f"{script} is a notebook. Export it as a script: {export}")


def _require_module(name: str) -> None:
    """Only its top package is looked for, since finding the rest would run that package's code here."""
    top = name.partition(".")[0]
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise PotluckError(f"-m takes a module's name, such as project.train, not {name}. For a file, leave out -m.")
    if not (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)):
        raise PotluckError(f"there is no module {top} in {os.getcwd()} or among the installed ones. Check its name.")


def _count_ranks(devices: int | None, cpu: bool, environment: Mapping[str, str] | None) -> int:
    if cpu or devices == 1:
        return devices or 1
    found = count_accelerators(environment)
    if devices is None:
        return found or 1
    if not found:
        say(f"PyTorch sees no accelerator, so --devices {devices} runs {devices} processes on the CPU.")
    elif devices > found:
        raise SettingError(
            f"--devices is {devices}, but PyTorch sees {_counted(found, 'accelerator')}. "
            f"Use --devices {found}, or --virtual {devices} to put {devices} ranks on one."
        )
    return devices
