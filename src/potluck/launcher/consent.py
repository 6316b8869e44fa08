"""Asks the person at this machine."""

import builtins
import sys
from types import BuiltinFunctionType


def agrees(question: str) -> bool | None:
    """None if nobody is there to answer."""
    answer = _ask(f"{question} [y/N] ")
    return None if answer is None else answer.strip().lower() in ("y", "yes")


def _ask(question: str) -> str | None:
    if sys.stdin and sys.stdin.isatty():
        sys.stderr.write(question)
        sys.stderr.flush()
        return sys.stdin.readline()
    try:
        # A notebook's kernel replaces `input` with a box under the cell.
        return None if isinstance(builtins.input, BuiltinFunctionType) else input(question)
    except (EOFError, NotImplementedError):
        return None
