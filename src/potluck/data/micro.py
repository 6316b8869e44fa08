"""Micro-batches: the loop's body runs on one piece of a share at a time, and the last piece ends the batch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from potluck.data.loader_pass import LoaderPass
from potluck.data.shares import Share, cut, span
from potluck.utils import tree
from potluck.utils.errors import PotluckError


class MicroBatches:
    def __init__(self, count: int) -> None:
        self.count = count
        self.models: list[nn.Module] = []
        #: Set while more pieces of a batch are to come: the saves to make after the last, one for each folder.
        self.postponed: dict[str, Callable[[], object]] | None = None

    def cut(self, batch: Any, loop: LoaderPass) -> Iterator[Any]:
        """Evaluation keeps no activations, so its batches stay whole, and `gather` keeps their order."""
        whole = loop.share
        assert whole is not None
        count = min(self.count, max(whole.sizes))
        if count == 1 or not torch.is_grad_enabled() or not any(map(_is_training, self.models)):
            yield batch
            return
        size = max(whole.size, 1)
        if tree.count_samples(batch) != size:
            raise PotluckError(
                f"micro_batches cannot cut this batch: its fields do not have an entry for each of its {size} "
                "samples. Use a smaller batch_size with accumulate instead."
            )
        table = [cut(theirs, (1.0,) * count) for theirs in whole.sizes]
        outer, postponed = self.postponed, dict[str, Callable[[], object]]()
        try:
            for number, sizes in enumerate(zip(*table, strict=True)):
                is_final = number == count - 1
                loop.share = Share(sizes, whole.rank, whole.is_last, whole.identity, number == 0, is_final, whole=whole)
                self.postponed = outer if is_final else postponed
                yield tree.slice_samples(batch, size, span(table[whole.rank], number))
        finally:
            self.postponed = outer
        loop.share, loop.batch_is_spent = whole, True
        for work in postponed.values():
            work()


def _is_training(model: nn.Module) -> bool:
    return model.training
