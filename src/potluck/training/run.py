"""`Run`: the one object that a training script talks to."""

import builtins
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from potluck.config.settings import folder_path
from potluck.distributed import current_call
from potluck.hardware.memory import in_cpu_memory
from potluck.training import by_steps
from potluck.training.guards.loop import LoopGuards
from potluck.training.pool.regrouper import Regrouper
from potluck.training.runtime import Runtime
from potluck.utils.errors import PotluckError, SettingError

_T = TypeVar("_T")
_Placement = Mapping[str, int] | None


class Run:
    """This process's part in a training run: alone, under `potluck launch` or torchrun, or in a pool.

    Every rank must call `prepare`, `epochs`, `steps`, `backward`, `gather`, `mean`, `save` and `load` in one order.

    Args:
        precision: `fp32` (the default: no autocast), `bf16`, `fp16`, or `auto` for the fastest safe one per device.
            `bf16-forced` and `fp16-forced` run even where the device does them badly.
        strategy: `replicate` (the default), `shard`, `split`, or `auto` for the simplest that fits.
        replicas: under `shard` or `split`, how many copies of the model train side by side; 1 by default.
        sync: `exact`, `compressed`, `local` or `auto`.
        accumulate: how many loader batches make one step.
        micro_batches: run the loop's body on this many pieces of each training batch, to need less memory.
        activation_checkpointing: keep only each block's input, and run the block again in backward.
        offload_optimizer: keep the optimizers' state in the CPU's memory, and step there.
        fused_loss: take `cross_entropy` of the output layer without holding all the logits.
        stream_frozen: keep frozen weights in the CPU's memory, and bring each block to the device as it is needed.
        pipeline: under `split`, how many pieces of a batch the stages work on at once; 1 makes them take turns.
        checkpoint_dir: a folder to save in, and to resume from when it holds a checkpoint.
        checkpoint_every: steps between checkpoints. By default there is one after each epoch.
        checkpoint_keep: how many checkpoints a folder keeps; 3 by default.
        log_to: where `log` writes: any of a `.jsonl` file, `stdout` (the default), `tensorboard[:FOLDER]`,
            `wandb[:PROJECT]` and `mlflow[:EXPERIMENT]`.
        progress: whether to show a progress bar and a closing table. By default, only under a launcher.

    The command line overrules these arguments, and they overrule potluck.toml.

    Raises:
        PotluckError: a setting has a value that is not allowed, the ranks cannot connect, or `checkpoint_dir` cannot
            be written or holds only damaged checkpoints. Any method raises it if the ranks are in different calls.
    """

    _IMPOSED: ClassVar[dict[str, Any]] = {}

    @current_call.named("potluck.Run()")
    def __init__(
        self,
        *,
        precision: str | None = None,
        strategy: str | None = None,
        replicas: int | None = None,
        sync: str | None = None,
        accumulate: int | None = None,
        micro_batches: int | None = None,
        activation_checkpointing: bool | None = None,
        offload_optimizer: bool | None = None,
        fused_loss: bool | None = None,
        stream_frozen: bool | None = None,
        pipeline: int | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        checkpoint_keep: int | None = None,
        log_to: str | os.PathLike[str] | Sequence[str] | None = None,
        progress: bool | None = None,
    ) -> None:
        training = {"precision": precision, "strategy": strategy, "sync": sync, "accumulate": accumulate}
        memory = {"replicas": replicas, "micro_batches": micro_batches, "offload_optimizer": offload_optimizer}
        memory |= {"activation_checkpointing": activation_checkpointing, "fused_loss": fused_loss}
        memory |= {"stream_frozen": stream_frozen, "pipeline": pipeline}
        saving = {"checkpoint_dir": checkpoint_dir, "checkpoint_every": checkpoint_every}
        others = {"checkpoint_keep": checkpoint_keep, "log_to": log_to, "progress": progress}
        self._runtime = runtime = Runtime({**training, **memory, **saving, **others}, self._IMPOSED)
        self._comm, self._engine = runtime.comm, runtime.engine
        is_saved = bool(runtime.resolved.main.checkpoint_dir or runtime.info.machine)
        parts = runtime.context, runtime.reducer, runtime.engine, runtime.preparer, runtime.replica_guard
        self._guards = LoopGuards(*parts, runtime.states, is_saved)
        if runtime.comm.may_have_peers:
            runtime.loop_tracker.callbacks.append(runtime.preparer)
        if runtime.comm.is_elastic:
            Regrouper(runtime)
        self._watches_optimizers = runtime.comm.may_have_peers or runtime.engine.can_hold
        # On one device with nothing to hold back, every call that is saved shows in a small step's time.
        is_plain = not (self._watches_optimizers or runtime.autocast.emulates)
        self._backward = runtime.engine.backward if is_plain else self._full_backward

    @property
    def rank(self) -> int:
        """This process's number, from 0. In a pool it may change with the members, but the host's stays 0."""
        return self._comm.shown_rank

    @property
    def world_size(self) -> int:
        """The number of processes in the run. In a pool it follows the members."""
        return self._comm.shown_size

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which should be the one to write files."""
        return self._comm.shown_rank == 0

    @property
    def device(self) -> torch.device:
        """The device that this rank's models and batches are on."""
        return self._runtime.device

    @property
    def precision(self) -> str:
        """What really runs on this rank: `fp32`, `bf16` or `fp16`."""
        return self._runtime.resolved.precision

    @property
    def accumulate(self) -> int:
        """Batches to a step, which the command line may have set. A per-step schedule's length depends on it."""
        return self._runtime.resolved.accumulate

    @property
    def step(self) -> int:
        """Global steps so far. One that overflowed does not count."""
        return self._engine.step

    @property
    def stepped(self) -> bool:
        """Whether the last `backward` ended a step."""
        return self._engine.stepped

    @overload
    def prepare(
        self, only: _T, /, *, dtype: torch.dtype | None = None, placement: _Placement = None, batch_dim: Any = None
    ) -> _T: ...
    @overload
    def prepare(
        self,
        first: Any,
        second: Any,
        /,
        *others: Any,
        dtype: torch.dtype | None = None,
        placement: _Placement = None,
        batch_dim: Any = None,
    ) -> tuple[Any, ...]: ...
    @current_call.named("run.prepare")
    def prepare(
        self, *objects: Any, dtype: torch.dtype | None = None, placement: _Placement = None, batch_dim: Any = None
    ) -> Any:
        """Make objects ready for this run. Call it on all ranks, in any order and any number of calls.

        Args:
            objects: models, optimizers, DataLoaders, schedulers, and anything else with a `state_dict` to save.
            dtype: converts a model's weights, each only on the device that gets it.
            placement: splits a model by hand, as in `{"conv1": 0, "conv2": 1}`.
            batch_dim: for a loader with `batch_size=None`, the dimension of its tensors that holds the samples. A tuple
                or dict gives one for each field, and None keeps a field whole.

        Returns:
            The objects in the same order, or the object itself if there is one. A loader comes back as a new object
            that yields this rank's share of each batch. The others change in place.

        Raises:
            PotluckError: an object is of another kind, the ranks have different models, optimizers or data, or an
                object does not fit the checkpoint that the run resumes from.
        """
        prepared = self._runtime.preparer.prepare(objects, dtype, placement, batch_dim=batch_dim)
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    @current_call.named("run.epochs")
    def epochs(self, n: int) -> Iterator[int]:
        """Count like `range(n)`. A run that resumes starts at the epoch where it stopped.

        Args:
            n: the number of epochs in the whole run, including those that a checkpoint has done.

        Raises:
            PotluckError: `n` is not a whole number, or the ranks ask for different numbers.
        """
        return self._runtime.epoch_tracker.run_epochs(self._agreed_count("epochs", n))

    @current_call.named("run.steps")
    def steps(self, n: int, data: DataLoader[Any] | Callable[[], Any] | None = None) -> Iterator[Any]:
        """Loop until `run.step` is `n`, in place of both `epochs` and a loader's loop. A resumed run goes on there.

        Args:
            n: the number of steps in the whole run, including those that a checkpoint has done.
            data: a DataLoader, which starts again when it runs out; or a function that returns a new global batch,
                the same on every rank. The loop gets this rank's share. Without `data` it gets `run.step`, and each
                rank draws its own random numbers.

        Raises:
            PotluckError: `n` is not a whole number, the ranks ask for different numbers, the ranks' functions return
                different batches, or the loop makes no steps.
        """
        total = self._agreed_count("steps", n)
        return by_steps.run_steps(self._runtime, total, by_steps.loader_for(self._runtime, data), data is not None)

    def _agreed_count(self, name: str, n: int) -> int:
        if isinstance(n, bool) or not hasattr(n, "__index__") or n < 0:
            raise SettingError(f"run.{name} got {n!r}; use a whole number, 0 or more.")
        wanted = self._comm.all_gather_json(f"run.{name}", int(n))
        if len(set(wanted)) > 1:
            raise PotluckError(f"the ranks ask for different numbers of {name}: {wanted}. Give all the same arguments.")
        return int(n)

    def backward(self, loss: Tensor, count: Any = None, *, retain_graph: bool = False) -> None:
        """Replace `loss.backward()`. Afterwards each `p.grad` is the final, unscaled, global gradient, or None.

        Args:
            loss: a mean over this rank's share of the batch.
            count: what the loss was divided by, if it is a mean over tokens or class weights and not over samples.
            retain_graph: as for `Tensor.backward`.

        Raises:
            PotluckError: the loss has several values, a gradient came from a plain `loss.backward()`, a resumed run
                does not use `epochs`, or 50 steps in a row have overflowed in fp16.
        """
        states = self._runtime.states
        if states.is_fresh:
            self._runtime.begin_training()
        if states.leaves_weights_out:
            states.before_backward()
        states.awaits_update = True
        self._backward(loss, count, retain_graph)

    @current_call.named("run.backward")
    def _full_backward(self, loss: Tensor, count: Any, retain_graph: bool) -> None:
        if self._watches_optimizers:
            self._runtime.preparer.adopt_new_parameters()
            self._runtime.mean_weights.note_loss(loss)
        with self._runtime.autocast.for_backward():
            self._engine.backward(loss, count, retain_graph)
        if self._comm.size > 1:
            self._guards.after_backward(loss, count)

    @current_call.named("run.gather")
    def gather(self, x: _T, *, pad: float | None = None) -> _T:
        """Join the ranks' per-sample results. Call it on all ranks, inside a prepared loader's loop.

        Args:
            x: a tensor, an array or a list with an entry for each sample; or a tuple, dict or dataclass of those.
            pad: fills out tensors whose other dimensions differ by rank, such as padded sequences.

        Returns:
            The results for the global batch, in its order, on every rank. Tensors keep their gradients, so a loss may
            compare the samples of the whole batch.

        Raises:
            PotluckError: `x` lacks an entry for each sample, or its shapes differ by rank and there is no `pad`.
        """
        gathered: _T = self._runtime.gather(x, pad)
        return gathered

    @current_call.named("run.mean")
    def mean(self, value: Any, count: Any = None) -> Any:
        """Average a value over the global batch. Call it on all ranks; it waits for them.

        Args:
            value: this rank's mean: a number, a tensor, or a tuple, list or dict of those.
            count: what it was divided by, as in `backward`. By default, the size of this rank's share. After a
                loop, that is its share of the last batch.

        Returns:
            The weighted mean of the ranks' values. It is the same on every rank.

        Raises:
            PotluckError: `value` holds no numbers, its shape differs by rank, or `count` is not a number, 0 or more.
        """
        return self._runtime.mean(value, count)

    @current_call.named("run.clip_grad_norm_")
    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the global gradient, as `torch.nn.utils.clip_grad_norm_` does. Call it on all ranks.

        Args:
            parameters: those whose gradients are clipped together.
            max_norm: the largest norm that is left as it is.
            norm_type: the order of the norm.

        Returns:
            The norm before clipping. On a batch that ends no step, nothing is clipped and the result is 0.
        """
        if self._engine.holds:
            return torch.zeros((), device=self._runtime.device)
        return self._runtime.reducer.strategy.clip_grad_norm(parameters, max_norm, norm_type)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context with the run's precision, for code outside a prepared model's `forward`."""
        return self._runtime.autocast()

    @current_call.named("run.state_dict")
    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Copy a model's whole weights to the CPU, under the plain model's keys. Call it on all ranks.

        Args:
            model: a prepared model, which may be compiled, sharded or split.
        """
        with in_cpu_memory():
            self._runtime.reducer.flush_if_diverged("run.state_dict")
            return self._runtime.reducer.strategy.weights(model, copy=True)

    @current_call.named("run.save")
    def save(self, dir: str | os.PathLike[str]) -> None:
        """Add a checkpoint to a folder: everything that was prepared, and the position in the data.

        Call it on all ranks, after the optimizer's and the scheduler's `step()`, or last in an epoch.

        Args:
            dir: the folder. Nothing in it is overwritten, and it keeps its newest `checkpoint_keep` checkpoints.

        Raises:
            PotluckError: the folder cannot be written, or a prepared object's state holds code.
        """
        folder = folder_path("run.save's folder", dir)
        if (postponed := self._runtime.micro_batches.postponed) is not None:
            self._runtime.notes.once("run.save came between two micro-batches, so it waits for the end of the batch.")
            postponed[folder] = lambda: self.save(folder)
            return
        if self._engine.stepped and self._runtime.states.awaits_update and self._runtime.states.optimizers:
            self._runtime.notes.once(
                "run.save came before optimizer.step(), so that update is not saved. Call it after."
            )
        if not self._comm.is_loading:
            self._runtime.checkpointer.save(folder, "run.save")

    @current_call.named("run.load")
    def load(self, dir: str | os.PathLike[str]) -> None:
        """Go back to a checkpoint. Call it on all ranks.

        Args:
            dir: one checkpoint; or a folder of them, of which the newest undamaged one is used.

        Raises:
            PotluckError: there is no undamaged checkpoint, or it is from another model, optimizer or a newer format.
        """
        # A pool that starts the script again, or that this machine joins late, has already gone past this call.
        if self._comm.is_loading or (self._runtime.has_restarted and self._runtime.epoch_tracker.must_seek):
            return
        if self._runtime.checkpointer.load(folder_path("run.load's folder", dir), "run.load", at_start=False) is None:
            raise PotluckError(f"{os.path.abspath(dir)} holds no checkpoint. Give the folder that run.save was given.")

    def print(self, *values: Any, **options: Any) -> None:
        """Call `print` with these arguments, on rank 0 alone."""
        if self.is_main:
            builtins.print(*values, **{"flush": True, **options})

    @current_call.named("run.log")
    def log(self, values: Mapping[str, Any], *, mean: bool = False, count: Any = None) -> None:
        """Write values, with the step, to each target of `log_to`.

        Args:
            values: numbers, tensors or text, by name. Without `mean`, rank 0's are written.
            mean: average each number over the ranks, which must all make this call. A training loop does not wait
                for that, so the line may be written a few steps later.
            count: weights the mean, as in `backward`.

        Raises:
            PotluckError: `values` is not a dict, `count` comes without `mean`, or the ranks average different names.
        """
        if not isinstance(values, Mapping):
            raise SettingError(f"run.log got a {type(values).__name__}; use a dict, such as {{'loss': loss}}.")
        if count is not None and not mean:
            raise SettingError("run.log got a count, which only weights a mean. Add mean=True, or leave it out.")
        runtime = self._runtime
        weight = runtime.mean_weights.weight_of(values, count) if mean else None
        runtime.metric_logger.add(values, self.step, weight, waits=mean and not runtime.is_training)
