"""The closing table: how each rank spent its training."""

import sys
import time

from potluck.data.callback import Callback
from potluck.data.context import LoaderContext
from potluck.data.loader_pass import LoaderPass
from potluck.distributed.process_group import at_clean_end
from potluck.hardware.memory import peak_bytes
from potluck.utils.tables import as_table
from potluck.utils.units import as_size

_HEADINGS = ("rank", "device", "share", "compute", "waiting", "sent", "peak memory")


class SummaryTable(Callback):
    """Shown when `run.epochs` ends, so that the script has the last word; failing that, when the script ends."""

    def __init__(self, context: LoaderContext, speaks: bool) -> None:
        self._context = context
        self._speaks = speaks
        self._stats = context.comm.stats
        self._began: dict[LoaderPass, tuple[float, float, int]] = {}
        self._samples = 0
        self._spent = [0.0, 0.0, 0.0]
        self._has_news = False
        at_clean_end(context.comm, self.show)

    def on_pass_start(self, loop: LoaderPass) -> None:
        # Loops that overlap are timed once.
        if not any(other.has_trained for other in self._began):
            self._began[loop] = self._readings()

    def on_pass_end(self, loop: LoaderPass) -> None:
        began = self._began.pop(loop, None)
        if began is not None and loop.has_trained:
            self._began.clear()
            self._samples += loop.own_samples
            self._spent = [
                total + now - then for total, now, then in zip(self._spent, self._readings(), began, strict=True)
            ]
            self._has_news = True

    def on_train_end(self, finished: bool) -> None:
        if finished:
            self.show()

    def show(self) -> None:
        if not self._has_news:
            return
        mine = [str(self._context.device), self._samples, *self._spent, peak_bytes(self._context.device)]
        self._samples, self._spent, self._has_news = 0, [0.0, 0.0, 0.0], False
        ranks = self._context.comm.all_gather_json("the closing table", mine)
        total = sum(row[1] for rank, row in enumerate(ranks) if rank not in self._context.comm.lost) or 1
        rows = [_HEADINGS] + [
            (
                str(rank),
                device,
                f"{samples / total:.0%}",
                f"{seconds - waited:.1f} s",
                f"{waited:.1f} s",
                *map(as_size, sizes),
            )
            for rank, (device, samples, seconds, waited, *sizes) in enumerate(ranks)
            if rank not in self._context.comm.lost
        ]
        if self._speaks:
            sys.stderr.write(as_table(rows) + "\n")
            sys.stderr.flush()

    def _readings(self) -> tuple[float, float, int]:
        return time.perf_counter(), self._stats.waited, self._stats.sent
