"""Imports a library, or says how to install a version that works. One that is newer than was tested is accepted."""

import importlib
import re
from types import ModuleType

from potluck.utils.errors import PotluckError

#: By module. They are the floors in pyproject.toml, which pip does not enforce without the extras.
OLDEST = {"torch": (2, 9), "transformers": (5, 15), "accelerate": (1, 14), "keras": (3, 13), "lightning": (2, 6)}


class MissingLibraryError(PotluckError, ImportError):
    pass


def require(module: str, needed_by: str, packages: str) -> ModuleType:
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingLibraryError(f"{needed_by} needs {error.name or module}. Run: pip install {packages}") from None
    package, installed = module.removesuffix(".pytorch"), str(getattr(imported, "__version__", ""))
    oldest, found = OLDEST.get(package.removeprefix("pytorch_")), re.match(r"(\d+)\.(\d+)", installed)
    if oldest and found and (int(found[1]), int(found[2])) < oldest:
        lowest = ".".join(map(str, oldest))
        raise MissingLibraryError(
            f"{needed_by} needs {package} {lowest} or later, and this is {installed}. "
            f'Run: pip install --upgrade "{package}>={lowest}"'
        )
    return imported
