"""People paste reports in public, so they hold no user names and no secrets."""

import contextlib
import getpass
import os
import re
from typing import Any

from potluck.hardware.diagnosis.system import VARIABLES

_HOMES = re.compile(r"(?:/mnt/[a-z]/Users|/home|/Users)/[^/\s:;'\"]+|[A-Za-z]:[\\/]+Users[\\/]+[^\\/:;'\"]+")
_SECRETS = re.compile(r"(?<=://)[^/\s@]+(?=@)|\b(?:hf_|ghp_|sk-|potluck1-)[\w-]{16,}")


def scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            _scrubbed_text(key): scrubbed(
                {k: v for k, v in part.items() if k in VARIABLES} if key == "env" and part else part
            )
            for key, part in value.items()
        }
    if isinstance(value, list | tuple):
        return [scrubbed(part) for part in value]
    return _scrubbed_text(value) if isinstance(value, str) else value


def _scrubbed_text(text: str) -> str:
    home = os.path.expanduser("~").rstrip("/\\")
    if len(home) > 3:
        text = re.sub(rf"(?<![\w/\\]){re.escape(home)}(?![\w.-])", "~", text)
    text = _SECRETS.sub("***", _HOMES.sub("~", text))
    with contextlib.suppress(OSError, KeyError, ImportError):
        user = "%USERNAME%" if os.name == "nt" else "${USER}"
        text = re.sub(rf"(?<=[/\\-]){re.escape(getpass.getuser())}(?=[/\\:;'\"\s]|$)", lambda _: user, text)
    return text
