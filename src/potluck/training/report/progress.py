"""The progress bar: redrawn in place on a terminal, and a plain line now and then in a pipe or a file."""

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from potluck.data.callback import Callback
from potluck.data.epoch_tracker import EpochTracker
from potluck.data.loader_pass import LoaderPass
from potluck.training.step import StepEngine
from potluck.utils.compat import tqdm_compat
from potluck.utils.log import say

_WIDTH = 20
_REDRAW_SECONDS = 0.2
_FIRST_LINE_SECONDS, _LAST_LINE_SECONDS = 5.0, 60.0


def as_clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class ProgressBar(Callback):
    def __init__(
        self,
        epoch_tracker: EpochTracker,
        engine: StepEngine,
        machines: Callable[[], str] | None,
        planned_steps: Callable[[], int | None],
        accumulate: int,
    ) -> None:
        """`machines` gives a table to show under the bar."""
        self._planned_steps = planned_steps
        self._accumulate = accumulate
        self._machines = machines
        self._epoch_tracker = epoch_tracker
        self._engine = engine
        self._on_terminal = sys.stderr.isatty()
        self._live: Any = None
        self._gap = _REDRAW_SECONDS if self._on_terminal else _FIRST_LINE_SECONDS
        self._due = 0.0
        self._samples = self._batches = 0
        #: Recent (time, samples, batches), from which speed is read.
        self._marks: deque[tuple[float, int, int]] = deque(maxlen=100 if self._on_terminal else 3)
        self._last: LoaderPass | None = None

    def on_batch_end(self, loop: LoaderPass) -> None:
        if not loop.has_trained or loop.share is None or loop is not (self._last or loop):
            return
        self._last = loop
        # Not `share.total`, whose call shows in a tiny model's step.
        self._samples += sum(loop.share.sizes)
        self._batches += 1
        if (now := time.monotonic()) >= self._due:
            self._marks.append((now, self._samples, self._batches))
            if len(self._marks) > 1:
                self._show(self._line(loop))
                self._gap = self._gap if self._on_terminal else min(2 * self._gap, _LAST_LINE_SECONDS)
            self._due = now + self._gap

    def on_pass_end(self, loop: LoaderPass) -> None:
        if loop is not self._last:
            return
        self._last = None
        if self._epoch_tracker.epochs is None:
            self._erase()
        elif loop.is_finished and self._epoch_tracker.epoch + 1 == self._epoch_tracker.epochs and self._batches > 1:
            self._marks.append((time.monotonic(), self._samples, self._batches))
            self._erase()
            say(self._line(loop))

    def on_train_end(self, finished: bool) -> None:
        self._erase()

    def _line(self, loop: LoaderPass) -> str:
        seconds, samples, batches = (new - old for old, new in zip(self._marks[0], self._marks[-1], strict=True))
        epoch, epochs = (
            (0, 1) if self._epoch_tracker.epochs is None else (self._epoch_tracker.epoch, self._epoch_tracker.epochs)
        )
        parts = [f"step {self._engine.step}", f"{samples / max(seconds, 1e-9):,.1f} samples/s"]
        if self._epoch_tracker.epochs is not None:
            parts.insert(0, f"epoch {epoch + 1}/{epochs}")
        if (planned := self._planned_steps()) is not None:
            done = min(1.0, self._engine.step / max(planned, 1))
            left = (planned - self._engine.step) * self._accumulate * seconds / max(batches, 1)
            parts = [f"[{'#' * int(done * _WIDTH):-<{_WIDTH}}] {done:4.0%}", *parts[-2:], f"{as_clock(left)} left"]
        elif loop.length:
            done = min(1.0, (epoch + loop.batches / loop.length) / epochs)
            left = (1 - done) * epochs * loop.length * seconds / max(batches, 1)
            parts.insert(0, f"[{'#' * int(done * _WIDTH):-<{_WIDTH}}] {done:4.0%}")
            parts.append(f"{as_clock(left)} left{' in this pass' if self._epoch_tracker.epochs is None else ''}")
        return f"{'  '.join(parts)}\n{self._machines() if self._machines else ''}".rstrip()

    def _show(self, line: str) -> None:
        if not self._on_terminal:
            say(line)
        elif not tqdm_compat.has_visible_bar():
            from rich.console import Console
            from rich.live import Live
            from rich.text import Text

            if self._live is None:
                # What the script prints goes above the bar, unless it is bound for a file.
                options = {"auto_refresh": False, "transient": True, "redirect_stdout": sys.stdout.isatty()}
                self._live = Live(console=Console(file=sys.stderr, soft_wrap=True), **options)  # type: ignore[arg-type]
                self._live.start()
                # A killed process could not show it again.
                self._live.console.show_cursor(True)
            self._live.update(Text(line, no_wrap=True, overflow="crop"), refresh=True)

    def _erase(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None
