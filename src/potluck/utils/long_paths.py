"""Windows limits a path to 260 characters unless its owner has lifted that, or the path has a prefix."""

import os
import sys
from pathlib import Path

_LIMIT = 260


def with_room(folder: str | Path, room: int) -> Path:
    """The absolute path of `folder`, in a form to which `room` more characters can be added."""
    path = str(Path(folder).absolute())
    # A folder's own limit is 12 lower.
    if sys.platform != "win32" or len(path) + room < _LIMIT - 12 or path.startswith("\\\\?\\"):
        return Path(path)
    path = os.path.abspath(path)
    return Path("\\\\?\\" + (f"UNC{path[1:]}" if path.startswith("\\\\") else path))
