"""Keeps an optimizer's state in the CPU's memory. Its step runs there, on copies of the weights and gradients."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from potluck.hardware.memory import in_cpu_memory
from potluck.hardware.transfer import Download, copy_to_device
from potluck.parallel.strategies.base import Strategy
from potluck.utils.errors import PotluckError
from potluck.utils.patching import wrap_step

_VALUE_BY_VALUE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "Rprop")


def offload(optimizer: Optimizer, strategy: Callable[[], Strategy]) -> None:
    def step(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if callable(closure := args[0] if args else kwargs.get("closure")):
            # Lightning always passes one. These optimizers call it once, before anything else.
            if type(optimizer).__name__ not in _VALUE_BY_VALUE:
                raise PotluckError(
                    f"{type(optimizer).__name__}.step(closure) cannot run on the CPU alone. Turn offload_optimizer "
                    f"off, or use one of {', '.join(_VALUE_BY_VALUE)}."
                )
            with torch.enable_grad():
                loss = closure()
            step(plain)
            return loss
        if strategy().shards_weights and type(optimizer).__name__ not in _VALUE_BY_VALUE:
            raise PotluckError(
                f"{type(optimizer).__name__} may need whole weights, and offload_optimizer gives it one shard. "
                f"Turn that off, use --strategy split, or use one of {', '.join(_VALUE_BY_VALUE)}."
            )
        local = strategy().local

        def copy_of(parameter: Tensor) -> Tensor:
            if parameter.grad is None:
                return _hollow(parameter)
            clone = next(copies).requires_grad_()
            clone.grad = next(copies)
            return clone

        trained = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        copies = iter(Download([local(part) for p in trained for part in (p, p.grad)]).wait())
        with in_cpu_memory(), _with_clones(optimizer, copy_of) as pairs:
            result = plain(*args, **kwargs)
            for parameter, clone in pairs:
                if clone.grad is not None:
                    copy_to_device(local(parameter).detach(), clone.detach())
        return result

    wrap_step(optimizer, step)


def move_to_cpu(optimizer: Optimizer, strategy: Strategy) -> None:
    with in_cpu_memory():
        for state in optimizer.state.values():
            state.update({key: strategy.local(part).cpu() for key, part in state.items() if isinstance(part, Tensor)})


def load_on_cpu(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """`load_state_dict` puts each part where its parameter is."""
    with in_cpu_memory(), _with_clones(optimizer, _hollow):
        optimizer.load_state_dict(state)


def _hollow(parameter: Tensor) -> Tensor:
    return torch.empty(0, dtype=parameter.dtype, device="cpu")


@contextlib.contextmanager
def _with_clones(optimizer: Optimizer, clone_of: Callable[[Tensor], Tensor]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    reals = [group["params"] for group in optimizer.param_groups]
    clones = [list(map(clone_of, parameters)) for parameters in reals]
    pairs = [pair for both in zip(reals, clones, strict=True) for pair in zip(*both, strict=True)]

    def use(lists: list[list[Tensor]], moves: list[tuple[Tensor, Tensor]]) -> None:
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = parameters
        held = optimizer.state
        optimizer.state = defaultdict(dict, {new: held.pop(old) for old, new in moves if old in held} | held)

    use(clones, pairs)
    try:
        yield pairs
    finally:
        use(reals, [(clone, real) for real, clone in pairs])
