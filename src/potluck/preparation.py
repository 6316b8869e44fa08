"""What `run.prepare` does to each kind of object."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from potluck import gates
from potluck.checkpoint.belongings import Belongings
from potluck.data.loader import Table
from potluck.data.prepare import prepare_loader
from potluck.errors import SettingError
from potluck.hardware import memory, placement
from potluck.hardware.autocast import Autocast, AutocastForward, widen_fp16
from potluck.plain_model import uncompiled
from potluck.step import Stepper
from potluck.strategies import agreement
from potluck.strategies.replicate import Replicate


class Preparer:
    def __init__(
        self,
        table: Table,
        strategy: Replicate,
        stepper: Stepper,
        autocast: Autocast,
        belongings: Belongings,
        *,
        mixed: bool,
        spans_machines: bool,
        global_mean: Callable[[Any], Any],
    ) -> None:
        """`mixed`: some rank was asked for a precision other than fp32, whether or not it can run it."""
        self._table = table
        self._strategy = strategy
        self._stepper = stepper
        self._autocast = autocast
        self._belongings = belongings
        self._mixed = mixed
        self._spans_machines = spans_machines
        self._global_mean = global_mean
        self._prepared: dict[int, Any] = {}
        # Weak, since a script may prepare a new loader, with its workers, every epoch.
        self._loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: list[Optimizer] = []
        self._widened = False

    def prepare(self, objects: Sequence[Any]) -> list[Any]:
        for item in objects:
            _refuse_unknown(item)
        # Models first, since an optimizer's state follows its parameters.
        for item in sorted(objects, key=lambda item: not isinstance(item, nn.Module)):
            if isinstance(item, nn.Module):
                self._prepare_model(item)
            elif item is not None and not isinstance(item, DataLoader) and id(item) not in self._prepared:
                self._prepared[id(item)] = item
                self._prepare_other(item)
        return [self._prepare_loader(item) if isinstance(item, DataLoader) else item for item in objects]

    def adopt_new_parameters(self) -> None:
        """Take in what `add_param_group` brought since the optimizers were prepared."""
        for optimizer in self._optimizers:
            new = [p for group in optimizer.param_groups for p in group["params"] if not self._strategy.knows(p)]
            if new:
                self._add_loose_parameters(new)

    def _prepare_loader(self, loader: DataLoader[Any]) -> Any:
        prepared = self._loaders.get(id(loader))
        if prepared is None:
            prepared = self._loaders[id(loader)] = prepare_loader(loader, self._table, self._spans_machines)
        return prepared

    def _prepare_other(self, item: Any) -> None:
        if isinstance(item, Optimizer):
            self._prepare_optimizer(item)
        elif gates.is_scheduler(item) and self._stepper.can_hold:
            gates.gate_scheduler(item, self._stepper)
        self._belongings.add(item)

    def _prepare_model(self, given: nn.Module) -> None:
        model = uncompiled(given)
        placement.refuse_unbuilt(model)
        agreement.require_same("model", agreement.outline_model(model), self._table.group)
        self._widen(list(model.parameters()), list(model.buffers()))
        placement.move_model(model, self._table.device)
        memory.count_as_on_device([*model.parameters(), *model.buffers()])
        with memory.on_the_host():
            self._strategy.add_model(model)
        if (self._autocast.dtype is not None or self._widened) and not any(map(AutocastForward.is_on, (given, model))):
            # Outside a compiled model, where the compiler need not trace it.
            AutocastForward(given, self._autocast, widen_inputs=self._widened)
        self._belongings.add(model)

    def _prepare_optimizer(self, optimizer: Optimizer) -> None:
        agreement.require_same("optimizer", agreement.outline_optimizer(optimizer), self._table.group)
        self._optimizers.append(optimizer)
        self._strategy.optimizers.append(optimizer)
        self.adopt_new_parameters()
        placement.move_state(optimizer)
        if self._stepper.can_hold or self._table.group.size > 1:
            gates.gate_optimizer(optimizer, self._stepper, self._strategy.refuse_stray_gradients, self._global_mean)

    def _add_loose_parameters(self, parameters: list[Tensor]) -> None:
        agreement.require_same("model", [str(list(parameter.shape)) for parameter in parameters], self._table.group)
        self._widen(parameters, [])
        placement.move_parameters(parameters, self._table.device)
        self._strategy.add_parameters(parameters)

    def _widen(self, parameters: list[Tensor], buffers: list[Tensor]) -> None:
        if not self._mixed:
            return
        # Frozen weights may stay small only where every rank's autocast can mix them with fp32.
        keeps_frozen = self._autocast.dtype and self._table.device.type != "cpu" and not self._spans_machines
        if widen_fp16([p for p in parameters if p.requires_grad] if keeps_frozen else parameters + buffers):
            self._widened = True
            widen_fp16(buffers)
            self._table.notes.once(
                "the model's weights were stored in fp16, where small updates round to nothing, so they are now "
                "kept in fp32. Load the model in fp32 to start from its full values."
            )


def _refuse_unknown(item: Any) -> None:
    if isinstance(item, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise SettingError(f"run.prepare got a {type(item).__name__}. Pass the plain model: Potluck does that job.")
    if item is None or isinstance(item, DataLoader) or hasattr(item, "state_dict") or gates.is_scheduler(item):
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
