"""What a machine runs: its script, that script's own modules, its arguments, and the packages that it imports."""

import hashlib
import os
from pathlib import Path
from typing import Any

from potluck.launcher import imports
from potluck.launcher.job import Job
from potluck.utils.text import printable

#: So that a description fits in one packet.
_MOST_FILES, _MOST_PACKAGES = 150, 100
#: Machines need different builds of it, and a joiner's version is announced anyway.
_MAY_DIFFER = "torch"


def describe(job: Job) -> dict[str, Any]:
    """Only checksums, of the arguments too, which may hold a key. A notebook's function has no description."""
    if job.is_from_a_cell or job.is_module:
        return {}
    script = Path(job.script).resolve()
    modules = sorted(imports.own_modules(script))[:_MOST_FILES]
    versions = imports.package_versions(script, script.parent)
    return {
        "script": [script.name, _checksum_of(script)],
        "modules": {path.relative_to(script.parent).as_posix(): _checksum_of(path) for path in modules},
        "arguments": _checksum(os.fsencode("\0".join(job.arguments).replace("\\", "/"))),
        "packages": dict([pin for module, pin in versions.items() if module != _MAY_DIFFER][:_MOST_PACKAGES]),
    }


def changed_files(host: dict[str, Any], other: dict[str, Any]) -> list[str]:
    if not host or not other:
        return []
    names = [host["script"][0]] if host["script"][1] != other["script"][1] else []
    names += [name for name, checksum in host["modules"].items() if other["modules"].get(name, checksum) != checksum]
    return [printable(name, 100) for name in names]


def differences(host: dict[str, Any], joiner: dict[str, Any], with_arguments: bool) -> list[str]:
    if not host or not joiner:
        return []
    found = [f"{name} is not the host's" for name in changed_files(host, joiner)]
    if with_arguments and host["arguments"] != joiner["arguments"]:
        found.append("the script's arguments are not the host's")
    for name, version in host["packages"].items():
        if version and (own := joiner["packages"].get(name)) and own != version:
            found.append(printable(f"{name} is {own}, and {version} on the host", 200))
    return found


def warning(who: str, found: str) -> str:
    return f"{who} may train something else: {found}. If that matters, join without a script, to fetch the host's."


def _checksum_of(path: Path) -> str:
    """Git and editors change line endings, and add a byte order mark."""
    try:
        return _checksum(b"\n".join(path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()).strip())
    except OSError:
        return ""


def _checksum(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()[:16]
