"""`Accelerator`: preparing, backward and gathering."""

import contextlib
import dataclasses
import gc
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from potluck import gates, settings
from potluck.data import tree
from potluck.errors import SettingError
from potluck.hardware.autocast import AutocastForward
from potluck.hardware.module import module_of
from potluck.integrations import stock_accelerate
from potluck.integrations.accelerate import absent, operations
from potluck.integrations.accelerate.loader import Dealing, TurnLoader, skip_first_batches
from potluck.integrations.accelerate.options import (
    DataLoaderConfiguration,
    GradientAccumulationPlugin,
    ProjectConfiguration,
)
from potluck.integrations.accelerate.records import Records
from potluck.integrations.accelerate.state import AcceleratorState
from potluck.integrations.accelerate.stepping import (
    BeforeForward,
    GatedOptimizer,
    GatedScheduler,
    GradientState,
    Scaler,
)
from potluck.integrations.harness import Harness, Library
from potluck.plain_model import uncompiled
from potluck.strategies import agreement

_CANNOT_RESUME = (
    "an Accelerator's loop cannot go on with other machines. Start again from its last save_state, or write the loop "
    "with potluck.Run, which can."
)


class Accelerator(Records):
    """Accelerate's class of that name, with its arguments and its meanings. The command line overrules them."""

    _LIBRARY = Library("potluck.accelerate", {"checkpoint_dir": "save_state and load_state"}, follows_speed=False)
    #: No sample is repeated to fill a last batch, and BatchNorm sees the global one.
    _IS_EXACT = False
    #: Scripts look at these to tell which engine runs.
    is_fsdp2 = False

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int = 1,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        *,
        rng_types: Sequence[Any] | None = None,
        log_with: Any = None,
        project_dir: Any = None,
        project_config: ProjectConfiguration | None = None,
        gradient_accumulation_plugin: GradientAccumulationPlugin | None = None,
        step_scheduler_with_optimizer: bool = True,
        kwargs_handlers: Sequence[Any] | None = None,
        dynamo_backend: Any = None,
        **others: Any,
    ) -> None:
        for name in (name for name, value in others.items() if value is not None):
            absent.refuse(name)
        configuration = dataloader_config or DataLoaderConfiguration()
        if split_batches is not None:
            configuration = dataclasses.replace(configuration, split_batches=split_batches)
        if configuration.use_stateful_dataloader:
            absent.refuse("use_stateful_dataloader")
        plugin = gradient_accumulation_plugin or GradientAccumulationPlugin(gradient_accumulation_steps)
        if gradient_accumulation_plugin is not None and gradient_accumulation_steps != 1:
            raise SettingError("gradient_accumulation_steps and its plugin exclude each other. Pass one.")
        self._shares_buffers = _shares_buffers(kwargs_handlers or ()) and not self._IS_EXACT
        cpu = cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
        steps = plugin.num_steps if gradient_accumulation_plugin else _steps_from_launcher(gradient_accumulation_steps)
        harness = Harness(self._LIBRARY, _as_settings(mixed_precision, 1 if steps is None else steps), cpu)
        harness.replicas.keeps_norms_apart = not self._IS_EXACT
        project = project_config or ProjectConfiguration()
        if project.project_dir is None:
            project.set_directories(project_dir)
        super().__init__(harness, project, log_with)
        self.state = AcceleratorState()
        self.device_placement = device_placement
        self.dataloader_config = configuration
        self.step_scheduler_with_optimizer = step_scheduler_with_optimizer
        self._dealing = Dealing(harness, configuration, [], list(rng_types or ["generator"]), self._IS_EXACT)
        self.gradient_state = GradientState(plugin, harness.terms.accumulate, self._dealing.active)
        self.scaler = self._stateful.scaler = harness.averager.scale and Scaler(harness.averager.scale)
        backend = str(getattr(dynamo_backend, "value", dynamo_backend or "no")).lower()
        self._compiler = None if backend == "no" else backend
        self._watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._is_in_no_sync = self._forward_was_in_no_sync = self._is_triggered = False
        #: What this rank's next loss counts for, where the loader's share does not say.
        self._part: float | None = None
        if not self._IS_EXACT:
            stock_accelerate.show_the_ranks(cpu)

    @property
    def sync_gradients(self) -> bool:
        return self.gradient_state.sync_gradients

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self.gradient_state.sync_gradients = value

    @property
    def gradient_accumulation_steps(self) -> int:
        return self.gradient_state.num_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, steps: int) -> None:
        self.gradient_state.num_steps = settings.whole_number("gradient_accumulation_steps", steps)

    @property
    def split_batches(self) -> bool:
        return self.dataloader_config.split_batches

    @property
    def even_batches(self) -> bool:
        return self.dataloader_config.even_batches

    @property
    def mixed_precision(self) -> str:
        """What really runs on this rank."""
        return "no" if self._harness.terms.precision == "fp32" else self._harness.terms.precision

    @property
    def native_amp(self) -> bool:
        return self.mixed_precision != "no"

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return any(optimizer.step_was_skipped for optimizer in self._stateful.optimizers)

    @property
    def _models(self) -> list[nn.Module]:
        return self._stateful.models

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Models, optimizers, loaders and schedulers. Anything else comes back as it is."""
        if device_placement is not None and len(device_placement) != len(args):
            raise SettingError(f"device_placement has {len(device_placement)} entries for {len(args)} objects.")
        # Models first, since an optimizer's state follows its parameters; schedulers last, to find their optimizers.
        prepared = [self.prepare_model(item) if isinstance(item, nn.Module) else item for item in args]
        for number, (item, moves) in enumerate(zip(args, device_placement or [None] * len(args), strict=True)):
            if isinstance(item, DataLoader):
                prepared[number] = self.prepare_data_loader(item, moves)
            elif isinstance(item, Optimizer):
                prepared[number] = self.prepare_optimizer(item)
        prepared = [self.prepare_scheduler(item) if _is_scheduler(item) else item for item in prepared]
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        """The model itself, with no wrapper around it."""
        plain = uncompiled(model)
        if not any(plain is uncompiled(known) for known in self._models):
            self._harness.add_model(model)
            self._models.append(model)
        if plain not in self._watched and (self.use_distributed or self.scaler):
            self._watched.add(plain)
            BeforeForward(plain, weakref.WeakMethod(self._before_forward))
        return torch.compile(model, backend=self._compiler) if self._compiler and model is plain else model

    def prepare_data_loader(self, data_loader: DataLoader[Any], device_placement: bool | None = None) -> Any:
        if isinstance(data_loader, TurnLoader):
            return data_loader
        moves = self.device_placement if device_placement is None else device_placement
        return TurnLoader(data_loader, self._dealing, moves and self.device.type != "cpu")

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        plain = optimizer.optimizer if isinstance(optimizer, GatedOptimizer) else optimizer
        for known in self._stateful.optimizers:
            if known.optimizer is plain:
                return known
        harness = self._harness
        harness.add_optimizer(plain)
        gated = GatedOptimizer(plain, self.gradient_state, lambda: harness.averager.may_step(self._own_part()))
        self._stateful.optimizers.append(gated)
        return gated

    def prepare_scheduler(self, scheduler: Any) -> Any:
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
        return skip_first_batches(dataloader, num_batches)

    def unwrap_model(self, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        if not keep_fp32_wrapper and (patch := AutocastForward.find(model)) is not None:
            patch.remove()
        return model if keep_torch_compile else uncompiled(model)

    def free_memory(self, *objects: Any) -> list[None]:
        """Let go of all that was prepared. A model that trains again is taken back."""
        self._harness.forget_models()
        for prepared in (self._stateful.models, self._stateful.optimizers, self._stateful.schedulers):
            prepared.clear()
        self.step = 0
        gc.collect()
        if self.device.type != "cpu":
            getattr(module_of(self.device), "empty_cache", lambda: None)()
        return [None] * len(objects)

    clear = free_memory

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """The loss is divided by `gradient_accumulation_steps`. Outside `no_sync`, gradients become the ranks' mean."""
        harness, steps = self._harness, self.gradient_accumulation_steps
        syncs = not (self._is_in_no_sync or self._forward_was_in_no_sync)
        if self.use_distributed:
            harness.adopt_new_parameters()
        if not self._IS_EXACT:
            harness.say_it_cannot_resume(_CANNOT_RESUME)
        loss = loss / steps if steps > 1 else loss
        harness.averager.backward(loss, self._own_part(), syncs, lambda weighted: weighted.backward(**kwargs))
        if syncs and self.use_distributed and self._shares_buffers and harness.replicas.is_exact:
            agreement.copy_from_main([*_stored_buffers(self._models)], harness.group)

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        state = self.gradient_state
        self.step = 0 if state.sync_with_dataloader and state.end_of_dataloader else self.step + 1
        state.sync_gradients = self.step % state.num_steps == 0
        syncs = state.sync_gradients or state.plugin_kwargs["sync_each_batch"]
        with contextlib.nullcontext() if syncs else self.no_sync():
            yield

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module | None = None) -> Iterator[None]:
        earlier, self._is_in_no_sync = self._is_in_no_sync, True
        try:
            yield
        finally:
            self._is_in_no_sync = earlier

    @contextlib.contextmanager
    def trigger_sync_in_backward(self, model: nn.Module | None = None) -> Iterator[None]:
        earlier, self._is_in_no_sync, self._forward_was_in_no_sync = self._is_in_no_sync, False, False
        try:
            yield
        finally:
            self._is_in_no_sync = earlier

    def autocast(self, autocast_handler: Any = None) -> contextlib.AbstractContextManager[Any]:
        if autocast_handler is not None and not autocast_handler.enabled:
            return torch.autocast(self.device.type, enabled=False)
        return self._harness.autocast()

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Gradients are never left scaled, so this only completes a sync that is due."""
        if self.sync_gradients:
            self._harness.averager.settle(self._own_part())

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        self.unscale_gradients()
        nn.utils.clip_grad_value_(parameters, clip_value)

    gather = staticmethod(operations.gather)
    pad_across_processes = staticmethod(operations.pad_across_processes)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return operations.reduce(tensor, reduction, scale)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """`gather`, without the samples that fill up a loader's last batch."""
        loader = self.gradient_state.active_dataloader
        share = None if loader is None else loader.share
        as_objects = use_gather_object or not operations.holds_only_tensors(input_data)
        gather = operations.gather_objects_from_first if as_objects else operations.gather_from_first
        if loader is None or share is None:
            return gather(input_data, None)
        if loader.is_ready_made:
            return gather(input_data, share.real)
        if share.size == 0:
            input_data = [] if as_objects else tree.map_leaves(_emptied, input_data)
        gathered = gather(input_data, None)
        if share.real == share.total and (not share.is_last or loader.total_batch_size in (None, share.real)):
            return gathered
        if as_objects:
            return gathered[: share.real] if isinstance(gathered, list) else gathered
        return tree.map_leaves(lambda rows: rows[: share.real] if rows.dim() else rows, gathered)

    def set_trigger(self) -> None:
        self._is_triggered = True

    def check_trigger(self) -> bool:
        """Whether any rank has called `set_trigger` since the last check."""
        mine, self._is_triggered = self._is_triggered, False
        return any(self._harness.group.meet_json("check_trigger", mine))

    def _own_part(self) -> float:
        return self._harness.part_of_the_batch() if self._part is None else self._part

    def _before_forward(self, model: nn.Module) -> None:
        if torch.is_grad_enabled():
            self._forward_was_in_no_sync = self._is_in_no_sync
            if model.training and model in self._watched and not any(model is uncompiled(m) for m in self._models):
                self.prepare_model(model)


def _steps_from_launcher(in_code: int) -> Any:
    """`accelerate launch` passes its flags in variables."""
    given = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")
    return int(given) if given.isdecimal() else in_code


def _as_settings(precision: str | None, steps: int) -> dict[str, Any]:
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION") if precision is None else precision
    return {
        "precision": None if precision is None else settings.mixed_precision("mixed_precision", precision),
        "accumulate": steps if settings.whole_number("gradient_accumulation_steps", steps) > 1 else None,
    }


def _is_scheduler(item: Any) -> bool:
    return not isinstance(item, Optimizer) and gates.is_scheduler(item)


def _emptied(tensor: Tensor) -> Tensor:
    return tensor[:0] if tensor.dim() else tensor.new_empty(0)


def _stored_buffers(models: list[nn.Module]) -> Iterator[Tensor]:
    """Through `data`, because a retained graph may hold them."""
    for module in (module for model in models for module in model.modules()):
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield buffer.data


def _shares_buffers(handlers: Sequence[Any]) -> bool:
    """Also refuses the handlers that would change a result."""
    for handler in handlers:
        name = type(handler).__name__
        if name not in ("DistributedDataParallelKwargs", "InitProcessGroupKwargs"):
            absent.refuse(name)
        hook = getattr(handler, "comm_hook", None)
        if getattr(hook, "value", hook) not in (None, "no"):
            absent.refuse("comm_hook")
    return all(getattr(handler, "broadcast_buffers", True) for handler in handlers)
