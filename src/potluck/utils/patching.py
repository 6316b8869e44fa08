"""Replaces a module's `forward` or an optimizer's `step`. The object keeps its class and its `state_dict`."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer


class ForwardPatch:
    """Stands in for `module.forward`. A deep copy of the module keeps it, and a pickle holds the plain module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._earlier = vars(module).get("forward")
        module.forward = self

    @classmethod
    def find(cls, module: nn.Module) -> Self | None:
        patch = vars(module).get("forward")
        while isinstance(patch, ForwardPatch) and not isinstance(patch, cls):
            patch = patch._earlier
        return patch if isinstance(patch, cls) else None

    @classmethod
    def is_on(cls, module: nn.Module) -> bool:
        return cls.find(module) is not None

    @property
    def __wrapped__(self) -> Any:
        """The replaced `forward`. Under this name, `inspect.signature` finds it too."""
        return self._earlier or type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> Any:
        """torch.export reads it."""
        return self.__wrapped__.__code__

    def remove(self) -> None:
        """Put back what it replaced, under whatever patches have come since."""
        outer = vars(self.module)["forward"]
        while outer is not self and outer._earlier is not self:
            outer = outer._earlier
        if outer is not self:
            outer._earlier = self._earlier
        elif self._earlier is None:
            del self.module.forward
        else:
            self.module.forward = self._earlier

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> "ForwardPatch":
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        clone.module, clone._earlier = copy.deepcopy((self.module, self._earlier), memo)
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module, "forward")


def wrap_step(optimizer: Optimizer, around: Callable[..., Any]) -> None:
    """`around` is called with the step that it replaces, and that step's arguments."""
    earlier = vars(optimizer).get("step")

    @functools.wraps(earlier or type(optimizer).step)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # Looked up late: torch patches the class when it loads a state.
        return around(earlier or functools.partial(type(self).step, self), *args, **kwargs)

    # A method, because a scheduler that is built later wraps `step.__func__`.
    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
