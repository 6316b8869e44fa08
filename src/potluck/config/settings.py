"""A run's settings. The command line beats code, which beats potluck.toml."""

import difflib
import math
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from potluck.config.sync_methods import SYNC_METHODS
from potluck.utils.errors import SettingError
from potluck.utils.text import decode

FILE_NAME = "potluck.toml"
PRECISIONS = ("fp32", "bf16", "fp16", "auto", "bf16-forced", "fp16-forced")
STRATEGIES = ("replicate", "shard", "split", "auto")
TRACKERS = ("stdout", "tensorboard", "wandb", "mlflow")

_PREFIXES = {"k": 1, "m": 2, "g": 3, "t": 4}
_BYTES = {p + unit: base**n for p, n in _PREFIXES.items() for unit, base in (("ib", 1024), ("", 1024), ("b", 1000))}
_RATES = {p + unit: 1000**n / 8 for p, n in _PREFIXES.items() for unit in ("bit", "bit/s", "bps", "b/s")}
_TIMES = {"ms": 1e-3, "s": 1.0}


@dataclass(frozen=True)
class Settings:
    """What `Run` was asked for. None means that nobody asked."""

    precision: str | None = None
    strategy: str | None = None
    sync: str | None = None
    replicas: int | None = None
    accumulate: int | None = None
    micro_batches: int | None = None
    activation_checkpointing: bool | None = None
    offload_optimizer: bool | None = None
    fused_loss: bool | None = None
    stream_frozen: bool | None = None
    pipeline: int | None = None
    checkpoint_dir: str | None = None
    checkpoint_every: int | None = None
    checkpoint_keep: int | None = None
    log_to: list[str] | None = None
    progress: bool | None = None
    stock_trainer: bool | None = None


def nearest(word: object, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word).lower(), list(choices), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


def one_of(choices: tuple[str, ...]) -> Callable[[str, Any], str]:
    def check(name: str, value: Any) -> str:
        if (word := value.strip().lower() if isinstance(value, str) else value) not in choices:
            raise SettingError(f"{name} is {value!r}; use one of {', '.join(choices)}.{nearest(value, choices)}")
        return str(word)

    return check


def mixed_precision(name: str, value: Any) -> str:
    """A precision under Accelerate's name for it. YAML reads a bare `no` as false."""
    word = "no" if value is False else str(getattr(value, "value", value)).lower()
    if word == "fp8":
        raise SettingError(f"{name} is 'fp8', which Potluck does not run. Use bf16.")
    return "fp32" if word == "no" else one_of(("no", *PRECISIONS))(name, word)


def whole_number(name: str, value: Any) -> int:
    value = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise SettingError(f"{name} is {value!r}; use a whole number, 1 or more.")
    return int(value)


def positive_numbers(name: str, value: Any) -> list[float]:
    try:
        numbers = [float(part) for part in (re.split("[,:]", value) if isinstance(value, str) else value)]
    except (TypeError, ValueError):
        numbers = []
    if not numbers or not all(math.isfinite(number) and number > 0 for number in numbers):
        raise SettingError(f"{name} is {value!r}; use numbers above zero with commas between them, such as 3,1.")
    return numbers


def folder_path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value) or "://" in str(value):
        raise SettingError(f"{name} is {value!r}; use the path of a folder on this machine.")
    if re.search(r"[\x00-\x1f]", str(value)):
        raise SettingError(
            f"{name} is {value!r}, which holds a control character: between double quotes, a backslash starts one. "
            "Write the path with forward slashes."
        )
    return os.path.expanduser(value)


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise SettingError(f"{name} is {value!r}; use true or false.")
    return value


def _trackers(name: str, value: Any) -> list[str]:
    parts = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    targets = [str(part).strip() for part in parts]
    for target in targets:
        if not target.endswith(".jsonl") and target.partition(":")[0] not in TRACKERS:
            choices = f"a .jsonl file, {', '.join(TRACKERS)}"
            raise SettingError(f"{name} has {target!r}; use any of {choices}.{nearest(target, TRACKERS)}")
    return targets


def _quantity(text: Any, units: Mapping[str, float]) -> float | None:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z/]+)\s*", str(text).lower())
    return float(found[1]) * units[found[2]] if found and found[2] in units else None


def size_in_bytes(name: str, value: Any) -> int:
    if not (size := int(_quantity(value, _BYTES) or 0)):
        raise SettingError(f"{name} is {value!r}; use a size with its unit, such as 2GiB or 500MB.")
    return size


def _memory(name: str, value: Any) -> int | list[int]:
    """One size for all devices, or one for each."""
    parts = value if isinstance(value, list) else str(value).split(",")
    sizes = [int(_quantity(part, _BYTES) or 0) for part in parts]
    if not sizes or not all(sizes):
        raise SettingError(f"{name} is {value!r}; use a size with its unit, such as 2GiB or 500MB.")
    return sizes if len(sizes) > 1 else sizes[0]


def _link(name: str, value: Any) -> tuple[float, float]:
    """Bytes a second, and the round trip in seconds."""
    if re.search(r"B(ps|PS|/[sS])", str(value)):
        raise SettingError(f"{name} is {value!r}, and a capital B means bytes. Give bits: 1 MB/s is 8mbit.")
    parts = str(value).split(",")
    rates, delays = ([n for part in parts if (n := _quantity(part, units)) is not None] for units in (_RATES, _TIMES))
    if len(rates) > 1 or len(delays) > 1 or len(rates + delays) < len(parts) or 0 in rates:
        raise SettingError(f"{name} is {value!r}; use a speed, a round trip or both, such as 20mbit,80ms.")
    return rates[0] if rates else math.inf, delays[0] if delays else 0.0


def _sync(name: str, value: Any) -> str:
    return one_of((*SYNC_METHODS, "auto"))(name, value)


class Setting(NamedTuple):
    #: Takes the name as the user wrote it, and the value. It returns the value as it is used, or raises.
    check: Callable[[str, Any], Any]
    #: For potluck.toml: what it does, what holds without it, and a value to show.
    meaning: str
    default: str
    example: Any
    #: All ranks use rank 0's value.
    follows_main: bool = False


SETTINGS = {
    "precision": Setting(
        one_of(PRECISIONS), "fp32, bf16, fp16, or auto for the fastest safe one on each device.", "fp32", "auto"
    ),
    "strategy": Setting(
        one_of(STRATEGIES),
        "replicate, shard, split, or auto for the simplest that fits.",
        "replicate",
        "auto",
        follows_main=True,
    ),
    "devices": Setting(whole_number, "How many accelerators to use.", "all accelerators, or else the CPU", 2),
    "virtual": Setting(whole_number, "Ranks on one device, in place of devices.", "none", 2),
    "shares": Setting(positive_numbers, "Each device's part of a batch.", "by measured speed", [3, 1]),
    "sync": Setting(_sync, "exact, compressed, local or auto.", "exact; auto in a pool", "exact", follows_main=True),
    "replicas": Setting(whole_number, "Copies of a sharded or split model.", "1", 2, follows_main=True),
    "accumulate": Setting(whole_number, "Batches to a step.", "1", 4, follows_main=True),
    "micro_batches": Setting(
        whole_number, "Pieces to run each share in, to need less memory.", "1", 2, follows_main=True
    ),
    "activation_checkpointing": Setting(
        _switch, "Run each block again in backward, to need less memory.", "false", True, follows_main=True
    ),
    "offload_optimizer": Setting(
        _switch, "Keep the optimizer's state in the CPU's memory.", "false", True, follows_main=True
    ),
    "fused_loss": Setting(_switch, "Never hold all the logits.", "false", True, follows_main=True),
    "stream_frozen": Setting(
        _switch, "Keep frozen weights in the CPU's memory until their block runs.", "false", True, follows_main=True
    ),
    "pipeline": Setting(
        whole_number, "Under split, pieces of a batch in flight at once.", "by the batch's size", 4, follows_main=True
    ),
    "checkpoint_dir": Setting(folder_path, "A folder to save in, and to resume from.", "none", "checkpoints"),
    "checkpoint_every": Setting(whole_number, "Steps between checkpoints.", "one each epoch", 500, follows_main=True),
    "checkpoint_keep": Setting(whole_number, "How many checkpoints to keep.", "3", 3),
    "log_to": Setting(
        _trackers,
        "For run.log: stdout, a .jsonl file, tensorboard, wandb or mlflow.",
        "stdout",
        ["stdout", "log.jsonl"],
    ),
    "progress": Setting(_switch, "A progress bar and a closing table.", "on under a launcher", False),
    "stock_trainer": Setting(_switch, "Leave Hugging Face's Trainer on Accelerate.", "false", True),
    "memory": Setting(_memory, "A cap on each device's memory, to rehearse a smaller card.", "none", "4GiB"),
    "speeds": Setting(
        positive_numbers, "Each device's part of its real speed, to rehearse slower ones.", "full speed", [1, 0.3]
    ),
    "link": Setting(_link, "The network between virtual devices, to rehearse a pool.", "none", "20mbit,80ms"),
}


def checked(values: Mapping[str, Any], naming: Callable[[str], str] = str) -> dict[str, Any]:
    """The settings that are set, validated. `naming` gives a key as the user wrote it."""
    for key in values.keys() - SETTINGS.keys():
        raise SettingError(f"{naming(key)} is not a setting.{nearest(key, SETTINGS)} Settings: {', '.join(SETTINGS)}.")
    return {key: SETTINGS[key].check(naming(key), value) for key, value in values.items() if value is not None}


def only_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in SETTINGS}


def as_flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def read_unchecked() -> dict[str, Any]:
    try:
        return tomllib.loads(decode(Path(FILE_NAME).read_bytes()))
    except FileNotFoundError:
        return {}
    except tomllib.TOMLDecodeError as error:
        fix = 'Put words between quotes, as in precision = "bf16", and write paths with forward slashes.'
        raise SettingError(f"cannot read {FILE_NAME}: {error}. {fix}") from None
    except (OSError, ValueError) as error:
        raise SettingError(f"cannot read {FILE_NAME}: {error}. Correct the file or remove it.") from None


def read_file() -> dict[str, Any]:
    """The settings in the working folder's potluck.toml, if it has one."""
    return checked(read_unchecked(), lambda key: f"{key} in {FILE_NAME}")


def resolve(command_line: Mapping[str, Any], code: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """The settings in force, and a note for each one in code that the command line overrules."""
    code = checked(code)
    notes = [
        f"{as_flag(key)} {command_line[key]} overrules {key}={value!r} in the script."
        for key, value in code.items()
        if command_line.get(key, value) != value
    ]
    merged = {**read_file(), **code, **command_line}
    if merged.get("checkpoint_every") and not merged.get("checkpoint_dir"):
        raise SettingError("checkpoint_every is set, but checkpoint_dir is not. Name the folder to save in.")
    return Settings(**{key: merged.get(key) for key in Settings.__dataclass_fields__}), notes
