"""What the user's samplers need in order to describe global batches."""

from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from potluck.errors import Notes


def _parts_of(loader: DataLoader[Any]) -> list[Any]:
    """The samplers, those that they wrap, and the data set."""
    found: dict[int, Any] = {}
    for part in (loader.batch_sampler, loader.sampler):
        while part is not None and id(part) not in found:
            found[id(part)] = part
            part = getattr(part, "sampler", None)
    return [*found.values(), loader.dataset]


def undo_distribution(loader: DataLoader[Any], notes: Notes) -> None:
    """Make a DistributedSampler cover all the data, which would otherwise be divided twice."""
    for part in _parts_of(loader):
        if isinstance(part, DistributedSampler) and part.num_replicas > 1:
            part.num_replicas, part.rank = 1, 0
            part.num_samples = part.total_size = len(part.dataset)  # type: ignore[arg-type]
            notes.once(
                "a loader's DistributedSampler now covers all the data, because Potluck divides each batch itself. "
                "batch_size is the global batch; read len(loader) after run.prepare."
            )


class EpochTeller:
    """Calls `set_epoch` before each pass, on whatever has it, unless the script turns out to do that itself."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._listeners = [part for part in _parts_of(loader) if callable(getattr(part, "set_epoch", None))]
        told = [getattr(part, "epoch", None) for part in self._listeners]
        self._epoch = next((epoch for epoch in told if isinstance(epoch, int)), 0)
        self._seen = self._snapshot()
        self._in_pass = False

    def begin_pass(self) -> None:
        if not self._in_pass and self._snapshot() != self._seen:
            self._listeners = []
        before = [_counters(part) for part in self._listeners]
        for part, counters in zip(self._listeners, before, strict=True):
            # An outer sampler may have passed the number on already.
            if _counters(part) == counters:
                part.set_epoch(self._epoch)
        self._epoch += 1
        self._in_pass = True

    def end_pass(self, was_a_peek: bool) -> None:
        self._epoch -= was_a_peek
        self._seen = self._snapshot()
        self._in_pass = False

    def _snapshot(self) -> list[dict[str, int]]:
        return [_counters(part) for part in self._listeners]


def _counters(part: Any) -> dict[str, int]:
    """The fields in which a call of `set_epoch` shows."""
    fields = {**getattr(part, "__dict__", {}), "epoch": getattr(part, "epoch", None)}
    return {
        name: len(value) if isinstance(value, list) else value
        for name, value in fields.items()
        if isinstance(value, int | list)
    }
