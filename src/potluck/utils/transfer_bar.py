"""A bar for bytes that come from another machine."""

import sys
import time
from typing import Any, Self

from potluck.utils.errors import as_size, say

_WIDTH = 20
_LINE_SECONDS = 5.0


class TransferBar:
    """Redrawn on a terminal; in a pipe, a line now and then, and one at the end."""

    def __init__(self, label: str, total: int, shows: bool = True) -> None:
        self._label = label
        self._total = total
        self._shows = shows
        self._on_terminal = sys.stderr.isatty()
        self._done = 0
        self._started = self._shown = time.monotonic()

    def __enter__(self) -> Self:
        self._draw() if self._on_terminal else None
        return self

    def __exit__(self, *_: Any) -> None:
        self._draw()
        if self._shows and self._on_terminal:
            sys.stderr.write("\n")

    def advance(self, size: int) -> None:
        self._done += size
        if time.monotonic() - self._shown >= (0.2 if self._on_terminal else _LINE_SECONDS):
            self._draw()

    def _draw(self) -> None:
        self._shown = time.monotonic()
        part = self._done / self._total if self._total else 1.0
        line = f"{self._label} [{'#' * int(part * _WIDTH):-<{_WIDTH}}] {part:4.0%} of {as_size(self._total)}"
        if self._shows and self._on_terminal:
            sys.stderr.write(f"\rpotluck: {line}")
            sys.stderr.flush()
        elif self._shows:
            say(line)
