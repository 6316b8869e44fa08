"""Tells the user's own code from libraries, so that a message can name a line of the script."""

import os
import sys
from types import FrameType

_PACKAGE = sys.modules["potluck"].__path__[0] + os.sep
_LIBRARIES = (
    _PACKAGE,
    os.path.dirname(os.__file__) + os.sep,
    "<frozen ",
    "<string>",
)
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def is_users_file(path: str) -> bool:
    return not path.startswith(_LIBRARIES) and not any(part in path for part in _INSTALLED)


def users_line(frame: FrameType | None) -> str:
    """`file:line` of the innermost frame, from `frame` outwards, that is the user's own code."""
    while frame is not None:
        if is_users_file(frame.f_code.co_filename):
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
