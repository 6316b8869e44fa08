"""Writes potluck.toml, and says where each setting comes from."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from potluck.config import settings
from potluck.utils.errors import PotluckError

#: Each setting's meaning, what holds without it, and a value to show.
GUIDE: dict[str, tuple[str, str, Any]] = {
    "precision": ("fp32, bf16, fp16, or auto for the fastest safe one on each device.", "fp32", "auto"),
    "strategy": ("replicate, shard, split, or auto for the simplest that fits.", "replicate", "auto"),
    "devices": ("How many accelerators to use.", "all accelerators, or else the CPU", 2),
    "virtual": ("Ranks on one device, in place of devices.", "none", 2),
    "shares": ("Each device's part of a batch.", "by measured speed", [3, 1]),
    "sync": ("exact, compressed, local or auto.", "exact; auto in a pool", "exact"),
    "replicas": ("Copies of a sharded or split model.", "1", 2),
    "accumulate": ("Batches to a step.", "1", 4),
    "micro_batches": ("Pieces to run each share in, to need less memory.", "1", 2),
    "activation_checkpointing": ("Run each block again in backward, to need less memory.", "false", True),
    "offload_optimizer": ("Keep the optimizer's state in the CPU's memory.", "false", True),
    "fused_loss": ("Never hold all the logits.", "false", True),
    "checkpoint_dir": ("A folder to save in, and to resume from.", "none", "checkpoints"),
    "checkpoint_every": ("Steps between checkpoints.", "one each epoch", 500),
    "checkpoint_keep": ("How many checkpoints to keep.", "3", 3),
    "log_to": ("For run.log: stdout, a .jsonl file, tensorboard, wandb or mlflow.", "stdout", ["stdout", "log.jsonl"]),
    "progress": ("A progress bar and a closing table.", "on under a launcher", False),
    "memory": ("A cap on each device's memory, to rehearse a smaller card.", "none", "4GiB"),
    "speeds": ("Each device's part of its real speed, to rehearse slower ones.", "full speed", [1, 0.3]),
    "link": ("The network between virtual devices, to rehearse a pool.", "none", "20mbit,80ms"),
}


def as_toml(values: Mapping[str, Any], hardware: str) -> str:
    lines = [
        "# Potluck's settings for scripts that start in this folder. Flags and Run(...) overrule them.",
        f"# Written by `potluck config` on a machine with {hardware}.",
    ]
    for name, (meaning, default, example) in GUIDE.items():
        setting = f"{name} = {_spelt(values[name])}" if name in values else f"# {name} = {_spelt(example)}"
        lines += ["", f"# {meaning} Default: {default}.", setting]
    return "\n".join(lines) + "\n"


def write(text: str) -> Path | None:
    """Gives the place of the earlier file, if there was one that differed."""
    path, backup = Path(settings.FILE_NAME), None
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if path.exists() and path.read_bytes() != text.encode():
            names = (path.with_name(f"{path.name}.bak{number or ''}") for number in range(10**6))
            shutil.copy2(path, backup := next(name for name in names if not name.exists()))
        draft.write_bytes(text.encode())
        draft.replace(path)
    except OSError as error:
        if os.path.exists(draft):
            draft.unlink()
        raise PotluckError(f"cannot write {path.absolute()}: {error.strerror}. Work in another folder.") from None
    return backup


def sources(stored: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each setting, its value, and where that comes from."""
    return [
        (name, _spelt(stored[name]), settings.FILE_NAME) if name in stored else (name, default, "default")
        for name, (_, default, _) in GUIDE.items()
    ]


def _spelt(value: Any) -> str:
    """Strings, numbers, booleans and lists are written alike in JSON and TOML."""
    return json.dumps(value, ensure_ascii=False)
