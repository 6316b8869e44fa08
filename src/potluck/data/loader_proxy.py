"""What `PreparedLoader` and the loader of `potluck.accelerate` share. Each has its own rule for batches."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from potluck.utils.compat import torch_compat


class DistributedBatchSampler:
    """Takes the place of a DataLoader's sampler, and yields this rank's indices.

    Persistent workers keep their sampler, so this object outlives each pass, and `start` is set anew for each.
    """

    start: Callable[[], Iterator[Any]]

    def __init__(self, source: Any) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        return self.start()

    def __len__(self) -> int:
        return len(self._source)


class LoaderProxy(DataLoader[Any]):
    """Has the attributes of the user's loader, and loads through a changed copy of it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        # No `super().__init__`: this is a DataLoader only so that libraries which check the type accept it.
        self._plain = loader
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._source: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._own_sampler = DistributedBatchSampler(self._source)

    def __getattr__(self, name: str) -> Any:
        if name == "_plain":
            raise AttributeError(name)
        return getattr(self._plain, name)

    def _copy_loader(self, **changes: Any) -> DataLoader[Any]:
        """A copy keeps a subclass, workers, pinning and every other option."""
        inner = copy.copy(self._plain)
        torch_compat.forget_workers(inner)
        if not self._is_stream:
            changes["sampler" if inner.batch_sampler is None else "batch_sampler"] = self._own_sampler
        # DataLoader forbids setting its samplers.
        vars(inner).update(changes, in_order=True)
        return inner
