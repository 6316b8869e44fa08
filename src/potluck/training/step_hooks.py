"""Holds back `optimizer.step()` and `scheduler.step()` on batches that end no step.

The objects are changed in place and keep their types, so references taken before `run.prepare` stay right.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from potluck.training.step import StepEngine
from potluck.utils.errors import PotluckError
from potluck.utils.patching import wrap_step


def gate_optimizer(
    optimizer: Optimizer, engine: StepEngine, before_step: Callable[[], None], global_mean: Callable[[Any], Any]
) -> None:
    def step(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        closure = args[0] if args else kwargs.get("closure")
        if callable(closure):
            if engine.can_hold:
                raise PotluckError(
                    "optimizer.step(closure) cannot skip a step, so it rules out accumulate, micro_batches and fp16. "
                    "Call run.backward before optimizer.step(), or drop those settings."
                )
            kwargs.pop("closure", None)
            engine.has_closure = True
            return plain(functools.partial(_agreed_loss, closure, before_step, global_mean), *args[1:], **kwargs)
        before_step()
        if not engine.has_run and any(p.grad is not None for g in optimizer.param_groups for p in g["params"]):
            raise PotluckError("optimizer.step() came before any run.backward. Replace loss.backward() with it.")
        engine.optimizer_called()
        return None if engine.holds else plain(*args, **kwargs)

    wrap_step(optimizer, step)


def _agreed_loss(closure: Callable[[], Any], check: Callable[[], None], global_mean: Callable[[Any], Any]) -> Any:
    """A line search decides from the loss, so every rank must see the same one."""
    loss = closure()
    check()
    return None if loss is None else global_mean(loss)


def is_scheduler(candidate: Any) -> bool:
    return isinstance(getattr(candidate, "optimizer", None), Optimizer) and callable(getattr(candidate, "step", None))


def gate_scheduler(scheduler: Any, engine: StepEngine) -> None:
    plain = type(scheduler)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return None if engine.holds_schedule else plain.step(self, *args, **kwargs)

    def as_plain(self: Any, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (plain,), vars(self)

    # A subclass, because anything set on the scheduler itself would end up in its `state_dict`.
    members = {"step": step, "__reduce_ex__": as_plain, "__module__": plain.__module__}
    scheduler.__class__ = type(plain.__name__, (plain,), members)
