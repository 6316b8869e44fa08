"""Commands for people to paste. On Windows, one spelling must serve both cmd and PowerShell."""

import re
import shlex
import sys

ON_WINDOWS = sys.platform == "win32"
_PLAIN_ON_WINDOWS = re.compile(r"[\w./\\:+=~-]+")


def join(program: str, *arguments: str, windows: bool = ON_WINDOWS) -> str:
    if not windows:
        return shlex.join([program, *arguments])
    # PowerShell takes a line that begins with a quotation mark for a string. So only the folders that need it get one.
    quoted = "\\".join(quote_for_windows(part) if part else "" for part in program.split("\\"))
    return " ".join([quoted, *map(quote_for_windows, arguments)])


def quote_for_windows(word: str) -> str:
    """Both shells keep what is in double quotation marks, apart from their variables."""
    return word if _PLAIN_ON_WINDOWS.fullmatch(word) else '"{}"'.format(word.replace('"', '""'))
