"""Strategy `replicate`: every rank holds the whole model, and the ranks sum their gradients."""

import itertools
import struct
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from potluck.data.cursor import Cursor
from potluck.errors import Notes, PotluckError
from potluck.group import Group
from potluck.halt import Halt
from potluck.strategies import agreement, batchnorm
from potluck.strategies.compressed import CompressedSync
from potluck.strategies.exact import ExactSync

_HEADER = struct.Struct("<dQB")


class Replicate:
    def __init__(self, group: Group, sync: str, cursor: Cursor, notes: Notes, halt: Halt) -> None:
        #: Every parameter of the prepared models and optimizers. A parameter's key is its position.
        self.parameters: list[Tensor] = []
        #: A backward exchanges BatchNorm's statistics, so even a rank of weight zero has gradients to give.
        self.joins_statistics = False
        self._group = group
        self._compressed = sync == "compressed"
        self._cursor = cursor
        self._notes = notes
        self._halt = halt
        self._keys: dict[int, int] = {}
        self._unwatched: list[int] = []
        self._embeddings: set[int] = set()
        self._sparse: set[int] = set()
        self._norms: list[nn.Module] = []
        self._syncs: dict[int, ExactSync | CompressedSync] = {}
        self._listener: Callable[[int], None] | None = None
        self._strays: set[int] = set()

    def knows(self, parameter: Tensor) -> bool:
        return id(parameter) in self._keys

    def add_parameters(self, parameters: Iterable[Tensor], buffers: Iterable[Tensor] = ()) -> None:
        new = [parameter for parameter in parameters if not self.knows(parameter)]
        agreement.copy_from_main([*new, *buffers], self._group)
        for parameter in new:
            self._keys[id(parameter)] = len(self.parameters)
            self._unwatched.append(len(self.parameters))
            self.parameters.append(parameter)
        self._watch()

    def add_model(self, model: nn.Module) -> None:
        self.add_parameters(model.parameters(), model.buffers())
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and self.knows(module.weight):
                self._embeddings.add(self._keys[id(module.weight)])
                if module.sparse:
                    self._sparse.add(self._keys[id(module.weight)])
            elif self._group.size > 1 and batchnorm.is_batch_norm(module) and module not in self._norms:
                self._add_batch_norm(module)

    def backward(self, run_backward: Callable[[], None]) -> None:
        """A backward whose gradients stay on this rank."""
        self._listen(lambda key: None, run_backward)

    def backward_and_sum(
        self, run_backward: Callable[[], None], slot: int, weight: float, overlap: bool
    ) -> tuple[dict[int, Tensor], float]:
        """The gradients and the weight, each summed over the ranks. `slot` tells a batch's backwards apart."""
        if slot not in self._syncs:
            self._syncs[slot] = self._new_sync()
        sync = self._syncs[slot]
        meeting = self._group.begin("run.backward", _HEADER.pack(weight, len(self.parameters), self._halt.asked))
        # BatchNorm's exchanges would fall between the buckets at different points on different ranks.
        sync.begin(meeting, overlap and not self.joins_statistics)
        self._listen(sync.gradient_ready, run_backward)
        weights, counts, signals = zip(*(_HEADER.unpack(header) for _, header in meeting.wait()), strict=True)
        self._halt.agreed = max(signals)
        if len(set(counts)) > 1:
            raise PotluckError("the ranks train different parameters. Call run.prepare alike on all of them.")
        return sync.finish(weight), sum(weights)

    def sum_copies(self, gradients: dict[int, Tensor], weight: float) -> tuple[dict[int, Tensor], float]:
        """Gradients and their weight, summed exactly over the ranks, on the CPU."""
        keys, weights = zip(*self._group.meet_json("saving a half-made step", [list(gradients), weight]), strict=True)
        totals = {}
        for key in sorted({key for theirs in keys for key in theirs}):
            total = totals[key] = torch.zeros(self.parameters[key].shape, dtype=self.parameters[key].dtype)
            if key in gradients:
                total.add_(gradients[key].cpu())
            self._group.all_reduce(total).wait()
            if key in self._sparse:
                totals[key] = total.to_sparse(1)
        return totals, sum(weights)

    def refuse_stray_gradients(self) -> None:
        """Raise if a gradient that never went through `run.backward` is about to be used."""
        if self._strays:
            gradients = [self.parameters[key].grad for key in self._strays]
            self._strays.clear()
            if any(g is not None and (g.is_sparse or bool(g.any())) for g in gradients):
                raise PotluckError(
                    "a gradient came from loss.backward(), so it holds this rank's share alone. "
                    "Call run.backward(loss) instead, or zero_grad() after a backward that is not for training."
                )

    def _new_sync(self) -> ExactSync | CompressedSync:
        if not self._compressed:
            return ExactSync(self._group, self.parameters)
        return CompressedSync(self._group, self.parameters, self._embeddings, self._running_statistics)

    def _running_statistics(self) -> list[Tensor]:
        buffers = itertools.chain.from_iterable(norm.buffers(recurse=False) for norm in self._norms if norm.training)
        return [buffer for buffer in buffers if buffer.is_floating_point()]

    def _add_batch_norm(self, module: nn.Module) -> None:
        self._norms.append(module)
        if not batchnorm.is_stock(module):
            self._notes.once(
                f"{type(module).__name__} has a forward of its own, so it normalises each share apart. "
                "For the global batch's statistics, use torch's BatchNorm layers."
            )
            return
        if self._compressed:
            self._notes.once(
                "BatchNorm normalises each share apart under compressed sync, and its running statistics are "
                "averaged. For the global batch's statistics, use --sync exact."
            )
        self.joins_statistics = not self._compressed
        if not batchnorm.SharedBatchNorm.is_on(module):
            batchnorm.SharedBatchNorm(module, Group() if self._compressed else self._group, self._cursor)

    def _listen(self, listener: Callable[[int], None], run_backward: Callable[[], None]) -> None:
        self._watch()
        self._listener = listener
        try:
            run_backward()
        finally:
            self._listener = None

    def _watch(self) -> None:
        """Hook the parameters that train. A frozen one cannot take a hook until it thaws."""
        if self._group.size > 1 and any(self.parameters[key].requires_grad for key in self._unwatched):
            for key in self._unwatched:
                if self.parameters[key].requires_grad:
                    self.parameters[key].register_post_accumulate_grad_hook(self._hook_for(key))
            self._unwatched = [key for key in self._unwatched if not self.parameters[key].requires_grad]

    def _hook_for(self, key: int) -> Callable[[Tensor], None]:
        return lambda _: (self._listener or self._strays.add)(key)
