"""Runs each backward under the run's sync method, and carries the step's header between the ranks."""

import struct
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from potluck.config.sync_methods import DEFAULT_SYNC, load_sync_method
from potluck.data.loader_pass import LoaderPass
from potluck.data.loop_tracker import LoopTracker
from potluck.distributed.stop_signal import StopSignal
from potluck.hardware import memory
from potluck.parallel import consistency
from potluck.parallel.balancing.timing import TIMING, StepTiming
from potluck.parallel.balancing.tuner import AutoTuner
from potluck.parallel.batchnorm import BatchNormRegistry
from potluck.parallel.finite import FiniteLossWatch, describe_fault
from potluck.parallel.parameters import ParameterRegistry
from potluck.parallel.strategies.base import PrepareOptions, Strategy
from potluck.parallel.sync.base import Gradients, StepInfo, SyncContext, SyncMethod
from potluck.utils import quantized
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes, debug

#: A rank's weight, its number of parameters, the signal that it got, its wish for other members, and the first step at
#: which its loss was not finite. Its timing follows.
_HEADER = struct.Struct("<dIB?I")


class GradientReducer:
    """Joins the prepared parameters, the strategy that places them, and the sync method that keeps them together."""

    def __init__(
        self,
        strategy: Strategy,
        tuner: AutoTuner,
        loop_tracker: LoopTracker,
        notes: Notes,
        stop_signal: StopSignal,
        is_scaled: bool = False,
    ) -> None:
        self._is_scaled = is_scaled
        # In fp16 the loss scale deals with such values.
        self._losses = FiniteLossWatch() if tuner.topology.is_pool and not is_scaled else None
        self._has_named_a_fault = False
        self.strategy = strategy
        #: As under DistributedDataParallel, only SyncBatchNorm sees the global batch.
        self.keeps_norms_apart = False
        self._comm = strategy.comm
        self._tuner = tuner
        self._loop_tracker = loop_tracker
        self._notes = notes
        self._stop_signal = stop_signal
        self._start_empty()

    @property
    def exchanges_in_backward(self) -> bool:
        """Other ranks' losses pass gradients through this rank's samples, by BatchNorm or `run.gather`."""
        return self.norms.is_global or (self._loop_tracker.has_gathered_gradient and self._comm.size > 1)

    def forget(self) -> None:
        """Let go of all models and optimizers."""
        self.registry.remove_hooks()
        self._start_empty()

    def set_strategy(self, strategy: Strategy) -> None:
        """Call it before the first model is added."""
        self.strategy = strategy
        self._start_method(self._tuner.method)

    def regroup(self) -> None:
        """After a flush, and once the tuner knows a pool's new members."""
        earlier = self.method
        self._start_method(self._tuner.method)
        if type(earlier) is type(self.method):
            self.method.take_over(earlier)
        self._configure_norms()

    def watch_loss(self, loss: Tensor, step: int) -> None:
        """Before its backward."""
        if self._losses is not None and self._comm.size > 1 and not self.strategy.is_model_parallel:
            self._losses.add(loss, step)

    def add_parameters(self, parameters: Iterable[Tensor], embeddings: Iterable[Tensor] = ()) -> None:
        """Collective. For parameters that are in no model. All ranks get rank 0's values."""
        new = [parameter for parameter in parameters if parameter not in self.registry]
        consistency.copy_from_main(new, self._comm)
        self.registry.add(new)
        for table in embeddings:
            self.registry.mark_embedding(table)

    def add_model(self, model: nn.Module, options: PrepareOptions, apply_savers: Callable[[], None]) -> None:
        """Collective. All ranks get rank 0's values, and the strategy puts the model on the devices."""
        with memory.in_cpu_memory():
            new = [parameter for parameter in model.parameters() if parameter not in self.registry]
            scales = [scale for parameter in new for scale in quantized.scales_of(parameter)]
            consistency.copy_from_main([*new, *scales, *model.buffers()], self._comm)
        if self.strategy.data_parallel_group.may_have_peers:
            self.norms.add(model, self.keeps_norms_apart)
            self._configure_norms()
        apply_savers()
        # The strategy's patches go on last, since they decide where the others run.
        self.registry.replace(self.strategy.setup_module(model, options))
        self.registry.add_module(model)

    def backward(self, run_backward: Callable[[], None]) -> None:
        """Run a backward whose gradients stay on this rank."""
        self.registry.run_backward(run_backward, lambda key: None)
        if self._comm.size > 1:
            self._tuner.timer.backward_ended(ends_step=False)

    def backward_and_sync(
        self, run_backward: Callable[[], None], slot: int, weight: float, overlap: bool
    ) -> tuple[Gradients, float]:
        """Collective. Run a backward that ends a step. The arguments are those of `StepInfo`.

        Returns:
            The gradients and their weight: sums over the ranks if the method has global gradients.
        """
        is_spoilt = self._losses is not None and self._losses.has_new_fault()
        stats = self._comm.stats
        stats.missed.clear()
        gradients, weight = self._backward_and_sync(run_backward, slot, weight, overlap)
        # Deferred headers are read at another moment on each rank.
        if stats.missed and not self.method.defers_headers:
            self._comm.agree_on_losses()
        return {} if is_spoilt and self.method.recover() else gradients, weight

    def _backward_and_sync(
        self, run_backward: Callable[[], None], slot: int, weight: float, overlap: bool
    ) -> tuple[Gradients, float]:
        tuner, stop_signal = self._tuner, self._stop_signal
        name = tuner.method_for_step(self._bytes_per_step) if slot == 0 else self.method.name
        if tuner.awaits_first_backward:
            self.backward(run_backward)
            name, run_backward, overlap = tuner.method_after_first_backward(), lambda: None, False
        if name != self.method.name:
            debug(f"sync changes from {self.method.name} to {name}")
            self._start_method(name)
        method = self.method
        wishes, fault = (stop_signal.asked, stop_signal.restart_asked), self._losses and self._losses.first_bad_step
        header = _HEADER.pack(weight, len(self.registry.parameters), *wishes, fault or 0)
        header += TIMING.pack(*tuner.timer.take())
        exchange = None if method.defers_headers else self._comm.exchange_headers("run.backward", header)
        # Other exchanges would fall between the buckets at different points on different ranks.
        step = StepInfo(slot, weight, overlap and not self.exchanges_in_backward, header, exchange)
        method.before_backward(step)
        self.registry.run_backward(run_backward, method.on_gradient)
        # Local sync sets its rounds by what its coding takes, which must not include the queued backward.
        tuner.timer.backward_ended(ends_step=True, always_syncs=method.defers_headers)
        if exchange is None:
            return method.after_backward(step), weight
        headers = [header for _, header in exchange.wait()]
        self._on_headers(headers)
        gradients = method.after_backward(step)
        if self._comm.device_group is not None:
            tuner.timer.sum_ended()
        if method.global_gradients:
            weight = sum(_HEADER.unpack_from(header)[0] for header in self._comm.one_per_share(headers))
        return gradients, weight

    def between_batches(self, loop: LoaderPass) -> None:
        if loop.has_trained and loop.length:
            self.method.on_batch_end(loop.batches, loop.length)
        if self._norms_are_for != self.method.name:
            self._configure_norms()

    def flush(self, label: str, complete: bool) -> None:
        """Collective. Make the weights equal on all ranks; see `SyncMethod.flush`."""
        had_diverged = self.method.has_diverged
        self.method.flush(label, complete)
        if had_diverged:
            self._tuner.forget_lags()

    def flush_if_diverged(self, label: str) -> None:
        """A complete flush, unless the weights are equal already, as when an evaluation has just seen them."""
        if self.method.has_diverged:
            self.flush(label, complete=True)

    def sum_copies(self, gradients: Gradients, weight: float) -> tuple[Gradients, float]:
        """Collective. Sum unfinished gradients and their weight exactly, on the CPU, for a checkpoint."""
        reports = self._comm.all_gather_json("saving a half-made step", [list(gradients), weight])
        keys, weights = zip(*reports, strict=True)
        totals = {}
        for key in sorted({key for theirs in keys for key in theirs}):
            total = self.strategy.sum_copies(self.registry.parameters, gradients, key)
            totals[key] = total.to_sparse(1) if key in self.registry.sparse else total
        return totals, sum(self._comm.one_per_share(weights))

    def refuse_stray_gradients(self) -> None:
        """Raise if a gradient that never went through `run.backward` is about to be used."""
        registry = self.registry
        if registry.strays and any(g.is_sparse or bool(self.strategy.local(g).any()) for g in registry.take_strays()):
            raise PotluckError(
                "a gradient came from loss.backward(), so it holds this rank's share alone. "
                "Call run.backward(loss) instead, or zero_grad() after a backward that is not for training."
            )

    def _start_empty(self) -> None:
        self.registry = ParameterRegistry(hooks_gradients=self._comm.may_have_peers)
        self.norms = BatchNormRegistry(self._loop_tracker, self._notes)
        self._norms_are_for = self._tuner.method
        self._start_method(self._tuner.method)

    def _start_method(self, name: str) -> None:
        context = SyncContext(
            self._comm,
            self.registry,
            self.norms,
            self._stop_signal,
            lambda: self._tuner.link(self._bytes_per_step(DEFAULT_SYNC)),
            self._on_headers,
            self._is_scaled,
        )
        self.method: SyncMethod = self.strategy.sync_method(context) or load_sync_method(name)(context)

    def _configure_norms(self) -> None:
        self._norms_are_for = self.method.name
        comm = self.strategy.data_parallel_group if self.method.global_batch_norm else None
        self.norms.normalise_over(comm, self.method.name)

    def _bytes_per_step(self, name: str) -> int:
        return int(load_sync_method(name).bytes_per_step(self.registry))

    def _on_headers(self, headers: list[bytes]) -> None:
        _, counts, signals, restarts, faults = zip(*(_HEADER.unpack_from(header) for header in headers), strict=True)
        if len(set(counts)) > 1:
            raise PotluckError("the ranks train different parameters. Call run.prepare alike on all of them.")
        self._stop_signal.agreed, self._stop_signal.restart_agreed = max(signals), any(restarts)
        if any(faults) and not self._has_named_a_fault:
            self._has_named_a_fault = True
            self._notes.once(describe_fault(faults, self._tuner.topology.names, self.method.is_exact))
        if not self._comm.lost:
            self._tuner.update([StepTiming(*TIMING.unpack_from(header, _HEADER.size)) for header in headers])
