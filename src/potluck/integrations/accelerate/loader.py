"""The loader that `Accelerator.prepare` returns: its batch size is each rank's, unless batches are split."""

import copy
import dataclasses
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from potluck.data import alignment
from potluck.data.loader import length_of, read_ahead
from potluck.data.loader_pass import LoaderPass, LoaderPosition
from potluck.data.loader_proxy import LoaderProxy
from potluck.data.prepare import require_same_data
from potluck.data.shares import Share, cut, span
from potluck.hardware import transfer
from potluck.integrations.accelerate import samplers
from potluck.integrations.accelerate.batching import BatchingRules, GlobalBatch, LastBatch
from potluck.integrations.accelerate.operations import synchronize_rng_states
from potluck.integrations.accelerate.options import DataLoaderConfiguration
from potluck.integrations.runtime import IntegrationRuntime
from potluck.utils import tree, wire
from potluck.utils.errors import SettingError


@dataclass(eq=False, slots=True)
class AccelerateShare(Share):
    real: int = 0
    #: Each rank's mean counts the same, whatever its size.
    counts_equally: bool = False

    @property
    def part(self) -> float:
        return 1 / len(self.sizes) if self.counts_equally else self.size / self.total


@dataclass(frozen=True)
class LoaderOptions:
    runtime: IntegrationRuntime
    configuration: DataLoaderConfiguration
    #: The loaders whose loops are under way, the innermost last.
    active: list["AccelerateLoader"]
    rng_types: list[Any]
    #: No sample is repeated to fill a turn.
    is_exact: bool = False


@dataclass(frozen=True)
class _OwnBatches:
    """This rank's indices, for code that builds another DataLoader from a prepared one, as Accelerate's does."""

    batch_sampler: Any
    rules: BatchingRules
    rank: int

    def __getattr__(self, name: str) -> Any:
        if name == "batch_sampler":
            raise AttributeError(name)
        return getattr(self.batch_sampler, name)

    def __iter__(self) -> Iterator[list[Any]]:
        global_batches = self.rules.global_batches(map(list, self.batch_sampler))
        return (
            global_batch.samples[span(global_batch.sizes, self.rank)]
            for global_batch in global_batches
            if global_batch.sizes[self.rank]
        )

    def __len__(self) -> int:
        return self.rules.count(len(self.batch_sampler), self.rank)


class AccelerateLoader(LoaderProxy):
    def __init__(self, loader: DataLoader[Any], loader_options: LoaderOptions, moves: bool) -> None:
        super().__init__(loader)
        runtime, options = loader_options.runtime, loader_options.configuration
        self._loader_options, self._moves = loader_options, moves
        self.iteration = self._skipped = 0
        self.end_of_dataloader = self._has_global_batches = False
        self.share: AccelerateShare | None = None
        #: The pass's batches of indices, where a pool may have to open it again.
        self._order: list[list[Any]] | None = None
        #: None leaves it to the prepared models' mode. Only training batches are cut by the ranks' shares.
        self.is_for_training: bool | None = None
        self._dispatches = self._is_stream if options.dispatch_batches is None else options.dispatch_batches
        batches = samplers.batches_of(loader)
        #: Each of the data set's items is a whole batch.
        self.is_ready_made = batches is None
        if options.use_seedable_sampler and not self._is_stream:
            self._source = samplers.made_seedable(self._source, options.data_seed, runtime.process)
        self._generator: torch.Generator | None = None
        #: Set where each epoch's order must be repeatable by other ranks, and the sampler does not see to that.
        self._seed: int | None = None
        if (runtime.comm.size > 1 or runtime.info.machine) and not self._dispatches:
            self._take_generator()
        self.rules = self._rules(runtime.comm.data_parallel_size)
        self._ahead = read_ahead(loader)
        if runtime.info.spans_machines and not (self._is_stream and self._dispatches):
            self._ahead = require_same_data(loader, runtime.context, spans_machines=True)[0]
        self.collate_with(loader.collate_fn)

    def collate_with(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate
        changes: dict[str, Any] = {"collate_fn": collate}
        if self._is_stream and not self._reads_stream_plainly():
            changes = {"collate_fn": _in_a_list if self.is_ready_made else list, "pin_memory": False}
        self._inner = self._copy_loader(**changes)

    @property
    def plain(self) -> DataLoader[Any]:
        return self._plain

    def __len__(self) -> int:
        return max(
            0, self.rules.count(len(self._plain), self._loader_options.runtime.comm.data_parallel_rank) - self._skipped
        )

    @property
    def batch_sampler(self) -> Any:  # type: ignore[override]
        comm, plain = self._loader_options.runtime.comm, self._plain.batch_sampler
        if plain is None or self._is_stream:
            return plain
        return self._source if comm.size == 1 else _OwnBatches(self._source, self.rules, comm.data_parallel_rank)

    @property
    def total_batch_size(self) -> int | None:
        return self.rules.batch_size and self.rules.batch_size * (1 if self.rules.splits else self.rules.ranks)

    @property
    def total_dataset_length(self) -> int:
        return len(self._plain.dataset)  # type: ignore[arg-type]

    @property
    def can_open_again(self) -> bool:
        """In the middle of a pass, for other ranks."""
        return not (self._is_stream or self._dispatches or self.is_ready_made) and length_of(self._plain) is not None

    def set_epoch(self, epoch: int) -> None:
        self.iteration = epoch
        for part in (self._source, getattr(self._source, "sampler", None), self._plain.dataset):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def skipping(self, batches: int) -> Self:
        clone = copy.copy(self)
        clone._skipped += batches
        return clone

    def keep_global_batch_of(self, ranks: int) -> None:
        """For a pool whose members have changed."""
        if not self._has_global_batches:
            self.rules = dataclasses.replace(self.rules, ranks=ranks)

    def take_batches_as_global(self) -> None:
        """Cut each of the sampler's batches among the ranks."""
        self.keep_global_batch_of(1)
        self._has_global_batches = True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        runtime, active = self._loader_options.runtime, self._loader_options.active
        loop_tracker, loop = (
            runtime.loop_tracker,
            LoaderPass("loader", LoaderPosition({}, []), length_of(self), runtime.loop_tracker.moment),
        )
        loop_tracker.begin(loop)
        on_want, self.end_of_dataloader = loop_tracker.hooks("on_batch_end"), False
        active.append(self)
        try:
            self._order = None
            batches = self._open(self._skipped)
            current = next(batches, None)
            while current is not None:
                (batch, self.share), current = current, next(batches, None)
                self.end_of_dataloader = self.share.is_last = current is None
                if runtime.comm.ranks_per_share > 1:
                    batch = alignment.align(batch, runtime.comm, runtime.device)
                loop_tracker.advance(loop, self.share)
                # Trainer has its own way to micro-batches.
                is_cut = runtime.pieces.count > 1 and not self._loader_options.is_exact
                for piece in runtime.pieces.cut(batch, loop) if is_cut else [batch]:
                    yield transfer.to_device(piece, runtime.device, runtime.notes) if self._moves else piece
                for hook in on_want:
                    hook(loop)
                if self.is_for_training and runtime.batches_to_repeat is not None:
                    batches.close()
                    loop.batches -= runtime.batches_to_repeat
                    batches = self._open(self._skipped + loop.batches)
                    current = next(batches, None)
            self.iteration, loop.is_finished = self.iteration + 1, True
        finally:
            active.remove(self)
            loop_tracker.end(loop)

    def _take_generator(self) -> None:
        options = self._loader_options.configuration
        if self._is_stream:
            own = getattr(self._plain.dataset, "generator", None)
            self._generator = own if isinstance(own, torch.Generator) else None
            return
        if self._loader_options.is_exact and options.use_seedable_sampler and samplers.draws_globally(self._source):
            self._seed = torch.initial_seed() if options.data_seed is None else options.data_seed
        self._generator = samplers.own_generator(self._source)

    def _rules(self, ranks: int) -> BatchingRules:
        options, size = self._loader_options.configuration, getattr(self._source, "batch_size", None)
        if options.split_batches and (size is None or size % ranks):
            raise SettingError(
                f"split_batches cuts each batch among {ranks} ranks, and this loader's batch_size is {size}. "
                f"Use a multiple of {ranks}."
            )
        ending = LastBatch.REPEAT_FEW if self._dispatches else LastBatch.REPEAT
        ending = ending if options.even_batches or self._is_stream or self._dispatches else LastBatch.UNEVEN
        drop_last = getattr(self._source, "drop_last", False)
        return BatchingRules(
            ranks, size, drop_last, options.split_batches, LastBatch.FILLER if self._loader_options.is_exact else ending
        )

    def _reads_stream_plainly(self) -> bool:
        runtime = self._loader_options.runtime
        return runtime.comm.size == 1 and not runtime.has_restarted

    def _open(self, skipped: int) -> Generator[tuple[Any, AccelerateShare], None, None]:
        loader_options = self._loader_options
        kinds = [kind for kind in loader_options.rng_types if kind != "generator" or self._generator is not None]
        if self._generator is not None and self._seed is not None:
            self._generator.manual_seed(self._seed + self.iteration)
        synchronize_rng_states(kinds, self._generator)
        self.set_epoch(self.iteration)
        if self.is_for_training and loader_options.runtime.batches_to_repeat is not None:
            loader_options.runtime.batches_to_repeat = None
            self._agree_on_order()
        if self._is_stream and self._reads_stream_plainly():
            for batch in itertools.islice(self._inner, skipped, None):
                size = tree.count_samples(batch) or 1
                yield batch, AccelerateShare((size,), 0, real=size)
            return
        # Fixed so far ahead that no rank has cut that batch yet.
        coming = deque([loader_options.runtime.context.proportions.current] * (self._ahead + 1))
        shares = self._shares(coming, skipped)
        for batch, share in self._from_stream(shares) if self._is_stream else self._from_indices(shares):
            coming.append(loader_options.runtime.context.proportions.current)
            yield batch, share

    def _agree_on_order(self) -> None:
        """Collective, after a pool's members have changed. A newcomer's sampler may not repeat the others' order."""
        here, order = self._loader_options.runtime.process, list(self._batches())
        mine = zlib.crc32(wire.encode(order)), read_ahead(self._plain)
        checksums, ahead = zip(*here.all_values("a loader's new ranks", mine), strict=True)
        self._ahead = max(ahead)
        if len(set(checksums)) > 1:
            self._order = here.from_rank("a loader's order", order)

    def _from_stream(
        self, shares: Iterator[tuple[list[Any], AccelerateShare]]
    ) -> Iterator[tuple[Any, AccelerateShare]]:
        for samples, share in shares:
            yield self._collate(samples[0] if self.is_ready_made else samples), share

    def _from_indices(
        self, shares: Iterator[tuple[list[Any], AccelerateShare]]
    ) -> Iterator[tuple[Any, AccelerateShare]]:
        waiting: deque[AccelerateShare] = deque()

        def indices() -> Iterator[Any]:
            for own, share in shares:
                waiting.append(share)
                yield own[0] if self.is_ready_made else own

        self._own_sampler.start = indices
        for batch in self._inner:
            yield batch, waiting.popleft()

    def _shares(self, coming: deque[tuple[float, ...]], skipped: int) -> Iterator[tuple[list[Any], AccelerateShare]]:
        runtime, rules = self._loader_options.runtime, self.rules
        rank, trains = runtime.comm.data_parallel_rank, self.is_for_training
        trains = any(model.training for model in runtime.micro_batches.models) if trains is None else trains
        may_recut = trains and not self.is_ready_made and rules.ending is not LastBatch.UNEVEN
        global_batch: GlobalBatch
        for global_batch in itertools.islice(rules.global_batches(self._batches()), skipped, None):
            proportions = coming.popleft()
            recuts = rules.ranks != runtime.comm.data_parallel_size or (may_recut and len(set(proportions)) > 1)
            if recuts and self.is_ready_made:
                raise SettingError("a loader with batch_size=None cannot go on with other ranks. Set batch_size.")
            sizes = cut(len(global_batch.samples), proportions) if recuts else global_batch.sizes
            counts_equally = not recuts and not self._loader_options.is_exact
            if sizes[rank] or rules.ending is not LastBatch.UNEVEN:
                yield (
                    global_batch.samples[span(sizes, rank)],
                    AccelerateShare(sizes, rank, real=global_batch.real, counts_equally=counts_equally),
                )

    def _batches(self) -> Iterable[list[Any]]:
        """Lists of indices, or of a stream's samples."""
        here = self._loader_options.runtime.process
        reads = here.comm.rank == 0 or not self._dispatches
        if self.is_for_training and self.can_open_again and here.comm.is_elastic:
            self._order = list(map(list, self._source)) if self._order is None else self._order
            return self._order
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
