"""Accelerate's rules for when gradients are averaged, and when optimizers and schedulers step."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from potluck.data.loop_tracker import LoopTracker
from potluck.integrations.accelerate.loader import AccelerateLoader
from potluck.integrations.accelerate.options import GradientAccumulationPlugin
from potluck.integrations.whole_state import WholeState
from potluck.training.loss_scale import LossScale


class GradientState:
    def __init__(
        self,
        plugin: GradientAccumulationPlugin,
        num_steps: int,
        active: list[AccelerateLoader],
        loop_tracker: LoopTracker,
    ) -> None:
        self.num_steps = num_steps
        self.adjust_scheduler = plugin.adjust_scheduler
        self.sync_with_dataloader = plugin.sync_with_dataloader
        self.plugin_kwargs = {"sync_each_batch": plugin.sync_each_batch}
        #: The batch ends a step, whichever of its micro-batches this is.
        self.ends_step = True
        #: Some micro-batches of this batch have had their backward, and no optimizer has stepped since.
        self.has_unused_pieces = False
        self._active = active
        self._loop_tracker = loop_tracker

    @property
    def is_inside_a_batch(self) -> bool:
        """More of its micro-batches are to come."""
        loops = self._loop_tracker.open
        return bool(loops) and loops[-1].share is not None and not loops[-1].share.ends_batch

    @property
    def sync_gradients(self) -> bool:
        """This batch ends a step."""
        return self.ends_step and not self.is_inside_a_batch

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self.ends_step = value

    @property
    def active_dataloader(self) -> AccelerateLoader | None:
        return self._active[-1] if self._active else None

    @property
    def in_dataloader(self) -> bool:
        return bool(self._active)

    @property
    def end_of_dataloader(self) -> bool:
        return bool(self._active) and self._active[-1].end_of_dataloader

    def _set_sync_gradients(self, value: bool) -> None:
        """Hugging Face's Trainer calls this."""
        self.sync_gradients = value


class GatedOptimizer(Optimizer):
    """Steps and zeroes only on a batch that ends a step."""

    def __init__(
        self, optimizer: Optimizer, gradients: GradientState, may_step: Callable[[], bool], whole: WholeState
    ) -> None:
        # No `super().__init__`: all state is the wrapped optimizer's.
        vars(self).update(optimizer=optimizer, _gradients=gradients, _may_step=may_step, step_was_skipped=False)
        vars(self).update(_whole=whole)

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_wrapped = name in ("state", "param_groups", "defaults")
        setattr(self.optimizer, name, value) if is_wrapped else object.__setattr__(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.optimizer.__reduce_ex__(protocol)

    def state_dict(self) -> dict[str, Any]:
        return self._whole.optimizer_state(self.optimizer)  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._whole.load_optimizer(self.optimizer, state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        # A script may call it before its backward or after its step. Neither must drop the earlier micro-batches.
        if self._gradients.ends_step and not self._gradients.has_unused_pieces:
            self.optimizer.zero_grad(*args, **kwargs)

    def step(self, closure: Any = None) -> Any:
        if not self._gradients.sync_gradients:
            return None
        self._gradients.has_unused_pieces = False
        self.step_was_skipped = not self._may_step()
        if self.step_was_skipped:
            return None
        return self.optimizer.step() if closure is None else self.optimizer.step(closure)

    def train(self) -> None:
        """For schedule-free optimizers."""
        getattr(self.optimizer, "train", lambda: None)()

    def eval(self) -> None:
        getattr(self.optimizer, "eval", lambda: None)()


class GatedScheduler:
    """Takes `repeats` steps with each of its optimizer's. Accelerate's schedules count every rank's batches."""

    def __init__(self, scheduler: Any, optimizers: list[GatedOptimizer], gradients: GradientState | None, repeats: int):
        """Without `gradients`, each call is one step."""
        self.scheduler = scheduler
        self.optimizers = optimizers
        self._gradients = gradients
        self._repeats = repeats

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    def step(self, *args: Any, **kwargs: Any) -> None:
        scheduler = self.scheduler
        if self._gradients is None:
            scheduler.step(*args, **kwargs)
        elif self._gradients.sync_gradients and not any(each.step_was_skipped for each in self.optimizers):
            for _ in range(self._repeats):
                # OneCycleLR raises past its end, which a filled-up last turn would reach.
                if not hasattr(scheduler, "total_steps") or scheduler.last_epoch < scheduler.total_steps:
                    scheduler.step(*args, **kwargs)


class Scaler:
    """The loss scale, as a GradScaler shows and stores it."""

    def __init__(self, scale: LossScale) -> None:
        self._scale = scale

    def get_scale(self) -> float:
        return self._scale.value

    def is_enabled(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        value, good = self._scale.state_dict()
        fixed = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": LossScale.GROWTH_INTERVAL}
        return {"scale": value, "_growth_tracker": good % LossScale.GROWTH_INTERVAL, **fixed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale.load_state_dict((state["scale"], state["_growth_tracker"]))
