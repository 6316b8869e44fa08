"""A bar for bytes that come from another machine."""

import sys
import time
from typing import Any, Self

from potluck.utils.log import say
from potluck.utils.units import as_size

_WIDTH = 20
_LINE_SECONDS = 5.0


class TransferBar:
    """Redrawn on a terminal; in a pipe, a line now and then, and one at the end."""

    def __init__(self, label: str, total: int, shows: bool = True) -> None:
        self._label = label
        self._total = total
        self._shows = shows
        self._done = 0
        self._shown = time.monotonic()
        self._live: Any = None

    def __enter__(self) -> Self:
        if self._shows and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

            label, size = (
                TextColumn(text, markup=False) for text in ("{task.description}", f"of {as_size(self._total)}")
            )
            columns = label, BarColumn(_WIDTH), TaskProgressColumn(), size
            self._live = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
            self._task = self._live.add_task(f"potluck: {self._label}", total=self._total)
            self._live.start()
            # A killed process could not show it again.
            self._live.console.show_cursor(True)
        return self

    def __exit__(self, *_: Any) -> None:
        self._print_line() if self._live is None else self._live.stop()

    def advance(self, size: int) -> None:
        self._done += size
        if self._live is not None:
            self._live.advance(self._task, size)
        elif time.monotonic() - self._shown >= _LINE_SECONDS:
            self._print_line()

    def _print_line(self) -> None:
        self._shown = time.monotonic()
        part = self._done / self._total if self._total else 1.0
        if self._shows:
            say(f"{self._label} [{'#' * int(part * _WIDTH):-<{_WIDTH}}] {part:4.0%} of {as_size(self._total)}")
