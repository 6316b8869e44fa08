"""An environment of a joiner's own, with the host's versions of the packages that the script imports.

It sees this machine's packages behind its own. So only what differs is installed, and torch stays this machine's build.
"""

import importlib.metadata
import importlib.util
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from potluck.launcher import consent
from potluck.launcher.imports import version_of
from potluck.utils import shell
from potluck.utils.errors import PotluckError
from potluck.utils.log import say

#: These are compiled against one build of torch.
_TORCH_FAMILY = "torch", "torchvision", "torchaudio", "torch-xla"
_INSTALLED = "potluck-installed.txt"


class MissingPackagesError(PotluckError):
    def __init__(self, message: str, pins: list[str]) -> None:
        super().__init__(message)
        #: For the host, which must not see this machine's paths.
        self.summary = f"it lacks {', '.join(pins)}."


def python_for(packages: dict[str, str], folder: Path, installs: bool | None, flag: str) -> str | None:
    """The interpreter for the host's script, or None for this one. `packages` gives a pin for each module.

    With `installs` None, the user is asked. `flag` is how to agree in advance.
    """
    missing = [pin for module, pin in packages.items() if _is_missing(module)]
    differing = [pin for pin in packages.values() if pin not in missing and _differs(pin)]
    if not (pins := sorted(missing + differing)):
        return None
    home = folder / ".venv"
    if (home / _INSTALLED).is_file() and (home / _INSTALLED).read_text(encoding="utf-8").split() == pins:
        return _python_in(home)
    say(f"the host's script imports {', '.join(pins)}, which this machine lacks or has in another version.")
    question = f"Install them with pip, into {home}? Your own packages stay as they are."
    if consent.agrees(question) if installs is None else installs:
        _install(pins, home)
        return _python_in(home)
    if missing:
        raise MissingPackagesError(
            f"the script needs packages that this machine lacks. If you trust them, add {flag}, or run this and join "
            f"again: {shell.join(sys.executable, '-m', 'pip', 'install', *missing)}",
            missing,
        )
    say(f"going on with this machine's own versions. To get the host's in a separate environment, add {flag}.")
    return None


def _is_missing(module: str) -> bool:
    return module not in sys.modules and importlib.util.find_spec(module) is None


def _differs(pin: str) -> bool:
    name, _, version = pin.partition("==")
    return bool(version) and name not in _TORCH_FAMILY and version_of(name) not in (None, version)


def _python_in(home: Path) -> str:
    return os.path.join(_path_in(home, "scripts"), "python.exe" if sys.platform == "win32" else "python")


def _path_in(home: Path, kind: str) -> str:
    return sysconfig.get_path(kind, "venv", {"base": str(home), "platbase": str(home)})


def _install(pins: list[str], home: Path) -> None:
    kept = [name for name in _TORCH_FAMILY if version_of(name)]
    # The host's torchvision would need the host's torch.
    wanted = [name if (name := pin.partition("==")[0]) in _TORCH_FAMILY else pin for pin in pins]
    try:
        venv.create(home, clear=True, symlinks=os.name != "nt", with_pip=_is_missing("pip"))
        own = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
        lines = "".join(f"import site; site.addsitedir({path!a})\n" for path in own)
        Path(_path_in(home, "purelib"), "potluck.pth").write_text(lines, encoding="ascii")
        constraints = home / "constraints.txt"
        constraints.write_text("".join(f"{name}=={importlib.metadata.version(name)}\n" for name in kept), "utf-8")
        command = [_python_in(home), "-m", "pip", "install", "--constraint", str(constraints), *wanted]
        subprocess.run(command, stdout=sys.__stderr__, check=True)
        (home / _INSTALLED).write_text("\n".join(pins), encoding="utf-8")
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.strerror if isinstance(error, OSError) else "the lines above say why"
        raise MissingPackagesError(
            f"could not install {', '.join(pins)} beside this machine's torch ({cause}). Install them yourself, or "
            "have the host use versions that this machine can have.",
            pins,
        ) from None
