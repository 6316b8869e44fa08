"""Reads the main thread's stack from another thread.

Walking `sys._current_frames()` while that thread runs can crash Python 3.11. faulthandler makes no frame objects.
"""

import faulthandler
import re
import tempfile
import threading

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (\S+)')
_ESCAPE = re.compile(r"\\(?:x([89a-f][0-9a-f])|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def main_stack() -> list[tuple[str, int, str]]:
    """Each frame's file, line and function, from the innermost outwards."""
    try:
        with tempfile.TemporaryFile() as file:
            faulthandler.dump_traceback(file, all_threads=True)
            file.seek(0)
            threads = file.read().decode(errors="replace").replace("\r", "").split("\n\n")
    except OSError:
        return []
    heading = re.compile(rf"Thread 0x0*{threading.main_thread().ident:x} ")
    frames = _FRAME.findall(next(filter(heading.match, threads), ""))
    return [(_ESCAPE.sub(_unescaped, path), int(line), function) for path, line, function in frames]


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1] or escape[2] or escape[3], 16))
