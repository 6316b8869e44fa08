"""What a rank's value counts for in `run.mean` and `run.log`."""

import numbers
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from potluck.data import results
from potluck.data.context import LoaderContext
from potluck.utils import tree


class MeanWeights:
    """After a loop, a value is taken to be from its last batch, as a leftover `loss` is.

    It may instead be a total that the script has kept over the loop. Where that would change the result, and the value
    is not the last loss, a note says so.
    """

    def __init__(self, context: LoaderContext) -> None:
        self._context = context
        self._last_loss: weakref.ref[Tensor] | None = None

    def note_loss(self, loss: object) -> None:
        self._last_loss = weakref.ref(loss) if isinstance(loss, Tensor) else None

    def weight_of(self, value: Any, count: Any) -> float:
        """Collective after a loop."""
        tracker, comm = self._context.loop_tracker, self._context.comm
        share, loop = tracker.share, tracker.finished
        if share is not None or loop is None or loop.share is None or comm.size == 1:
            return results.weight_of(share, count)
        numbers_given, loss = _numbers_in(value), self._last_loss and self._last_loss()
        is_last_loss = loss is not None and loop.has_trained and _numbers_in(loss)[0] in numbers_given
        if count is not None:
            return results.weight_of(loop.share if is_last_loss else None, count)
        is_proportional = loop.share.size * (loop.samples - loop.start.samples) == loop.own_samples * loop.share.total
        losses, proportional, values = zip(
            *comm.all_gather_json("run.mean", [is_last_loss, is_proportional, " ".join(numbers_given)]), strict=True
        )
        if not all(losses) and not all(proportional) and len(set(values)) > 1:
            self._context.notes.once(
                "a mean over the ranks came after a loader's loop, so it is weighted by the last batch's shares. "
                "If the value is a total over the loop, pass count=, the number of samples that this rank added up."
            )
        return results.weight_of(loop.share, None)


def _numbers_in(value: Any) -> list[str]:
    """As text, under which NaN equals itself. An array is known by its sum."""
    leaves = [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tensor | np.ndarray | numbers.Real)]
    return [str(torch.as_tensor(leaf, dtype=torch.float32).detach().cpu().sum().item()) for leaf in leaves]
