"""Writes potluck.toml, and says where each setting comes from."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from potluck.config import settings
from potluck.utils import atomic
from potluck.utils.errors import PotluckError


def as_toml(values: Mapping[str, Any], hardware: str) -> str:
    lines = [
        "# Potluck's settings for scripts that start in this folder. Flags and Run(...) overrule them.",
        f"# Written by `potluck config` on a machine with {hardware}.",
    ]
    for name, setting in settings.SETTINGS.items():
        line = f"{name} = {_spelt(values[name])}" if name in values else f"# {name} = {_spelt(setting.example)}"
        lines += ["", f"# {setting.meaning} Default: {setting.default}.", line]
    return "\n".join(lines) + "\n"


def write(text: str) -> Path | None:
    """Gives the place of the earlier file, if there was one that differed."""
    path, backup = Path(settings.FILE_NAME), None
    try:
        if path.exists() and path.read_bytes() != text.encode():
            names = (path.with_name(f"{path.name}.bak{number or ''}") for number in range(10**6))
            shutil.copy2(path, backup := next(name for name in names if not name.exists()))
        with atomic.replacing(path) as draft:
            draft.write_bytes(text.encode())
    except OSError as error:
        raise PotluckError(f"cannot write {path.absolute()}: {error.strerror}. Work in another folder.") from None
    return backup


def sources(stored: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each setting, its value, and where that comes from."""
    return [
        (name, _spelt(stored[name]), settings.FILE_NAME) if name in stored else (name, setting.default, "default")
        for name, setting in settings.SETTINGS.items()
    ]


def _spelt(value: Any) -> str:
    """Strings, numbers, booleans and lists are written alike in JSON and TOML."""
    return json.dumps(value, ensure_ascii=False)
