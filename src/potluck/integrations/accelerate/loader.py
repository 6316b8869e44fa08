"""The loader that `Accelerator.prepare` returns: its batch size is each rank's, unless batches are split."""

import copy
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from potluck.data.loader import length_of, read_ahead
from potluck.data.loop_tracker import Bookmark, Pass
from potluck.data.prepare import require_same_data
from potluck.data.shares import Share, cut, span
from potluck.integrations.accelerate import samplers
from potluck.integrations.accelerate.batching import Ending, Rules, Turn
from potluck.integrations.accelerate.operations import synchronize_rng_states
from potluck.integrations.accelerate.options import DataLoaderConfiguration
from potluck.integrations.runtime import Harness
from potluck.utils import tree
from potluck.utils.errors import SettingError


@dataclass(eq=False, slots=True)
class TurnShare(Share):
    real: int = 0
    #: Each rank's mean counts the same, whatever its size.
    counts_equally: bool = False

    @property
    def part(self) -> float:
        return 1 / len(self.sizes) if self.counts_equally else self.size / self.total


@dataclass(frozen=True)
class Dealing:
    harness: Harness
    configuration: DataLoaderConfiguration
    #: The loaders whose loops are under way, the innermost last.
    active: list["TurnLoader"]
    rng_types: list[Any]
    #: No sample is repeated to fill a turn.
    is_exact: bool = False


class _Given:
    """Stands in for a DataLoader's sampler. Persistent workers keep it, so it outlives each pass."""

    indices: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.indices


@dataclass(frozen=True)
class _OwnBatches:
    """This rank's indices, for code that builds another DataLoader from a prepared one, as Accelerate's does."""

    batch_sampler: Any
    rules: Rules
    rank: int

    def __getattr__(self, name: str) -> Any:
        if name == "batch_sampler":
            raise AttributeError(name)
        return getattr(self.batch_sampler, name)

    def __iter__(self) -> Iterator[list[Any]]:
        turns = self.rules.turns(map(list, self.batch_sampler))
        return (turn.samples[span(turn.sizes, self.rank)] for turn in turns if turn.sizes[self.rank])

    def __len__(self) -> int:
        return self.rules.count(len(self.batch_sampler), self.rank)


class TurnLoader(DataLoader[Any]):
    def __init__(self, loader: DataLoader[Any], dealing: Dealing, moves: bool) -> None:
        # No `super().__init__`: this is a DataLoader only so that libraries which check the type accept it.
        harness, options = dealing.harness, dealing.configuration
        self._plain, self._dealing, self._moves = loader, dealing, moves
        self.iteration = self._skipped = 0
        self.end_of_dataloader = False
        self.share: TurnShare | None = None
        #: None leaves it to the prepared models' mode. Only training batches are cut by the ranks' shares.
        self.is_for_training: bool | None = None
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._dispatches = self._is_stream if options.dispatch_batches is None else options.dispatch_batches
        batches = samplers.batches_of(loader)
        #: Each of the data set's items is a whole batch.
        self.is_ready_made = batches is None
        self._source = loader.sampler if batches is None else batches
        if options.use_seedable_sampler and not self._is_stream:
            self._source = samplers.made_seedable(self._source, options.data_seed, harness.process)
        self._generator: torch.Generator | None = None
        #: Set where each epoch's order must be repeatable by other ranks, and the sampler does not see to that.
        self._seed: int | None = None
        if (harness.group.size > 1 or harness.place.machine) and not self._dispatches:
            self._take_generator()
        self.rules = self._rules(harness.group.size)
        self._ahead = read_ahead(loader)
        if harness.place.spans_machines and not (self._is_stream and self._dispatches):
            self._ahead = require_same_data(loader, harness.table, spans_machines=True)[0]
        self._given = _Given()
        self._inner = self._inner_loader()

    def __getattr__(self, name: str) -> Any:
        if name == "_plain":
            raise AttributeError(name)
        return getattr(self._plain, name)

    def __len__(self) -> int:
        return max(0, self.rules.count(len(self._plain), self._dealing.harness.group.rank) - self._skipped)

    @property
    def batch_sampler(self) -> Any:  # type: ignore[override]
        group, plain = self._dealing.harness.group, self._plain.batch_sampler
        if plain is None or self._is_stream:
            return plain
        return self._source if group.size == 1 else _OwnBatches(self._source, self.rules, group.rank)

    @property
    def total_batch_size(self) -> int | None:
        return self.rules.batch_size and self.rules.batch_size * (1 if self.rules.splits else self.rules.ranks)

    @property
    def total_dataset_length(self) -> int:
        return len(self._plain.dataset)  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        self.iteration = epoch
        for part in (self._source, getattr(self._source, "sampler", None), self._plain.dataset):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def skipping(self, batches: int) -> Self:
        twin = copy.copy(self)
        twin._skipped += batches
        return twin

    def keep_global_batch_of(self, ranks: int) -> None:
        """For a pool whose members have changed."""
        self.rules = dataclasses.replace(self.rules, ranks=ranks)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        harness, active = self._dealing.harness, self._dealing.active
        cursor, loop = harness.cursor, Pass("loader", Bookmark({}, []), length_of(self), harness.cursor.moment)
        cursor.begin(loop)
        on_want, self.end_of_dataloader = cursor.hooks("batch_wanted"), False
        active.append(self)
        try:
            batches = self._open()
            current = next(batches, None)
            while current is not None:
                (batch, self.share), current = current, next(batches, None)
                self.end_of_dataloader = self.share.is_last = current is None
                cursor.advance(loop, self.share)
                yield tree.to_device(batch, harness.device) if self._moves else batch
                for hook in on_want:
                    hook(loop)
            self.iteration, loop.is_finished = self.iteration + 1, True
        finally:
            active.remove(self)
            cursor.end(loop)

    def _take_generator(self) -> None:
        options = self._dealing.configuration
        if self._is_stream:
            own = getattr(self._plain.dataset, "generator", None)
            self._generator = own if isinstance(own, torch.Generator) else None
            return
        if self._dealing.is_exact and options.use_seedable_sampler and samplers.draws_globally(self._source):
            self._seed = torch.initial_seed() if options.data_seed is None else options.data_seed
        self._generator = samplers.own_generator(self._source)

    def _rules(self, ranks: int) -> Rules:
        options, size = self._dealing.configuration, getattr(self._source, "batch_size", None)
        if options.split_batches and (size is None or size % ranks):
            raise SettingError(
                f"split_batches cuts each batch among {ranks} ranks, and this loader's batch_size is {size}. "
                f"Use a multiple of {ranks}."
            )
        ending = Ending.REPEAT_FEW if self._dispatches else Ending.REPEAT
        ending = ending if options.even_batches or self._is_stream or self._dispatches else Ending.UNEVEN
        drop_last = getattr(self._source, "drop_last", False)
        return Rules(ranks, size, drop_last, options.split_batches, Ending.FILLER if self._dealing.is_exact else ending)

    def _inner_loader(self) -> DataLoader[Any]:
        """A copy keeps a subclass, workers, pinning and every other option. DataLoader forbids setting its samplers."""
        inner = copy.copy(self._plain)
        changes: dict[str, Any] = {"_iterator": None, "in_order": True}
        if not self._is_stream:
            changes["sampler" if inner.batch_sampler is None else "batch_sampler"] = self._given
        elif not self._reads_stream_plainly():
            changes |= {"collate_fn": _in_a_list if self.is_ready_made else list, "pin_memory": False}
        vars(inner).update(changes)
        return inner

    def _reads_stream_plainly(self) -> bool:
        harness = self._dealing.harness
        return harness.group.size == 1 and not harness.has_regrouped

    def _open(self) -> Iterator[tuple[Any, TurnShare]]:
        dealing = self._dealing
        kinds = [kind for kind in dealing.rng_types if kind != "generator" or self._generator is not None]
        if self._generator is not None and self._seed is not None:
            self._generator.manual_seed(self._seed + self.iteration)
        synchronize_rng_states(kinds, self._generator)
        self.set_epoch(self.iteration)
        if self._is_stream and self._reads_stream_plainly():
            for batch in itertools.islice(self._inner, self._skipped, None):
                size = tree.count_samples(batch) or 1
                yield batch, TurnShare((size,), 0, real=size)
            return
        # Fixed so far ahead that no rank has cut that batch yet.
        coming = deque([dealing.harness.table.proportions.current] * (self._ahead + 1))
        shares = self._shares(coming)
        for batch, share in self._from_stream(shares) if self._is_stream else self._from_indices(shares):
            coming.append(dealing.harness.table.proportions.current)
            yield batch, share

    def _from_stream(self, shares: Iterator[tuple[list[Any], TurnShare]]) -> Iterator[tuple[Any, TurnShare]]:
        for samples, share in shares:
            yield self._plain.collate_fn(samples[0] if self.is_ready_made else samples), share

    def _from_indices(self, shares: Iterator[tuple[list[Any], TurnShare]]) -> Iterator[tuple[Any, TurnShare]]:
        waiting: deque[TurnShare] = deque()

        def indices() -> Iterator[Any]:
            for own, share in shares:
                waiting.append(share)
                yield own[0] if self.is_ready_made else own

        self._given.indices = indices()
        for batch in self._inner:
            yield batch, waiting.popleft()

    def _shares(self, coming: deque[tuple[float, ...]]) -> Iterator[tuple[list[Any], TurnShare]]:
        harness, rules = self._dealing.harness, self.rules
        rank, trains = harness.group.rank, self.is_for_training
        trains = any(model.training for model in harness.micro_batches.models) if trains is None else trains
        may_recut = trains and not self.is_ready_made and rules.ending is not Ending.UNEVEN
        turn: Turn
        for turn in itertools.islice(rules.turns(self._batches()), self._skipped, None):
            proportions = coming.popleft()
            recuts = rules.ranks != harness.group.size or (may_recut and len(set(proportions)) > 1)
            if recuts and self.is_ready_made:
                raise SettingError("a loader with batch_size=None cannot go on with other ranks. Set batch_size.")
            sizes = cut(len(turn.samples), proportions) if recuts else turn.sizes
            counts_equally = not recuts and not self._dealing.is_exact
            if sizes[rank] or rules.ending is not Ending.UNEVEN:
                yield (
                    turn.samples[span(sizes, rank)],
                    TurnShare(sizes, rank, real=turn.real, counts_equally=counts_equally),
                )

    def _batches(self) -> Iterable[list[Any]]:
        """Lists of indices, or of a stream's samples."""
        here = self._dealing.harness.process
        reads = here.group.rank == 0 or not self._dispatches
        if not self._is_stream:
            listed: Callable[[Any], list[Any]] = _in_a_list if self.is_ready_made else list
            batches = map(listed, self._source if reads else ())
            return here.from_rank("a loader's order", list(batches)) if self._dispatches else batches
        if not self._dispatches:
            return self._inner
        if not reads:
            # As the reader does, so that ranks which were seeded alike stay alike.
            samplers.draw_a_seed()
        stream = iter(self._inner if reads else ())
        return iter(lambda: here.from_rank("a stream's next batch", next(stream, None)), None)


def _in_a_list(item: Any) -> list[Any]:
    return [item]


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
    if isinstance(dataloader, TurnLoader):
        return dataloader.skipping(num_batches)
    return _Skipping(dataloader, num_batches)
