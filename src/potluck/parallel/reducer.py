"""The copies of the model, which sum their gradients. Each lies on one device or several, as its layout says."""

import itertools
import struct
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from potluck.data.loop_tracker import LoaderPass, LoopTracker
from potluck.distributed.communicator import Communicator
from potluck.distributed.stop_signal import StopSignal
from potluck.hardware import memory
from potluck.parallel import batchnorm, consistency
from potluck.parallel.balancing.timing import TIMING, StepTiming
from potluck.parallel.balancing.tuner import AutoTuner
from potluck.parallel.strategies.base import PrepareOptions, Strategy
from potluck.parallel.strategies.model_parallel import ModelParallelStrategy, ModelParallelSync
from potluck.parallel.sync import gradient_codec
from potluck.parallel.sync.compressed import CompressedSync, average_statistics
from potluck.parallel.sync.exact import ExactSync
from potluck.parallel.sync.local.method import LocalSync
from potluck.parallel.sync.local.stacks import TrainedWeight
from potluck.utils import wire
from potluck.utils.errors import Notes, PotluckError

_Sync = ExactSync | CompressedSync | ModelParallelSync
_HEADER = struct.Struct("<dQB?")


class GradientReducer:
    def __init__(
        self, strategy: Strategy, tuner: AutoTuner, loop_tracker: LoopTracker, notes: Notes, stop_signal: StopSignal
    ) -> None:
        self.strategy = strategy
        #: As under DistributedDataParallel, only SyncBatchNorm sees the global batch.
        self.keeps_norms_apart = False
        self._comm = strategy.comm
        self._tuner = tuner
        self._method = self._norms_method = tuner.method
        self._loop_tracker = loop_tracker
        self._notes = notes
        self._stop_signal = stop_signal
        self._hooks: list[RemovableHandle] = []
        self.forget()

    def forget(self) -> None:
        """Let go of all models and optimizers."""
        while self._hooks:
            self._hooks.pop().remove()
        #: Every parameter of the prepared models and optimizers. A parameter's key is its position.
        self.parameters: list[Tensor] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        #: A backward exchanges BatchNorm's statistics, so even a rank of weight zero has gradients to give.
        self.joins_statistics = False
        self._local: LocalSync | None = None
        self._keys: dict[int, int] = {}
        self._unwatched: list[int] = []
        self._embeddings: set[int] = set()
        self._sparse: set[int] = set()
        self._norms: list[nn.Module] = []
        self._shared_norms: list[batchnorm.SharedBatchNorm] = []
        self._syncs: dict[int, _Sync] = {}
        self._listener: Callable[[int], None] | None = None
        self._strays: set[int] = set()

    @property
    def is_exact(self) -> bool:
        return self._method == "exact"

    @property
    def steps_apart(self) -> bool:
        return self._method == "local"

    @property
    def has_diverged(self) -> bool:
        return self._local is not None and self._local.has_diverged

    @property
    def lead(self) -> int:
        """The most steps by which one rank may be ahead of another."""
        return 0 if self._local is None else self._local.lead

    @property
    def steps_per_exchange(self) -> int:
        """The same on all ranks."""
        return 1 if self._local is None else self._local.steps_per_exchange

    def knows(self, parameter: Tensor) -> bool:
        return id(parameter) in self._keys

    def set_strategy(self, strategy: Strategy) -> None:
        """Before the first model."""
        self.strategy, self._method = strategy, self._tuner.method

    def add_parameters(self, parameters: Iterable[Tensor], embeddings: Iterable[Tensor] = ()) -> None:
        new = [parameter for parameter in parameters if not self.knows(parameter)]
        consistency.copy_from_main(new, self._comm)
        self._register(new)
        self._embeddings.update(self._keys[id(table)] for table in embeddings)

    def _register(self, parameters: Iterable[Tensor]) -> None:
        for parameter in [parameter for parameter in parameters if not self.knows(parameter)]:
            self._keys[id(parameter)] = len(self.parameters)
            self._unwatched.append(len(self.parameters))
            self.parameters.append(parameter)
        self._watch()

    def add_model(self, model: nn.Module, options: PrepareOptions, apply_savers: Callable[[], None]) -> None:
        with memory.in_cpu_memory():
            new = [parameter for parameter in model.parameters() if not self.knows(parameter)]
            consistency.copy_from_main([*new, *model.buffers()], self._comm, glances=self.strategy.is_model_parallel)
        # The layout's patches go on last, since they decide where the others run.
        for module in model.modules() if self.strategy.data_parallel_group.size > 1 else ():
            if batchnorm.is_batch_norm(module) and module not in self._norms:
                self._add_batch_norm(module)
        apply_savers()
        for old, parameter in self.strategy.setup_module(model, options).items():
            if (key := self._keys.pop(old, None)) is not None:
                self._keys[id(parameter)], self.parameters[key] = key, parameter
                self._unwatched.append(key)
        self._register(model.parameters())
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and self.knows(module.weight):
                self._embeddings.add(self._keys[id(module.weight)])
                if module.sparse:
                    self._sparse.add(self._keys[id(module.weight)])

    def backward(self, run_backward: Callable[[], None]) -> None:
        """A backward whose gradients stay on this rank."""
        self._listen(lambda key: None, run_backward)
        if self._comm.size > 1:
            self._tuner.timer.backward_ended(ends_step=False)

    def backward_and_sum(
        self, run_backward: Callable[[], None], slot: int, weight: float, overlap: bool
    ) -> tuple[dict[int, Tensor], float]:
        """The gradients and the weight, each summed over the ranks; under local sync, this rank's own.

        `slot` tells a batch's backwards apart.
        """
        timer, stop_signal = self._tuner.timer, self._stop_signal
        method = self._tuner.method_for_step(self._message_sizes) if slot == 0 else self._method
        if self._tuner.awaits_first_backward:
            self.backward(run_backward)
            method, run_backward, overlap = self._tuner.method_after_first_backward(), lambda: None, False
        if method != self._method:
            self._method, self._syncs = method, {}
        header = _HEADER.pack(weight, len(self.parameters), stop_signal.asked, stop_signal.restart_asked)
        header += TIMING.pack(*timer.take())
        if self.steps_apart:
            return self._step_apart(run_backward, slot, weight, header), weight
        if slot not in self._syncs:
            self._syncs[slot] = self._new_sync()
        sync, exchange = self._syncs[slot], self._comm.exchange_headers("run.backward", header)
        # BatchNorm's exchanges would fall between the buckets at different points on different ranks.
        sync.begin(exchange, overlap and not self.joins_statistics)
        self._listen(sync.on_gradient, run_backward)
        timer.backward_ended(ends_step=True)
        headers = [header for _, header in exchange.wait()]
        self._hear(headers)
        totals = sync.finish(weight)
        if self._comm.device_group is not None:
            timer.sum_ended()
        return totals, sum(_HEADER.unpack_from(header)[0] for header in self._comm.one_per_share(headers))

    def between_batches(self, loop: LoaderPass) -> None:
        if self._local is not None and loop.has_trained and loop.length:
            self._local.progress = loop.batches, loop.length
        if self._norms_method != self._method:
            self._set_batch_norms()

    def flush(self, label: str, complete: bool) -> None:
        """After local steps, give all ranks the same weights. A thorough agreement first flushes their changes."""
        local = self._local
        if local is not None and (local.has_diverged or (complete and local.has_unsent)):
            local.flush(label, complete)
            if own := self._running_statistics():
                all_values = [
                    wire.decode(raw) for raw in self._comm.all_gather_bytes(label, wire.encode([local.samples, own]))
                ]
                average_statistics(own, *zip(*all_values, strict=True))

    def flush_if_diverged(self, label: str) -> None:
        """Weights that an evaluation has just seen stay as they are."""
        if self.has_diverged:
            self.flush(label, complete=True)

    def _step_apart(
        self, run_backward: Callable[[], None], slot: int, weight: float, header: bytes
    ) -> dict[int, Tensor]:
        if self._local is None:
            link = self._tuner.link(self._message_sizes()[0])
            self._local = LocalSync(self._comm, link, self._hear, self._stop_signal)
        local = self._local
        self._listen(lambda key: None, run_backward)
        self._tuner.timer.backward_ended(ends_step=True)
        if new := local.newly_trained(self.parameters):
            groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
            adaptive = {id(p) for group in groups if "betas" in group or "eps" in group for p in group["params"]}
            with self._comm.stats.spent_coding():
                local.adopt(
                    {key: TrainedWeight(p, key in self._embeddings, id(p) in adaptive) for key, p in new.items()}
                )
        if slot == 0:
            local.step(header, weight)
        return self.take_gradients()

    def _message_sizes(self) -> tuple[int, int]:
        whole = sum(p.nbytes for key, p in enumerate(self.parameters) if p.requires_grad and key not in self._sparse)
        return whole, gradient_codec.compressed_bytes(self.parameters, self._embeddings)

    def _hear(self, headers: list[bytes]) -> Sequence[StepTiming]:
        _, counts, signals, regroups = zip(*(_HEADER.unpack_from(header) for header in headers), strict=True)
        if len(set(counts)) > 1:
            raise PotluckError("the ranks train different parameters. Call run.prepare alike on all of them.")
        self._stop_signal.agreed, self._stop_signal.restart_agreed = max(signals), any(regroups)
        timings = [StepTiming(*TIMING.unpack_from(header, _HEADER.size)) for header in headers]
        self._tuner.hear(timings)
        return timings

    def sum_copies(self, gradients: dict[int, Tensor], weight: float) -> tuple[dict[int, Tensor], float]:
        """Gradients and their weight, summed exactly over the ranks, on the CPU."""
        keys, weights = zip(
            *self._comm.all_gather_json("saving a half-made step", [list(gradients), weight]), strict=True
        )
        totals = {}
        for key in sorted({key for theirs in keys for key in theirs}):
            total = self.strategy.sum_copies(self.parameters, gradients, key)
            totals[key] = total.to_sparse(1) if key in self._sparse else total
        return totals, sum(self._comm.one_per_share(weights))

    def take_gradients(self) -> dict[int, Tensor]:
        """Out of `p.grad`, by key."""
        taken = {}
        for key, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                taken[key], parameter.grad = parameter.grad, None
        return taken

    def take_strays(self) -> list[Tensor]:
        """The gradients that came from a plain `loss.backward()` since the last call."""
        gradients = [self.parameters[key].grad for key in self._strays]
        self._strays.clear()
        return [gradient for gradient in gradients if gradient is not None]

    def refuse_stray_gradients(self) -> None:
        """Raise if a gradient that never went through `run.backward` is about to be used."""
        if self._strays and any(g.is_sparse or bool(self.strategy.local(g).any()) for g in self.take_strays()):
            raise PotluckError(
                "a gradient came from loss.backward(), so it holds this rank's share alone. "
                "Call run.backward(loss) instead, or zero_grad() after a backward that is not for training."
            )

    def _new_sync(self) -> _Sync:
        if isinstance(self.strategy, ModelParallelStrategy):
            return ModelParallelSync(self.strategy, self.parameters)
        if self._method == "exact":
            return ExactSync(self._comm, self.parameters)
        return CompressedSync(self._comm, self.parameters, self._embeddings, self._running_statistics)

    def _running_statistics(self) -> list[Tensor]:
        norms = [norm for norm in self._norms if norm.training or self.steps_apart]
        buffers = itertools.chain.from_iterable(norm.buffers(recurse=False) for norm in norms)
        return [buffer for buffer in buffers if buffer.is_floating_point()]

    def _add_batch_norm(self, module: nn.Module) -> None:
        self._norms.append(module)
        if self.keeps_norms_apart and not isinstance(module, nn.SyncBatchNorm):
            return
        if not batchnorm.is_stock(module):
            self._notes.once(
                f"{type(module).__name__} has a forward of its own, so it normalises each share apart. "
                "For the global batch's statistics, use torch's BatchNorm layers."
            )
            return
        shared = batchnorm.SharedBatchNorm.find(module) or batchnorm.SharedBatchNorm(
            module, Communicator(), self._loop_tracker
        )
        # An earlier run may have prepared it.
        shared.loop_tracker = self._loop_tracker
        self._shared_norms.append(shared)
        self._set_batch_norms()

    def _set_batch_norms(self) -> None:
        self._norms_method = self._method
        if not self._shared_norms:
            return
        self.joins_statistics = self._method == "exact"
        for shared in self._shared_norms:
            shared.comm = self.strategy.data_parallel_group if self.joins_statistics else Communicator()
        if not self.joins_statistics:
            self._notes.once(
                f"BatchNorm normalises each share apart under {self._method} sync, and its running statistics are "
                "averaged. For the global batch's statistics, use --sync exact."
            )

    def _listen(self, listener: Callable[[int], None], run_backward: Callable[[], None]) -> None:
        self._watch()
        self._listener = listener
        try:
            run_backward()
        finally:
            self._listener = None

    def _watch(self) -> None:
        """Hook the parameters that train. A frozen one cannot take a hook until it thaws."""
        if self._comm.size > 1 and any(self.parameters[key].requires_grad for key in self._unwatched):
            for key in self._unwatched:
                if self.parameters[key].requires_grad:
                    self._hooks.append(self.parameters[key].register_post_accumulate_grad_hook(self._hook_for(key)))
            self._unwatched = [key for key in self._unwatched if not self.parameters[key].requires_grad]

    def _hook_for(self, key: int) -> Callable[[Tensor], None]:
        return lambda _: (self._listener or self._strays.add)(key)
