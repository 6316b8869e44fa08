"""The closing table: how each rank spent its training."""

import sys
import time

from potluck.data.loader import Table
from potluck.data.loop_tracker import Pass, Watcher
from potluck.distributed.process_group import at_clean_end
from potluck.hardware.memory import peak_bytes
from potluck.utils.errors import as_size
from potluck.utils.tables import as_table

_HEADINGS = ("rank", "device", "share", "compute", "waiting", "sent", "peak memory")


class Summary(Watcher):
    """Shown when `run.epochs` ends, so that the script has the last word; failing that, when the script ends."""

    def __init__(self, table: Table, speaks: bool) -> None:
        self._table = table
        self._speaks = speaks
        self._usage = table.group.usage
        self._began: dict[Pass, tuple[float, float, int]] = {}
        self._samples = 0
        self._spent = [0.0, 0.0, 0.0]
        self._has_news = False
        at_clean_end(table.group, self.show)

    def pass_began(self, loop: Pass) -> None:
        # Loops that overlap are timed once.
        if not any(other.has_trained for other in self._began):
            self._began[loop] = self._readings()

    def pass_ended(self, loop: Pass) -> None:
        began = self._began.pop(loop, None)
        if began is not None and loop.has_trained:
            self._began.clear()
            self._samples += loop.own_samples
            self._spent = [
                total + now - then for total, now, then in zip(self._spent, self._readings(), began, strict=True)
            ]
            self._has_news = True

    def epochs_ended(self, finished: bool) -> None:
        if finished:
            self.show()

    def show(self) -> None:
        if not self._has_news:
            return
        mine = [str(self._table.device), self._samples, *self._spent, peak_bytes(self._table.device)]
        self._samples, self._spent, self._has_news = 0, [0.0, 0.0, 0.0], False
        ranks = self._table.group.meet_json("the closing table", mine)
        total = sum(samples for _, samples, *_ in ranks) or 1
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
        ]
        if self._speaks:
            sys.stderr.write(as_table(rows) + "\n")
            sys.stderr.flush()

    def _readings(self) -> tuple[float, float, int]:
        return time.perf_counter(), self._usage.waited, self._usage.sent
