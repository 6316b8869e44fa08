"""What a script has changed in earlier epochs, or left pending, which no `state_dict` holds.

That is which weights train, which layers are in training mode, the optimizers' added groups, and gradients that no
optimizer has used yet. A resumed script skips the code that made those changes.
"""

from typing import Any

from torch import Tensor, nn

from potluck.parallel.reducer import GradientReducer
from potluck.training.checkpoint.state_registry import StateRegistry


class ScriptChanges:
    def __init__(self, reducer: GradientReducer, states: StateRegistry, models: list[nn.Module]) -> None:
        self._reducer = reducer
        self._states = states
        self._models = models
        #: The flags when training began, and those that have changed since. The others stay the script's to set.
        self._first: dict[str, bool] | None = None
        self._touched: set[str] = set()
        self.loaded_gradients: dict[int, Tensor] = {}

    def begin(self) -> None:
        self._first = self._flags() if self._first is None else self._first

    def capture(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        flags = self._flags() if self._first else {}
        self._touched.update(name for name, flag in flags.items() if flag != (self._first or {}).get(name, flag))
        groups = [len(optimizer.param_groups) for optimizer in self._states.optimizers]
        return {"flags": {name: flags[name] for name in sorted(self._touched) if name in flags}, "groups": groups}

    def restore(self, changes: dict[str, Any], is_final: bool) -> None:
        """Collective. `is_final`: these are from the moment of saving, and not from the start of its epoch."""
        flags = changes["flags"]
        self._touched.update(flags)
        for name, holder in self._holders().items():
            if name in flags:
                setattr(holder, _flag_of(holder), flags[name])
        self._states.restore_groups(changes["groups"])
        parameters = self._reducer.registry.parameters
        for key, whole in self.loaded_gradients.items() if is_final else ():
            if key < len(parameters) and parameters[key].shape == whole.shape:
                self._states.awaits_update = True
                if (own := self._reducer.strategy.own_gradient(parameters[key], whole)) is not None:
                    parameters[key].grad = own

    def pending_gradients(self) -> dict[int, Tensor]:
        """Whole. For a divided model, call it on all ranks."""
        strategy, parameters = self._reducer.strategy, self._reducer.registry.parameters
        waiting = {id(p) for each in self._states.pending_optimizers for g in each.param_groups for p in g["params"]}
        keys = [key for key, p in enumerate(parameters) if id(p) in waiting and p.grad is not None]
        if waiting and strategy.is_model_parallel:
            keys = sorted({key for theirs in strategy.comm.all_gather_json("saving gradients", keys) for key in theirs})
        return {key: strategy.whole_gradient(parameters[key]) for key in keys}

    def _holders(self) -> dict[str, Tensor | nn.Module]:
        weights = {f"weight {key}": parameter for key, parameter in enumerate(self._reducer.registry.parameters)}
        models = enumerate(self._models)
        return weights | {f"model {n} {name}": layer for n, model in models for name, layer in model.named_modules()}

    def _flags(self) -> dict[str, bool]:
        return {name: getattr(holder, _flag_of(holder)) for name, holder in self._holders().items()}


def _flag_of(holder: Tensor | nn.Module) -> str:
    return "training" if isinstance(holder, nn.Module) else "requires_grad"
