"""Finds losses and metrics that do not count the samples as `run.backward` and the loaders do."""

import functools
import sys
import weakref
import zlib
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from potluck.data.callback import Callback
from potluck.data.context import LoaderContext
from potluck.data.loader_pass import LoaderPass
from potluck.data.shares import Share
from potluck.distributed import current_call
from potluck.utils import wire


class TwoLoadersGuard(Callback):
    """A loss has one weight. That is right for two loaders' batches only if both were cut in the same proportions."""

    def __init__(self, context: LoaderContext) -> None:
        self._context = context
        self._looked_at = 0
        #: The passes that have fed the main one's losses. `itertools.cycle` replays one after it has ended.
        self._companions: dict[str, LoaderPass] = {}

    def after_backward(self) -> None:
        tracker = self._context.loop_tracker
        if len(tracker.open) > 1:
            fresh = [loop for loop in tracker.open if loop.may_train and loop.yielded_at > self._looked_at]
            self._companions |= {loop.name: loop for loop in fresh if len(fresh) > 1}
        self._looked_at = tracker.moment
        if (share := tracker.share) is None or not self._companions:
            return
        for other in (loop.share for loop in self._companions.values()):
            if other is not None and not _are_proportional(share, other):
                self._companions.clear()
                self._context.notes.warn(
                    "two loaders feed one loss, and their batches were cut differently among the ranks, so the samples "
                    "are weighted unequally. Use batch sizes that are multiples of the number of devices, "
                    "drop_last=True, and equal --shares."
                )
                return

    def on_pass_end(self, loop: LoaderPass) -> None:
        if not any(other.name in self._companions for other in self._context.loop_tracker.open):
            self._companions.clear()


def _are_proportional(one: Share, other: Share) -> bool:
    return all(mine * other.total == theirs * one.total for mine, theirs in zip(one.sizes, other.sizes, strict=False))


def look_for_same_batch(context: LoaderContext, loss: Tensor) -> None:
    """Collective, for a backward outside any loader's loop."""
    losses = context.comm.one_per_share(context.comm.all_gather_json("comparing the losses", loss.item()))
    if len(losses) > 1 and len(set(losses)) == 1 and losses[0]:
        context.notes.warn(
            "every rank has the same loss, so all train on the same batch, and more devices add nothing. Write "
            "`for batch in run.steps(n, draw_a_batch)`, which divides each batch, or loop over a prepared loader."
        )


class MetricsGuard(Callback):
    """torchmetrics sums its totals over the ranks by itself, and knows nothing of fillers or of `run.gather`."""

    newest: ClassVar[Callable[[], "MetricsGuard | None"]] = type(None)

    def __init__(self, context: LoaderContext) -> None:
        self._context = context
        self._latest: LoaderPass | None = None
        MetricsGuard.newest = weakref.ref(self)

    def on_pass_start(self, loop: LoaderPass) -> None:
        self._latest, metric = loop, getattr(sys.modules.get("torchmetrics"), "Metric", None)
        if metric is not None and not hasattr(metric.sync, "__wrapped__"):
            metric.sync = _watching(metric.sync)

    def before_sync(self, metric: Any) -> None:
        """Collective, as the sync itself is."""
        context, loop = self._context, self._latest
        if loop is None or sys.is_finalizing() or context.comm.cpu_group is None:
            return
        fix = "Build it with sync_on_compute=False, and update it with the results of run.gather."
        if context.loop_tracker.gathered_at > loop.opened_at or context.comm.ranks_per_share > 1:
            checksum = zlib.crc32(wire.encode(metric.metric_state))
            if len(set(context.comm.all_gather_json("a metric's compute", checksum))) < context.comm.size:
                context.notes.warn(f"a torchmetrics metric adds up ranks that hold the same samples. {fix}")
                return
        if loop.had_filler:
            context.notes.warn(f"a torchmetrics metric counts the filler of a short batch as a sample. {fix}")


def _watching(sync: Any) -> Any:
    @functools.wraps(sync)
    def watched(metric: Any, *args: Any, **options: Any) -> Any:
        is_over_all_ranks = options.get("should_sync", True) and not (args or options.get("process_group"))
        if is_over_all_ranks and (guard := MetricsGuard.newest()) is not None:
            guard.before_sync(metric)
        # It looks the group up each time, so a pool's members may still change.
        before = current_call.script_has_collectives
        try:
            return sync(metric, *args, **options)
        finally:
            current_call.script_has_collectives = before

    return watched
