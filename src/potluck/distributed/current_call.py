"""What this process is doing, as the watchdog reports it. Potluck's own calls state it here."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
#: Most collectives outside a named call are a loader's.
_UNNAMED = "a loader's loop"

name = _UNNAMED
#: It waits for one of the communicator's collectives.
is_waiting = False
#: Potluck is starting a collective; and one has been started by other code, as by `dist.all_reduce`.
is_starting = script_has_collectives = False


def named(label: str) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Marks a function that may wait for other ranks."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            global name
            outer, name = name, label
            try:
                return function(*args, **kwargs)
            finally:
                name = outer

        return call

    return decorate
