"""The part of `Accelerator` that prepares objects, and lets go of them."""

import gc
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from potluck.hardware.autocast import AutocastForward
from potluck.hardware.module import module_of
from potluck.integrations.accelerate.loader import AccelerateLoader, LoaderOptions
from potluck.integrations.accelerate.options import (
    GradientAccumulationPlugin,
    ProjectConfiguration,
)
from potluck.integrations.accelerate.records import SavingMixin
from potluck.integrations.accelerate.skipping import skip_first_batches
from potluck.integrations.accelerate.stepping import (
    GatedOptimizer,
    GatedScheduler,
    GradientState,
    Scaler,
)
from potluck.training import step_hooks
from potluck.utils.errors import PotluckError, SettingError
from potluck.utils.plain_model import uncompiled


class PrepareMixin(SavingMixin):
    device_placement = step_scheduler_with_optimizer = True

    def __init__(
        self,
        loader_options: LoaderOptions,
        plugin: GradientAccumulationPlugin,
        project: ProjectConfiguration,
        log_with: Any,
        compiler: Any,
    ) -> None:
        runtime = loader_options.runtime
        super().__init__(runtime, project, log_with)
        self.dataloader_config = loader_options.configuration
        self.gradient_state = GradientState(
            plugin, runtime.resolved.accumulate, loader_options.active, runtime.loop_tracker
        )
        self.scaler = self._stateful.scaler = runtime.ddp.scale and Scaler(runtime.ddp.scale)
        self._loader_options = loader_options
        backend = str(getattr(compiler, "value", compiler or "no")).lower()
        self._compiler = None if backend == "no" else backend
        #: The models that `free_memory` let go of, and how many more losses are searched for them.
        self._released: list[weakref.ref[nn.Module]] = []
        self._looks_left = 0
        #: What this rank's next loss counts for, where the loader's share does not say.
        self._part: float | None = None
        #: Trainer's training loader, for the estimate of a step.
        self._loaders_seen: list[DataLoader[Any]] = []

    @property
    def split_batches(self) -> bool:
        return self.dataloader_config.split_batches

    @property
    def _models(self) -> list[nn.Module]:
        return self._stateful.models

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Models, optimizers, loaders and schedulers. Anything else comes back as it is."""
        if device_placement is not None and len(device_placement) != len(args):
            raise SettingError(f"device_placement has {len(device_placement)} entries for {len(args)} objects.")
        # Models first, since an optimizer's state follows its parameters; schedulers last, to find their optimizers.
        pairs = list(zip(args, device_placement or [None] * len(args), strict=True))
        others = [item.plain if isinstance(item, AccelerateLoader) else item for item in (*self._loaders_seen, *args)]
        prepared = [
            self._prepare_model(item, moves, others) if isinstance(item, nn.Module) else item for item, moves in pairs
        ]
        for number, (item, moves) in enumerate(pairs):
            if isinstance(item, DataLoader):
                prepared[number] = self.prepare_data_loader(item, moves)
            elif isinstance(item, Optimizer):
                prepared[number] = self.prepare_optimizer(item)
        prepared = [self.prepare_scheduler(item) if _is_scheduler(item) else item for item in prepared]
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        """The model itself, with no wrapper around it; on this rank's device unless `device_placement` is False."""
        return self._prepare_model(model, device_placement, self._loaders_seen)

    def _prepare_model(self, model: Any, device_placement: bool | None, others: Sequence[Any]) -> Any:
        plain = uncompiled(model)
        if not any(plain is uncompiled(known) for known in self._models):
            self._runtime.add_model(
                model, self.device_placement if device_placement is None else device_placement, others
            )
            self._models.append(model)
        return torch.compile(model, backend=self._compiler) if self._compiler and model is plain else model

    def prepare_data_loader(self, data_loader: DataLoader[Any], device_placement: bool | None = None) -> Any:
        """Return a loader that yields this rank's batches, on its device unless `device_placement` is False."""
        if isinstance(data_loader, AccelerateLoader):
            return data_loader
        moves = self.device_placement if device_placement is None else device_placement
        return AccelerateLoader(data_loader, self._loader_options, moves and self.device.type != "cpu")

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """Return a wrapper of `optimizer` that steps only on a batch that ends a step."""
        plain = optimizer.optimizer if isinstance(optimizer, GatedOptimizer) else optimizer
        for known in self._stateful.optimizers:
            if known.optimizer is plain:
                return known
        self._runtime.add_optimizer(plain)
        gated = GatedOptimizer(plain, self.gradient_state, lambda: self._may_step(plain), self._runtime.whole)
        self._stateful.optimizers.append(gated)
        return gated

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Return a wrapper of `scheduler` that steps when its optimizer does."""
        plain = scheduler.scheduler if isinstance(scheduler, GatedScheduler) else scheduler
        for known in self._stateful.schedulers:
            if known.scheduler is plain:
                return known
        optimizers = self._stateful.optimizers
        own = [gated for gated in optimizers if plain.optimizer in (gated, gated.optimizer)] or optimizers
        gradients = self.gradient_state if self.step_scheduler_with_optimizer else None
        gated = GatedScheduler(plain, own, gradients, 1 if self.split_batches else self.num_processes)
        self._stateful.schedulers.append(gated)
        return gated

    def skip_first_batches(self, dataloader: DataLoader[Any], num_batches: int = 0) -> DataLoader[Any]:
        """Return a loader that starts after `num_batches` batches of `dataloader`."""
        return skip_first_batches(dataloader, num_batches)

    def unwrap_model(self, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        """Return `model` without the wrappers that the two options do not keep."""
        for each in () if keep_fp32_wrapper else (model, uncompiled(model)):
            if (patch := AutocastForward.find(each)) is not None:
                patch.remove()
        return model if keep_torch_compile else uncompiled(model)

    def free_memory(self, *objects: Any) -> list[None]:
        """Let go of all that was prepared. A model that trains again is taken back."""
        self._runtime.forget_models()
        self._released = [*(kept for kept in self._released if kept() is not None), *map(weakref.ref, self._models)]
        # Enough for the several losses of a GAN's step.
        self._looks_left = 4 if self._released else 0
        for prepared in (self._stateful.models, self._stateful.optimizers, self._stateful.schedulers):
            prepared.clear()
        self.step = 0
        gc.collect()
        if self.device.type != "cpu":
            getattr(module_of(self.device), "empty_cache", lambda: None)()
        return [None] * len(objects)

    clear = free_memory

    def _own_part(self) -> float:
        return self._runtime.part_of_the_batch() if self._part is None else self._part

    def _take_back_what_trains(self, loss: Tensor) -> None:
        """Some scripts call `free_memory` only to empty a cache."""
        self._looks_left -= 1
        used = _leaves_of(loss)
        for model in [model for released in self._released if (model := released()) is not None]:
            if any(id(parameter) in used for parameter in model.parameters()):
                self.prepare_model(model, device_placement=False)

    def _may_step(self, optimizer: Optimizer) -> bool:
        runtime = self._runtime
        if self._released and not any(optimizer is known for known in runtime.reducer.registry.optimizers):
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            if any(p.grad is not None and p not in runtime.reducer.registry for p in parameters):
                raise PotluckError("free_memory let go of this optimizer's model. Pass both to prepare again.")
            runtime.add_optimizer(optimizer)
        return runtime.ddp.may_step(self._own_part())


def _leaves_of(loss: Tensor) -> set[int]:
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _is_scheduler(item: Any) -> bool:
    return not isinstance(item, Optimizer) and step_hooks.is_scheduler(item)
