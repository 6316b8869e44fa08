"""Notices what a split model's `forward` does between its layers: a weight that is used outside its own module, as a
tied output layer's often is, and an autograd function, as TRL's loss is."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from potluck.utils.compat import torch_compat
from potluck.utils.placeholder import needs_no_values


class _Watch(TorchFunctionMode):
    def __init__(self, operate: Callable[..., Any]) -> None:
        self.operate = operate

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if needs_no_values(func):
            return func(*args, **(kwargs or {}))
        return self.operate(func, args, kwargs or {})


@contextlib.contextmanager
def routed_by(operate: Callable[..., Any]) -> Iterator[None]:
    plain = vars(torch.autograd.Function)["apply"]

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        function = functools.partial(plain.__func__, kind)
        # One that takes a function, as a checkpoint does, may call layers of other ranks.
        if not _is_watched() or any(map(callable, args)):
            return function(*args, **kwargs)
        return operate(function, args, kwargs, kind)

    # No mode sees this call.
    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]
    try:
        with _Watch(operate):
            yield
    finally:
        torch.autograd.Function.apply = plain  # type: ignore[method-assign]


def paused() -> contextlib.AbstractContextManager[Any]:
    return torch_compat.without_function_mode() if _is_watched() else contextlib.nullcontext()


def _is_watched() -> bool:
    return isinstance(torch_compat.current_function_mode(), _Watch)
