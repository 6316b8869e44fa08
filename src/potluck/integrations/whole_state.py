"""Whole weights and optimizer state for a library's own files, wherever the strategy and the savers have put them."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from potluck.hardware.memory import in_cpu_memory
from potluck.parallel.strategies.base import Strategy
from potluck.training.checkpoint.optimizer_state import load_optimizer
from potluck.training.runtime import Runtime
from potluck.utils.errors import PotluckError
from potluck.utils.plain_model import plain_key, uncompiled
from potluck.utils.pretrained import pretrained_weights


class WholeState:
    """Under `shard` and `split`, reading is collective."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        #: For each of PEFT's models, the keys that its own `save_pretrained` would drop.
        self._frozen: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()

    @property
    def is_divided(self) -> bool:
        return self._strategy.is_model_parallel

    @property
    def _strategy(self) -> Strategy:
        return self._runtime.reducer.strategy

    def before_placing(self, model: nn.Module) -> None:
        if self._runtime.selector.may_be_model_parallel and hasattr(model, "peft_config") and model not in self._frozen:
            self._frozen[model] = {key for key, weight in pretrained_weights(model).items() if not weight.requires_grad}

    def after_placing(self, model: nn.Module) -> None:
        if self.is_divided and hasattr(type(model), "save_pretrained") and "save_pretrained" not in vars(model):
            vars(model)["save_pretrained"] = functools.partial(self._save_pretrained, weakref.ref(model))
            if hasattr(model, "peft_config"):
                vars(model)["load_adapter"] = functools.partial(self._load_adapter, weakref.ref(model))

    def weights(self, model: nn.Module, copy: bool = False) -> dict[str, Any]:
        """Unless it is a `copy`, only rank 0's hold values."""
        with in_cpu_memory():
            return self._strategy.weights(model, copy and self.is_divided)

    def load_weights(self, model: nn.Module, saved: dict[str, Any], strict: bool) -> None:
        """Into a divided model. A file holds a tied weight under one of its names."""
        own = {plain_key(key): value for key, value in self._strategy.raw_state(model).items()}
        by_id = {id(own[key]): value for key, value in saved.items() if key in own}
        weights = {key: by_id[id(value)] for key, value in own.items() if id(value) in by_id}
        shapes = [
            {key: getattr(value, "shape", None) for key, value in each.items()} for each in (own, saved | weights)
        ]
        for key in shapes[0] | shapes[1] if strict else weights:
            if key not in own or key not in weights or shapes[0][key] != shapes[1][key]:
                raise PotluckError(f"the checkpoint and the model differ in {key}. Build the model that was saved.")
        with in_cpu_memory():
            self._strategy.load_weights(model, weights, lambda value: value, own.keys() - weights.keys())

    def to_save_pretrained(self, model: nn.Module, folder: str | os.PathLike[str]) -> dict[str, Any]:
        with self._strategy.gathering_into(folder):
            return self._strategy.weights(model, False, self._frozen.get(uncompiled(model), ()))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Only rank 0's holds values."""
        if self.is_divided:
            self._runtime.comm.all_gather_bytes("an optimizer's state_dict")
        with in_cpu_memory():
            return self._strategy.optimizer_state(optimizer)

    def load_optimizer(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        offloads = bool(self._runtime.resolved.main.offload_optimizer)
        sizes = [[len(group["params"]) for group in each] for each in (optimizer.param_groups, saved["param_groups"])]
        # torch itself explains groups that differ.
        if not (self.is_divided or offloads) or sizes[0] != sizes[1]:
            optimizer.load_state_dict(saved)
        else:
            load_optimizer(optimizer, saved, self._strategy, offloads, _unmapped)

    def _load_adapter(self, kept: Callable[[], Any], *args: Any, **options: Any) -> Any:
        """PEFT looks at the keys of the `state_dict`."""
        with self._strategy.reading_parts(), in_cpu_memory():
            return type(kept()).load_adapter(kept(), *args, **options)

    def _save_pretrained(self, kept: Callable[[], Any], save_directory: Any, *args: Any, **options: Any) -> None:
        model = kept()
        if options.get("state_dict") is None:
            options["state_dict"] = self.to_save_pretrained(model, save_directory)
        # What Trainer has gathered holds no values on the other ranks either.
        if not any(isinstance(value, Tensor) and value.is_meta for value in options["state_dict"].values()):
            with in_cpu_memory():
                type(model).save_pretrained(model, save_directory, *args, **options)


def _unmapped(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
