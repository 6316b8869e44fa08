"""What `run.prepare` does to each kind of object."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from potluck.data.callback import Callback
from potluck.data.context import LoaderContext
from potluck.data.loader_pass import LoaderPass
from potluck.data.prepare import prepare_loader
from potluck.hardware import float64, placement
from potluck.hardware.autocast import Autocast, AutocastForward, widen_fp16
from potluck.parallel import consistency
from potluck.parallel.memory import streaming
from potluck.parallel.memory.apply import apply_savers
from potluck.parallel.memory.offload import move_to_cpu, offload
from potluck.parallel.reducer import GradientReducer
from potluck.parallel.resolved_settings import ResolvedSettings
from potluck.parallel.strategies.base import PrepareOptions
from potluck.training import step_hooks
from potluck.training.checkpoint.state_registry import StateRegistry
from potluck.training.step import StepEngine
from potluck.training.strategy_selector import StrategySelector
from potluck.utils import quantized
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError, SettingError
from potluck.utils.plain_model import uncompiled

#: An optimizer with more than this, outside any prepared model, has surely come before its model.
_MOST_LOOSE_BYTES = 64 << 20


#: How many modules and parameters have been put into any module of this process.
_registrations = 0


@functools.cache
def _count_registrations() -> None:
    def count(*_: Any) -> None:
        global _registrations
        _registrations += 1

    nn.modules.module.register_module_module_registration_hook(count)
    nn.modules.module.register_module_parameter_registration_hook(count)


class Preparer(Callback):
    """Readies models, optimizers, schedulers and loaders, and registers them for sync and for checkpoints."""

    def __init__(
        self,
        context: LoaderContext,
        reducer: GradientReducer,
        engine: StepEngine,
        autocast: Autocast,
        states: StateRegistry,
        selector: StrategySelector,
        resolved: ResolvedSettings,
        *,
        spans_machines: bool,
        saves: bool,
        global_mean: Callable[[Any], Any],
    ) -> None:
        """`saves`: the checkpoints are Potluck's own."""
        self._saves = saves
        self._context = context
        self._reducer = reducer
        self._engine = engine
        self._autocast = autocast
        self._states = states
        self._selector = selector
        self._resolved = resolved
        self._spans_machines = spans_machines
        self._global_mean = global_mean
        self._prepared: dict[int, Any] = {}
        # Weak, since a script may prepare a new loader, with its workers, every epoch.
        self._loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: list[Optimizer] = []
        self._divided: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._widened = False
        self._registrations_seen = _registrations
        self.has_compiled_model = False
        _count_registrations()

    def prepare(
        self,
        objects: Sequence[Any],
        dtype: torch.dtype | None,
        places: Mapping[str, int] | None,
        moves: bool = True,
        batch_dim: Any = None,
    ) -> list[Any]:
        """Without `moves`, models stay on the devices where they are."""
        for item in objects:
            _refuse_unknown(item)
        _refuse_bad_options(sum(isinstance(item, nn.Module) for item in objects), dtype, places)
        if batch_dim is not None and not any(isinstance(item, DataLoader) for item in objects):
            raise SettingError("batch_dim is for a loader, and run.prepare got none. Pass it with the loader.")
        # Models first, since an optimizer's state follows its parameters.
        for item in sorted(objects, key=lambda item: not isinstance(item, nn.Module)):
            if isinstance(item, nn.Module):
                self._prepare_model(item, objects, dtype, places, moves)
            elif item is not None and not isinstance(item, DataLoader) and id(item) not in self._prepared:
                self._prepared[id(item)] = item
                self._prepare_other(item)
        return [self._prepare_loader(item, batch_dim) if isinstance(item, DataLoader) else item for item in objects]

    def prepare_model(self, model: nn.Module, others: Sequence[Any], moves: bool) -> None:
        """`others` are loaders and optimizers that a library prepares itself, and that say what a step needs."""
        _refuse_unknown(model)
        self._prepare_model(model, others, None, None, moves)

    def on_batch_start(self, loop: LoaderPass) -> None:
        """Before a new layer's first forward, which would save weights that rank 0's are yet to replace."""
        self._adopt_new_layers()

    def _adopt_new_layers(self) -> None:
        reducer, seen, self._registrations_seen = self._reducer, self._registrations_seen, _registrations
        if seen == _registrations or reducer.strategy.is_model_parallel:
            return
        for model in self._context.micro_batches.models:
            new: list[Tensor] = [parameter for parameter in model.parameters() if parameter not in reducer.registry]
            if new and not any(map(nn.parameter.is_lazy, new)):
                self._widen(new, [])
                reducer.add_model(model, PrepareOptions(), lambda: None)

    def adopt_new_parameters(self) -> None:
        """Take in the layers that models have gained, and what `add_param_group` has brought."""
        self._adopt_new_layers()
        for optimizer in self._optimizers:
            new = self._unknown_in(optimizer)
            if new and self._reducer.strategy.is_model_parallel:
                self.setup_optimizer(optimizer)
                new = self._unknown_in(optimizer)
            if new:
                self.add_loose_parameters(new)

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        self._reducer.strategy.setup_optimizer(optimizer)
        if self._resolved.main.offload_optimizer:
            move_to_cpu(optimizer, self._reducer.strategy)

    def _unknown_in(self, optimizer: Optimizer) -> list[Tensor]:
        return [p for group in optimizer.param_groups for p in group["params"] if p not in self._reducer.registry]

    def _prepare_loader(self, loader: DataLoader[Any], batch_dim: Any) -> Any:
        prepared = self._loaders.get(id(loader))
        if prepared is None:
            prepared = self._loaders[id(loader)] = prepare_loader(
                loader, self._context, self._spans_machines, batch_dim
            )
        return prepared

    def _prepare_other(self, item: Any) -> None:
        if isinstance(item, Optimizer):
            self._prepare_optimizer(item)
        elif step_hooks.is_scheduler(item) and (self._engine.can_hold or self._context.comm.is_elastic):
            step_hooks.gate_scheduler(item, self._engine)
        self._states.add(item)

    def _prepare_model(
        self,
        given: nn.Module,
        others: Sequence[Any],
        dtype: torch.dtype | None,
        places: Mapping[str, int] | None,
        moves: bool,
    ) -> None:
        model, reducer = uncompiled(given), self._reducer
        if any(map(reducer.strategy.divides, model.parameters())):
            if model in self._divided:
                self._take_back(model)
                return
            raise PotluckError(
                f"part of this {type(model).__name__} is divided among the devices already. Put models that share "
                "layers in one module, and prepare that alone."
            )
        moves = self._check_devices(model, dtype, moves)
        consistency.require_same("model", consistency.outline_model(model), self._context.comm)
        if dtype is None:
            self._widen(list(model.parameters()), list(model.buffers()))
        loaders = [item for item in (*others, *self._loaders.values()) if isinstance(item, DataLoader)]
        optimizers = [item for item in (*others, *self._optimizers) if isinstance(item, Optimizer)]
        options = self._selector.options_for(model, loaders, optimizers, dtype, places)
        options = dataclasses.replace(options, moves=moves, streamed=self._streamed_in(model))
        quantized.keep_trainable(model)
        reducer.add_model(model, options, lambda: self._before_placing(model, options))
        if model not in self._context.micro_batches.models:
            self._context.micro_batches.models.append(model)
        if reducer.strategy.is_model_parallel:
            self._divided.add(model)
        self.has_compiled_model |= any(map(torch_compat.is_compiled, given.modules()))
        if self._context.comm.size > 1 and any(getattr(part, "scale_grad_by_freq", False) for part in model.modules()):
            self._context.notes.warn("scale_grad_by_freq counts a word within one share, not the batch. Leave it out.")
        if given is not model and reducer.strategy.places_layers:
            self._context.notes.once("torch.compile is set aside: a split model's layers run as they are written.")
        for optimizer in self._optimizers if reducer.strategy.is_model_parallel else ():
            self.setup_optimizer(optimizer)
        if (self._autocast.dtype is not None or self._widened) and not any(map(AutocastForward.is_on, (given, model))):
            # Outside a compiled model, where the compiler need not trace it.
            AutocastForward(given, self._autocast, widen_inputs=self._widened)
        self._states.add(model)

    def _take_back(self, model: nn.Module) -> None:
        """A library may have let go of it."""
        if model not in self._context.micro_batches.models:
            self._reducer.registry.add_module(model)
            self._context.micro_batches.models.append(model)

    def _streamed_in(self, model: nn.Module) -> frozenset[int]:
        notes, strategy = self._context.notes, self._reducer.strategy
        if not self._resolved.main.stream_frozen:
            return frozenset()
        if strategy.shards_weights or self._context.device.type == "xla":
            notes.once(f"stream_frozen is set aside under {strategy.name}. It works on GPUs under replicate and split.")
            return frozenset()
        if not (streamed := streaming.streamed_ids(model)):
            notes.once(
                f"stream_frozen is not applied to {type(model).__name__}: it has no blocks with frozen weights. "
                "Freeze them, as LoRA does, before the model is prepared."
            )
        return streamed

    def _before_placing(self, model: nn.Module, options: PrepareOptions) -> None:
        if self._saves:
            self._states.note_base_weights(model)
        if options.streamed:
            streaming.stream(model, self._context.device)
        is_sharded = self._reducer.strategy.shards_weights
        apply_savers(model, self._resolved.main, is_sharded, lambda: self._states.updates, self._context.notes)

    def _check_devices(self, model: nn.Module, dtype: torch.dtype | None, moves: bool) -> bool:
        """Says whether the model is to be moved."""
        device, is_alone = self._context.device, self._context.comm.size == 1
        if placement.is_dispatched(model, device):
            if not is_alone or dtype is not None:
                fix = "Load it without device_map, and use --strategy split to spread it over the devices."
                problem = "dtype cannot convert it" if is_alone else "each rank cannot have a copy on its own device"
                raise PotluckError(f"a device_map has placed this model, so {problem}. {fix}")
            return False
        placement.refuse_unbuilt(model)
        if moves:
            float64.refuse_weights(model.parameters(), device, dtype)
            float64.narrow_buffers(model, device, self._context.notes)
        elif not is_alone and len({parameter.device for parameter in model.parameters()}) > 1:
            raise PotluckError(
                "device_placement is False, and this model is on several devices, which only one rank can train. "
                "Put it on one device, or use potluck.Run with --strategy split."
            )
        return moves

    def _prepare_optimizer(self, optimizer: Optimizer) -> None:
        consistency.require_same("optimizer", consistency.outline_optimizer(optimizer), self._context.comm)
        self._optimizers.append(optimizer)
        self._reducer.registry.optimizers.append(optimizer)
        self.adopt_new_parameters()
        self.setup_optimizer(optimizer)
        if self._resolved.main.offload_optimizer:
            offload(optimizer, lambda: self._reducer.strategy)
        if self._engine.can_hold or self._context.comm.may_have_peers:
            step_hooks.gate_optimizer(optimizer, self._engine, self._reducer.refuse_stray_gradients, self._global_mean)

    def add_loose_parameters(self, parameters: list[Tensor]) -> None:
        consistency.require_same("model", [str(list(parameter.shape)) for parameter in parameters], self._context.comm)
        if self._reducer.strategy.is_model_parallel and sum(p.nbytes for p in parameters) > _MOST_LOOSE_BYTES:
            raise PotluckError(
                "this optimizer's weights are in no prepared model, so each device would have to hold them all. "
                "Pass the model to run.prepare first, or in the same call."
            )
        self._widen(parameters, [])
        float64.refuse_weights(parameters, self._context.device)
        placement.move_parameters(parameters, self._context.device)
        self._reducer.add_parameters(parameters)

    def _widen(self, parameters: list[Tensor], buffers: list[Tensor]) -> None:
        if not self._resolved.mixed:
            return
        # Frozen weights may stay small only where every rank's autocast can mix them with fp32.
        keeps_frozen = self._autocast.dtype and self._context.device.type != "cpu" and not self._spans_machines
        if widen_fp16([p for p in parameters if p.requires_grad] if keeps_frozen else parameters + buffers):
            self._widened = True
            widen_fp16(buffers)
            self._context.notes.once(
                "the model's weights were stored in fp16, where small updates round to nothing, so they are now "
                "kept in fp32. Load the model in fp32 to start from its full values."
            )


def _refuse_bad_options(models: int, dtype: Any, places: Any) -> None:
    if dtype is not None and dtype not in (torch.float32, torch.float64, torch.bfloat16):
        raise SettingError(
            f"dtype is {dtype!r}; use torch.float32, torch.float64 or torch.bfloat16. For fp16, set precision."
        )
    if places is not None and models != 1:
        raise SettingError(f"placement is for one model, and run.prepare got {models}. Prepare each model apart.")
    if dtype is not None and not models:
        raise SettingError("dtype is for a model's weights, and run.prepare got no model. Pass it with the model.")


def _refuse_unknown(item: Any) -> None:
    if isinstance(item, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise SettingError(f"run.prepare got a {type(item).__name__}. Pass the plain model: Potluck does that job.")
    if item is None or isinstance(item, DataLoader) or hasattr(item, "state_dict") or step_hooks.is_scheduler(item):
        return
    if isinstance(item, list | tuple | dict):
        fix = "Pass the objects one by one, and wrap data in a DataLoader."
    elif hasattr(item, "__getitem__") or hasattr(item, "__iter__"):
        fix = "Wrap data in a torch.utils.data.DataLoader."
    else:
        fix = "Leave this one out."
    raise SettingError(
        f"run.prepare got a {type(item).__name__}, but takes models, optimizers, DataLoaders, schedulers and "
        f"objects with a state_dict. {fix}"
    )
