"""`PotluckStrategy`: Lightning's hooks for devices, backward, steps and collectives."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from potluck.config import settings
from potluck.config.process_info import ProcessInfo, find_process_info
from potluck.integrations import process
from potluck.integrations.accelerate import operations
from potluck.integrations.lightning import dividing, pl
from potluck.integrations.lightning.loader import LightningLoader
from potluck.integrations.lightning.logs import SharedLog, metrics_untouched
from potluck.integrations.lightning.members import LightningMembers
from potluck.integrations.lightning.pieces import StepInPieces
from potluck.integrations.lightning.resuming import ResumeCallback
from potluck.integrations.runtime import IntegrationRuntime, LibraryProfile
from potluck.utils.compat import lightning_compat
from potluck.utils.errors import SettingError

_LIBRARY = LibraryProfile(
    "potluck.lightning",
    {
        "accumulate": "Trainer(accumulate_grad_batches=...)",
        "checkpoint_dir": "ModelCheckpoint, and fit(ckpt_path='last')",
        "log_to": "Trainer(logger=...)",
        "progress": "Trainer(enable_progress_bar=...)",
    },
    is_elastic=True,
)
_MIXED = {"16-mixed": "fp16", "bf16-mixed": "bf16"}


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return operations.gather(tensor[None])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return operations.reduce(gradient, "sum")[process.current().comm.data_parallel_rank]


# No ParallelStrategy, which Lightning refuses on a Mac.
class PotluckStrategy(pl.strategies.Strategy):
    """Trains on the ranks that `potluck launch`, `host` or `join` started. A loader's batch is the global batch.

    Args:
        precision: as for `potluck.Run`. By default, the Trainer's `16-mixed` or `bf16-mixed`.
        sync: `exact`, `compressed`, `local` or `auto`.
    """

    strategy_name = "potluck"
    accelerator: Any
    precision_plugin: Any
    _pieces: StepInPieces

    def __init__(self, *, precision: str | None = None, sync: str | None = None) -> None:
        super().__init__()
        self._asked = settings.checked({"precision": precision, "sync": sync})
        self._first_info = find_process_info()
        self._members: LightningMembers | None = None
        self._made: IntegrationRuntime | None = None
        self._resumer: ResumeCallback | None = None
        self._loaders: list[LightningLoader] = []
        #: Lightning puts here the devices that the Trainer asked for.
        self.parallel_devices: list[torch.device] = []

    @property
    def _info(self) -> ProcessInfo:
        """A pool's members may change."""
        return self._first_info if self._made is None else self._made.info

    @property
    def _runtime(self) -> IntegrationRuntime:
        """Made late, when the Trainer has said which device and precision it wants."""
        if self._made is None:
            mixed = _MIXED.get(self.precision_plugin.precision)
            on_cpu = isinstance(self.accelerator, pl.accelerators.CPUAccelerator)
            self._made = runtime = IntegrationRuntime(_LIBRARY, {"precision": mixed, **self._asked}, on_cpu)
            self._members = LightningMembers(self, runtime) if runtime.comm.is_elastic else None
            if runtime.device.type == "cpu":
                self.accelerator = pl.accelerators.CPUAccelerator()
            if mixed or runtime.resolved.precision != "fp32":
                # Potluck casts and scales, so this plugin only names what runs.
                self.precision_plugin = pl.plugins.Precision()
                names = {running: name for name, running in _MIXED.items()}
                self.precision_plugin.precision = names.get(runtime.resolved.precision, "32-true")
        return self._made

    @property
    def root_device(self) -> torch.device:
        return self._runtime.device

    @property
    def global_rank(self) -> int:
        return self._info.rank

    @property
    def is_global_zero(self) -> bool:
        return self._info.rank == 0

    @property
    def local_rank(self) -> int:
        return self._info.local_rank

    @property
    def world_size(self) -> int:
        return self._info.world_size

    @property
    def node_rank(self) -> int:
        machines = [] if self._made is None else self._made.topology.machines
        return next((number for number, ranks in enumerate(machines) if self.global_rank in ranks), 0)

    @property
    def is_distributed(self) -> bool:
        """Lightning does not allow it to change, though a pool may shrink to one."""
        return self._first_info.world_size > 1

    def connect(self, model: Any) -> None:
        if self.lightning_module not in (None, model):
            self._runtime.forget_models()
        super().connect(model)
        if self.world_size > 1:
            model.log = SharedLog(model, self._runtime)

    def setup_environment(self) -> None:
        runtime, trainer = self._runtime, self.lightning_module.trainer
        super().setup_environment()
        if len(self.parallel_devices) not in (0, 1, self._info.local_size):
            runtime.notes.once(
                f"the Trainer's {len(self.parallel_devices)} devices are set aside: this machine runs "
                f"{self._info.local_size} rank(s). Start the script with potluck launch --devices N or --virtual N."
            )
        if runtime.pieces.count > 1:
            self.lightning_module.log = SharedLog(self.lightning_module, runtime)
        self._pieces = StepInPieces(runtime)
        self._resumer = ResumeCallback(trainer, runtime, self._members)
        lightning_compat.keep_samplers(trainer)
        if self._info.pool_port is not None:
            # It would make every rank wait for rank 0 at every step. The launchers stop a pool's workers.
            lightning_compat.stop_polling_for_sigterm(trainer)

    def model_to_device(self) -> None:
        runtime, module = self._runtime, self.lightning_module
        if runtime.places_weights:
            lightning_compat.set_device(module, self.root_device)
        else:
            module.to(self.root_device)
        runtime.add_model(module, others=lightning_compat.given_training_loaders(module.trainer))
        if runtime.whole.is_divided:
            dividing.adapt(module, self.precision_plugin, runtime)

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        if not self._runtime.whole.is_divided:
            return super().optimizer_state(optimizer)
        with self._gathering():
            return self._runtime.whole.optimizer_state(getattr(optimizer, "optimizer", optimizer))

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        if not (self._runtime.whole.is_divided or self._runtime.resolved.main.offload_optimizer):
            super().load_optimizer_state_dict(checkpoint)
            return
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            self._runtime.whole.load_optimizer(optimizer, saved)

    def _gathering(self) -> contextlib.AbstractContextManager[None]:
        return self._runtime.reducer.strategy.gathering_into(self.lightning_module.trainer.default_root_dir)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        self._runtime.reducer.registry.optimizers.clear()
        for optimizer in self.optimizers:
            self._runtime.add_optimizer(optimizer)

    def process_dataloader(self, dataloader: Any) -> Any:
        """Each rank predicts all samples, so that `predict` returns what it does in one process."""
        runtime, trainer, resumer = self._runtime, self.lightning_module.trainer, self._resumer
        if trainer.predicting or resumer is None:
            return dataloader
        if not isinstance(dataloader, DataLoader):
            if self.world_size > 1:
                raise SettingError(f"a {type(dataloader).__name__} cannot be divided among ranks. Use a DataLoader.")
            return dataloader
        prepared = runtime.preparer.prepare([dataloader], None, None)[0]
        resume = resumer.positions.pop(0) if trainer.training and resumer.positions else None
        loader = LightningLoader(prepared, runtime, resume)
        if trainer.training:
            self._retire(resumer)
            resumer.loaders.append(loader)
        else:
            self._loaders.append(loader)
        return loader

    def _retire(self, resumer: ResumeCallback) -> None:
        """The training loaders that have run, when Lightning makes them anew."""
        for loader in [loader for loader in resumer.loaders if loader.has_begun]:
            loader.close()
            resumer.loaders.remove(loader)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._members is not None:
            self._members.note_batch(args[1:], kwargs)
        plain = super().training_step

        def step(batch: Any) -> Any:
            return self._step(functools.partial(plain, batch, *args[1:], **kwargs))

        with self._members.regrouper.in_a_step() if self._members else contextlib.nullcontext():
            if self._runtime.pieces.count == 1:
                return step(args[0])
            return self._pieces.run(self.lightning_module, step, args[0])

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(functools.partial(super().validation_step, *args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(functools.partial(super().test_step, *args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(functools.partial(super().predict_step, *args, **kwargs), has_share=False)

    def _step(self, step: Callable[[], Any], has_share: bool = True) -> Any:
        runtime, module = self._runtime, self.lightning_module
        share = runtime.loop_tracker.share
        is_filler = has_share and share is not None and share.size == 0
        with metrics_untouched(module) if is_filler else contextlib.nullcontext(), runtime.autocast():
            return dividing.as_forward(module, step) if runtime.reducer.strategy.shards_weights else step()

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Any:
        runtime, plugin, module = self._runtime, self.precision_plugin, self.lightning_module
        loss = plugin.pre_backward(closure_loss, module)
        if self.world_size > 1:
            runtime.adopt_new_parameters()

        def run(weighted: Tensor) -> None:
            plugin.backward(weighted, module, optimizer, *args, **kwargs)

        syncs = not (module.automatic_optimization and lightning_compat.is_accumulating(module.trainer))
        syncs = syncs and not (self._members is not None and self._members.repeats_an_earlier_batch)
        if not self._pieces.finish(syncs):
            runtime.ddp.backward(loss, runtime.part_of_the_batch(), syncs, run)
        return plugin.post_backward(loss, module)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        runtime = self._runtime

        def closure_and_sync() -> Any:
            loss = closure()
            if self._members is not None and self._resumer is not None:
                self._members.complete_step(optimizer, self._resumer.loaders)
            # After an overflow there are no gradients, so the step changes nothing.
            runtime.ddp.may_step(runtime.part_of_the_batch())
            # A line search decides from the loss, so every rank must see the same one.
            return runtime.mean(loss, None) if loss is not None and isinstance(optimizer, torch.optim.LBFGS) else loss

        return super().optimizer_step(optimizer, closure_and_sync, model, **kwargs)

    def lightning_module_state_dict(self) -> Any:
        if self._resumer is None or not self._resumer.is_saving_alone:
            self._runtime.reducer.flush_if_diverged("a checkpoint")
        if not self._runtime.whole.is_divided:
            return super().lightning_module_state_dict()
        with self._gathering():
            return self._runtime.whole.weights(self.lightning_module)

    def on_validation_start(self) -> None:
        self._runtime.reducer.flush("the start of validation", complete=False)

    def on_validation_end(self) -> None:
        for loader in self._loaders:
            loader.close()

    on_test_end = on_validation_end

    def teardown(self) -> None:
        resumer, self._resumer = self._resumer, None
        if resumer is not None:
            resumer.remove()
            for loader in resumer.loaders:
                loader.close()
        self.on_validation_end()
        if isinstance(getattr(self.lightning_module, "log", None), SharedLog):
            del self.lightning_module.log
        if self._made is None or not self._made.whole.is_divided:
            super().teardown()
            return
        # Lightning would move the model to the CPU, and a divided one must stay on its devices.
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()

    def barrier(self, name: str | None = None) -> None:
        self._runtime.comm.all_gather_bytes("a barrier")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        # Lightning sends the names of its folders, and a pool carries only plain values.
        is_path = self._info.machine and isinstance(obj, os.PathLike)
        return self._runtime.process.from_rank("a broadcast", os.fspath(obj) if is_path else obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self.world_size == 1:
            return tensor
        name = "sum" if reduce_op is None else str(getattr(reduce_op, "name", reduce_op)).lower()
        return operations.reduce(tensor, "mean" if name == "avg" else name)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self._runtime.comm.all_gather_json("a decision", bool(decision))
        return False not in decisions if all else True in decisions

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        shapes = self._runtime.comm.all_gather_json("all_gather", list(tensor.shape))
        if any(shape != shapes[0] for shape in shapes):
            raise SettingError(
                f"all_gather got shapes {shapes}, since the ranks' shares of this batch differ. Use self.log or "
                "torchmetrics; or --shares 1,1, with batches that divide evenly."
            )
        if self.world_size == 1:
            return tensor
        return _Gather.apply(tensor if sync_grads else tensor.detach())
