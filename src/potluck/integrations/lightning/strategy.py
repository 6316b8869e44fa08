"""`PotluckStrategy`: Lightning's hooks for devices, backward, steps and collectives."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from potluck.config import settings
from potluck.config.process_info import ProcessInfo, find_process_info
from potluck.integrations.accelerate import operations
from potluck.integrations.lightning import pl
from potluck.integrations.lightning.loader import LightningLoader
from potluck.integrations.lightning.logs import SharedLog, metrics_untouched
from potluck.integrations.lightning.members import LightningMembers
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
        return operations.reduce(gradient, "sum")[find_process_info().rank]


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
        self._resumer = ResumeCallback(trainer, runtime, self._members)
        lightning_compat.keep_samplers(trainer)
        if self._info.pool_port is not None:
            # It would make every rank wait for rank 0 at every step. The launchers stop a pool's workers.
            lightning_compat.stop_polling_for_sigterm(trainer)

    def model_to_device(self) -> None:
        self.lightning_module.to(self.root_device)
        self._runtime.add_model(self.lightning_module)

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
        with self._stepping(), self._members.regrouper.in_a_step() if self._members else contextlib.nullcontext():
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._stepping():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._stepping():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._runtime.autocast():
            return super().predict_step(*args, **kwargs)

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        share = self._runtime.loop_tracker.share
        is_filler = share is not None and share.size == 0
        metrics = metrics_untouched(self.lightning_module) if is_filler else contextlib.nullcontext()
        with metrics, self._runtime.autocast():
            yield

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Any:
        runtime, plugin, module = self._runtime, self.precision_plugin, self.lightning_module
        loss = plugin.pre_backward(closure_loss, module)
        if self.world_size > 1:
            runtime.adopt_new_parameters()

        def run(weighted: Tensor) -> None:
            plugin.backward(weighted, module, optimizer, *args, **kwargs)

        syncs = not (module.automatic_optimization and lightning_compat.is_accumulating(module.trainer))
        syncs = syncs and not (self._members is not None and self._members.repeats_an_earlier_batch)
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
        return super().lightning_module_state_dict()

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
        super().teardown()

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
