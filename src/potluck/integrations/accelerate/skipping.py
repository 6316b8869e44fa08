"""`skip_first_batches`, for a prepared loader and for any other."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from potluck.integrations.accelerate.loader import AccelerateLoader
from potluck.utils.errors import SettingError


class _Skipping(DataLoader[Any]):
    def __init__(self, loader: DataLoader[Any], batches: int) -> None:
        vars(self).update(vars(loader), _whole=loader, _skipped=batches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return itertools.islice(vars(self)["_whole"], vars(self)["_skipped"], None)

    def __len__(self) -> int:
        return max(0, len(vars(self)["_whole"]) - int(vars(self)["_skipped"]))


def skip_first_batches(dataloader: DataLoader[Any], num_batches: int = 0) -> DataLoader[Any]:
    """A loader that starts after that many batches. A prepared one does not load them, unless it is a stream."""
    if num_batches < 0:
        raise SettingError(f"num_batches is {num_batches}; use a whole number, 0 or more.")
    if isinstance(dataloader, AccelerateLoader):
        return dataloader.skipping(num_batches)
    return _Skipping(dataloader, num_batches)
