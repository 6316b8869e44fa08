"""Imports a library that Potluck does not depend on, or says how to install it."""

import importlib
from types import ModuleType

from potluck.utils.errors import PotluckError


class MissingLibraryError(PotluckError, ImportError):
    pass


def require(module: str, needed_by: str, packages: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingLibraryError(f"{needed_by} needs {error.name or module}. Run: pip install {packages}") from None
