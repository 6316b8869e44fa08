"""The prepared objects that have a state. Each is known by its kind and its turn: `model 0`, `optimizer 1`."""

import contextlib
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from potluck.config.settings import Settings
from potluck.hardware.memory import in_cpu_memory
from potluck.parallel.reducer import GradientReducer
from potluck.parallel.strategies.base import Strategy
from potluck.training import step_hooks
from potluck.training.checkpoint.base_weights import BaseWeights
from potluck.training.checkpoint.broadcaster import StateBroadcaster
from potluck.training.checkpoint.encoding import BASE, StateEncoder
from potluck.training.checkpoint.hyperparameters import hyperparameters_of, overruled
from potluck.training.checkpoint.optimizer_state import load_optimizer
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes
from potluck.utils.plain_model import plain_state

_FIX = "Prepare the same objects in the same order, or use another folder."


class StateRegistry:
    """One `state_dict` for all prepared objects. An object that is prepared after a load gets its state then."""

    def __init__(
        self, notes: Notes, broadcaster: StateBroadcaster, reducer: GradientReducer, settings: Settings
    ) -> None:
        #: Nothing has trained since these were made or loaded.
        self.is_fresh = True
        #: There has been a backward since any optimizer last stepped.
        self.awaits_update = False
        #: How many times they have stepped.
        self.updates = 0
        #: Some checkpoint of this run lacks frozen weights.
        self.leaves_weights_out = False
        self._notes = notes
        self._broadcaster = broadcaster
        self._reducer = reducer
        self._will_be_saved = settings.checkpoint_dir is not None
        self._offloads = bool(settings.offload_optimizer)
        self._objects: dict[str, Any] = {}
        self._first_rates: dict[str, list[float]] = {}
        self._hyperparameters: dict[str, dict[str, str]] = {}
        #: The optimizers that have stepped since the latest backward that any has, and those whose steps are seen.
        self._updated: tuple[Optimizer, ...] = ()
        self._hooked: list[Optimizer] = []
        #: By optimizer: how many of its groups have their loaded state. The others are yet to be added.
        self._groups_loaded: dict[str, int] = {}
        #: A loaded checkpoint's entries, kept until training begins for objects that are prepared later.
        self._loaded: dict[str, dict[str, Any]] | None = None
        self._source = ""
        self._bases: dict[nn.Module, BaseWeights] = {}

    @property
    def optimizers(self) -> list[Optimizer]:
        return [item for item in self._objects.values() if isinstance(item, Optimizer)]

    @property
    def objects(self) -> list[Any]:
        return list(self._objects.values())

    @property
    def is_update_pending(self) -> bool:
        """No optimizer has stepped since the latest backward, as when a script accumulates by hand."""
        return self.awaits_update and bool(self._hooked)

    @property
    def pending_optimizers(self) -> list[Optimizer]:
        """Those that have not stepped since the latest backward."""
        is_idle = not self.awaits_update and not self._updated
        return [each for each in self._hooked if not is_idle and (self.awaits_update or each not in self._updated)]

    @property
    def lacks_scheduler(self) -> bool:
        """An optimizer has one that was never prepared."""
        schedules = any(map(step_hooks.is_scheduler, self._objects.values()))
        return not schedules and any("initial_lr" in optimizer.param_groups[0] for optimizer in self.optimizers)

    def note_base_weights(self, model: nn.Module) -> None:
        """Before it is placed."""
        if model not in self._bases:
            self._bases[model] = BaseWeights(model)

    def add(self, item: Any) -> None:
        if not hasattr(item, "state_dict") or any(item is known for known in self._objects.values()):
            return
        kind = _kind_of(item)
        name = f"{kind} {sum(_kind_of(known) == kind for known in self._objects.values())}"
        self._objects[name] = item
        if kind == "model" and item in self._bases:
            self._bases[item].on_placed(self._reducer.strategy)
        if kind in ("optimizer", "scheduler"):
            self._hyperparameters[name] = hyperparameters_of(item)
        if isinstance(item, Optimizer):
            # Wrappers that skip Optimizer.__init__ take no hooks.
            with contextlib.suppress(AttributeError):
                item.register_step_post_hook(self._note_update)
                self._hooked.append(item)
            self._first_rates[name] = [
                float(group.get("initial_lr", group.get("lr") or 0)) for group in item.param_groups
            ]
        if self._will_be_saved and not (self._reducer.strategy.is_model_parallel and kind in ("model", "optimizer")):
            # An object that cannot be saved should fail now, not after the first epoch.
            StateEncoder().encode(self._entry(name)["state"], name)
        if self._loaded is not None:
            self._require_fit([name], self._loaded)
            self._apply(name)
            if step_hooks.is_scheduler(item):
                self._settle_rates()

    def forget(self) -> None:
        self._objects.clear()
        self._hooked.clear()
        self._updated = ()
        self._bases.clear()

    def before_backward(self) -> None:
        for base in self._bases.values():
            base.keep_thawed(self._reducer.strategy)

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """For a divided model, call it on all ranks."""
        if self.lacks_scheduler:
            self._notes.once("the scheduler is not in the checkpoint, and would start anew. Pass it to run.prepare.")
        waiting = {name: entry for name, entry in (self._loaded or {}).items() if name not in self._objects}
        return waiting | {name: self._entry(name) for name in self._objects}

    def load_state_dict(self, entries: dict[str, dict[str, Any]], source: str) -> None:
        """Nothing changes unless everything fits."""
        self._source = source
        self._require_fit(list(self._objects), entries)
        self._loaded, self.is_fresh = entries, True
        for name in self._objects:
            self._apply(name)

    def _settle_rates(self) -> None:
        """Building a scheduler sets its optimizer's rates to those of step 0, even after they were loaded."""
        for name, item in self._objects.items():
            if isinstance(item, Optimizer) and self._loaded is not None and name in self._loaded:
                for group, saved in zip(item.param_groups, self._loaded[name]["state"]["param_groups"], strict=False):
                    group.update({key: saved[key] for key in ("lr", "betas", "momentum") if key in saved})

    def forget_loaded(self) -> None:
        for name in sorted((self._loaded or {}).keys() - self._objects.keys()):
            self._notes.once(f"{name} in {self._source} is not restored: training began before it was prepared.")
        self._loaded, self.is_fresh = None, False
        self._broadcaster.forget()

    def restore_groups(self, counts: list[int]) -> None:
        """Collective. Give each optimizer that many groups, as `add_param_group` had, with their loaded state."""
        for number, count in enumerate(counts):
            name, parameters = f"optimizer {number}", self._reducer.registry.parameters
            if self._loaded is None or self._groups_loaded.get(name, count) >= count:
                continue
            optimizer, entry = self._objects[name], self._loaded[name]
            for keys in entry["group_keys"][len(optimizer.param_groups) : count]:
                if any(key is None or key >= len(parameters) for key in keys):
                    raise PotluckError(
                        f"{self._source} has a parameter group that was added in training, with weights that are in no "
                        "prepared model yet. Build those layers before run.prepare, and freeze them until they train."
                    )
                optimizer.add_param_group({"params": [parameters[key] for key in keys]})
            self._require_fit([name], self._loaded)
            self._load_optimizer(name, entry["state"], kept=self._groups_loaded[name])

    def _note_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self.awaits_update:
            self._updated, self.awaits_update = (optimizer,), False
        elif optimizer not in self._updated:
            self._updated += (optimizer,)
        self.updates += 1

    def _entry(self, name: str) -> dict[str, Any]:
        item, strategy = self._objects[name], self._reducer.strategy
        base: dict[str, str] = {}
        if isinstance(item, nn.Module):
            base = self._bases[item].to_leave_out(strategy, self._hooked) if item in self._bases else {}
            self.leaves_weights_out |= bool(base)
            state = strategy.weights(item, copy=False, left_out=base)
        else:
            state = strategy.optimizer_state(item) if isinstance(item, Optimizer) else item.state_dict()
        entry: dict[str, Any] = {
            "class": type(item).__name__,
            "state": state,
            "first_rates": self._first_rates.get(name),
        }
        if base:
            entry[BASE] = base
        if name in self._hyperparameters:
            entry["hyperparameters"] = self._hyperparameters[name]
        if isinstance(item, Optimizer) and len(item.param_groups) > len(self._first_rates[name]):
            entry["group_keys"] = [list(map(self._reducer.registry.key_of, g["params"])) for g in item.param_groups]
        return entry

    def _require_fit(self, names: list[str], entries: dict[str, dict[str, Any]]) -> None:
        for name in names:
            if name in entries and (misfit := _misfit(self._objects[name], entries[name], self._reducer.strategy)):
                kind = _kind_of(self._objects[name])
                raise PotluckError(f"{self._source} is from another {kind}: {misfit}. {_FIX}")
            base = entries.get(name, {}).get(BASE)
            if base and (misfit := self._bases[self._objects[name]].misfit(base, self._reducer.strategy)):
                raise PotluckError(f"{self._source} is from another base model: {misfit}, or use another folder.")
            self.leaves_weights_out |= bool(base)

    def _apply(self, name: str) -> None:
        assert self._loaded is not None
        item, entry = self._objects[name], self._loaded.get(name)
        if entry is not None and "hyperparameters" in entry:
            if changes := overruled(entry["hyperparameters"], self._hyperparameters.get(name, {})):
                self._notes.once(f"{name} goes on as in {self._source}: {changes}. Change it after run.prepare.")
            self._hyperparameters[name] = entry["hyperparameters"]
        if entry is None:
            self._notes.once(f"{name} ({type(item).__name__}) is not in {self._source}, so it starts anew.")
        elif isinstance(item, nn.Module):
            self._load_model(item, entry.pop("state"), entry.get(BASE, {}))
        elif isinstance(item, Optimizer):
            self._load_optimizer(name, entry["state"])
            if any(saved != own for saved, own in zip(entry["first_rates"], self._first_rates[name], strict=False)):
                self._notes.once(
                    f"the learning rate goes on from {self._source}, which began with {entry['first_rates']}, not "
                    f"{self._first_rates[name]}. To change it, set it in optimizer.param_groups after run.prepare."
                )
            self._first_rates[name] = entry["first_rates"]
        else:
            item.load_state_dict(entry["state"])

    def _load_model(self, model: nn.Module, saved: dict[str, Any], base: dict[str, str]) -> None:
        strategy = self._reducer.strategy
        with in_cpu_memory():
            if not strategy.is_model_parallel:
                saved = self._broadcaster.complete(saved, strategy.weights(model, copy=False))
            strategy.load_weights(model, saved, self._broadcaster.fetch, base)
            if base:
                self._bases[model].restore(base, strategy)

    def _load_optimizer(self, name: str, saved: dict[str, Any], kept: int = 0) -> None:
        optimizer = self._objects[name]
        self._groups_loaded[name] = len(optimizer.param_groups)
        load_optimizer(optimizer, saved, self._reducer.strategy, self._offloads, self._broadcaster.fetch, kept)


def _kind_of(item: Any) -> str:
    if isinstance(item, nn.Module | Optimizer):
        return "model" if isinstance(item, nn.Module) else "optimizer"
    return "scheduler" if step_hooks.is_scheduler(item) else "object"


def _misfit(item: Any, entry: dict[str, Any], strategy: Strategy) -> str | None:
    if isinstance(item, nn.Module):
        mine, saved = (
            {key: list(value.shape) if isinstance(value, Tensor) else "a value" for key, value in weights.items()}
            for weights in (
                plain_state(strategy.raw_state(item), lambda tensor: tensor, entry.get(BASE, ())),
                entry["state"],
            )
        )
        for key in mine | saved:
            if mine.get(key) != saved.get(key):
                return f"{key} is {saved.get(key, 'absent')} there and {mine.get(key, 'absent')} here"
        return None
    if type(item).__name__ != entry["class"]:
        return f"it holds {entry['class']}, not {type(item).__name__}"
    if not hasattr(item, "load_state_dict"):
        return f"{entry['class']} has no load_state_dict"
    if isinstance(item, Optimizer):
        here, there = (
            [len(g["params"]) for g in groups] for groups in (item.param_groups, entry["state"]["param_groups"])
        )
        # Groups that were added in training are added again.
        if here != (there[: max(len(here), len(entry["first_rates"]))] if "group_keys" in entry else there):
            return f"its parameter groups have {there} parameters there and {here} here"
    return None
