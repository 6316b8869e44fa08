"""Calls a function when a module has been imported, for libraries that set themselves up only then."""

import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class AfterImport:
    """A finder for `sys.meta_path`. `then` names the function, as `module:function`; it gets the module."""

    def __init__(self, name: str, then: str) -> None:
        self._name = name
        self._then = then
        self._is_looking = False
        if name in sys.modules:
            pkgutil.resolve_name(then)(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                pkgutil.resolve_name(self._then)(module)

        spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec
