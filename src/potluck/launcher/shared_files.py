"""The files that a host lets joiners fetch, as they were listed when it started."""

import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from potluck.config.checkpoint_files import STATE, TENSORS
from potluck.distributed.pool.channel import Channel
from potluck.distributed.pool.link import LinkLostError
from potluck.distributed.pool.packets import DATA, MAX_BODY, Packet, ProtocolError, control
from potluck.distributed.pool.paths import is_portable
from potluck.launcher.imports import outside_imports
from potluck.launcher.job import Job
from potluck.utils.checksum import checksum_of
from potluck.utils.errors import PotluckError
from potluck.utils.units import as_size

MOST_FILES, MOST_BYTES = 2000, 200 << 20
_NEVER_WANTED = ("__pycache__", "node_modules")
_TENSORBOARD_LOG = "events.out.tfevents."
_BRING_YOUR_OWN = "Joiners need their own copy: potluck join INVITE SCRIPT [ARGS]"
_IgnoreRules = list[tuple[Path, GitIgnoreSpec]]


@dataclass(frozen=True)
class SharedFiles:
    root: Path
    #: `files` as path, size and SHA-256; `script`; `arguments`; `withheld`; `packages` by the name imported.
    listing: dict[str, Any]

    def __str__(self) -> str:
        files = self.listing["files"]
        return f"{len(files)} file(s) in {self.root} ({as_size(sum(size for _, size, _ in files))})"

    async def serve(self, channel: Channel) -> None:
        """Files are asked for by their number in the listing, so no path ever comes from the other end."""
        with contextlib.suppress(LinkLostError, ProtocolError):
            await _send(channel, iter([json.dumps(self.listing).encode()]))
            while True:
                number = (await channel.receive()).message().get("file")
                if type(number) is not int or not 0 <= number < len(self.listing["files"]):
                    return
                await _send(channel, self._read(*self.listing["files"][number][:2]))

    def _read(self, name: str, size: int) -> Iterator[bytes]:
        """The joiner tells from the checksum if a file has changed or gone."""
        path = self.root / name
        with contextlib.suppress(OSError), path.open("rb") as file:
            while path.resolve() == path and size > 0 and (block := file.read(min(size, 1 << 20))):
                size -= len(block)
                yield block


async def _send(channel: Channel, blocks: Iterator[bytes]) -> None:
    for block in blocks:
        for start in range(0, len(block), MAX_BODY):
            await channel.wait_for_room()
            channel.send(Packet(DATA, body=block[start : start + MAX_BODY]))
    channel.send(control(end=True))


def list_shared_files(job: Job, private: Sequence[str | Path]) -> SharedFiles | str:
    """The working folder's files, or the script's folder's if the script lies elsewhere; or why there are none."""
    script, root = Path(job.script).resolve(), Path.cwd().resolve()
    root = root if script.is_relative_to(root) and not job.is_from_a_cell else script.parent
    if root in (Path.home().resolve(), Path(root.anchor)):
        return f"it shares no files from a home or root folder, so the script needs a folder. {_BRING_YOUR_OWN}"
    sizes: dict[str, int] = {}
    for path in _walk(root, _rules_above(root), {Path(path).resolve() for path in private}):
        with contextlib.suppress(OSError):
            sizes[path.relative_to(root).as_posix()] = path.stat().st_size
        if len(sizes) > 10 * MOST_FILES:
            break
    for name in _ignored_by_git(root, list(sizes)):
        sizes.pop(name, None)
    if len(sizes) > MOST_FILES or sum(sizes.values()) > MOST_BYTES:
        return (
            f"its folder holds more than {MOST_FILES} files or {as_size(MOST_BYTES)}, so it shares none; "
            f"a .gitignore can leave some out. {_BRING_YOUR_OWN}"
        )
    if (name := script.relative_to(root).as_posix()) not in sizes:
        return f"its script is hidden or git-ignored, so it shares no files. {_BRING_YOUR_OWN}"
    files = [[path, size, _checksum(root / path)] for path, size in sizes.items()]
    arguments = [_as_the_joiner_needs(word, root, sizes) for word in job.arguments]
    listing = {"files": files, "script": name, "arguments": [word for word, _ in arguments]}
    withheld = [path for _, path in arguments if path]
    return SharedFiles(root, {**listing, "withheld": withheld, "packages": _packages(script, root)})


def _walk(folder: Path, rules: _IgnoreRules, private: set[Path]) -> Iterator[Path]:
    rules = rules + _rules_in(folder)
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir()
            if path in private or path.resolve() != path or not is_portable(path.name) or path.name in _NEVER_WANTED:
                continue
            if _is_hidden_on_windows(path) or _is_ignored(path, is_folder, rules):
                continue
            if is_folder and not _is_environment_or_checkpoint(path):
                yield from _walk(path, rules, private)
            elif path.is_file() and os.access(path, os.R_OK) and not path.name.startswith(_TENSORBOARD_LOG):
                yield path


def _is_environment_or_checkpoint(folder: Path) -> bool:
    signs = ("pyvenv.cfg",), ("conda-meta",), (STATE, TENSORS)
    return any(all((folder / name).exists() for name in names) for names in signs)


def _is_hidden_on_windows(path: Path) -> bool:
    return bool(getattr(path.lstat(), "st_file_attributes", 0) & 2)


def _rules_in(folder: Path) -> _IgnoreRules:
    try:
        lines = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError:
        return []
    rules = []
    for line in lines:
        # git skips a malformed pattern too.
        with contextlib.suppress(ValueError):
            GitIgnoreSpec.from_lines([line])
            rules.append(line)
    return [(folder, GitIgnoreSpec.from_lines(rules))]


def _rules_above(root: Path) -> _IgnoreRules:
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    return [rule for folder in reversed(root.parents) if folder.is_relative_to(top) for rule in _rules_in(folder)]


def _is_ignored(path: Path, is_folder: bool, rules: _IgnoreRules) -> bool:
    verdicts = (spec.check_file(path.relative_to(base).as_posix() + "/" * is_folder) for base, spec in reversed(rules))
    return next((verdict.include for verdict in verdicts if verdict.include is not None), False)


def _ignored_by_git(root: Path, names: list[str]) -> list[str]:
    """Only git knows the user's global and per-clone rules. .gitignore holds even where git is absent."""
    command = "git", "check-ignore", "--no-index", "--stdin", "-z"
    try:
        done = subprocess.run(command, cwd=root, input="\0".join(names).encode(), capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return done.stdout.decode(errors="replace").split("\0")


def _checksum(path: Path) -> str:
    try:
        return checksum_of(path)
    except OSError as error:
        raise PotluckError(
            f"cannot read {path}: {error.strerror}. Add it to .gitignore, or pass --no-share-files."
        ) from None


def _as_the_joiner_needs(word: str, root: Path, shared: dict[str, int]) -> tuple[str, str | None]:
    """The argument, with a shared path made relative; and the path in it, if that is a file which is not shared."""
    option, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
    if not value or not os.path.exists(value):
        return word, None
    path = Path(value).resolve()
    name = path.relative_to(root).as_posix() if path.is_relative_to(root) else None
    if name is None or not any(other == name or other.startswith(f"{name}/") for other in shared):
        return word, value if path.is_file() else None
    needs_change = os.path.isabs(value) or os.sep != "/" or root != Path.cwd().resolve() or ".." in value
    return (f"{option}{equals}{name}" if needs_change else word), None


def _packages(script: Path, root: Path) -> dict[str, str]:
    """What the script and the modules beside it always import, as the host has it installed."""
    imported = {name.partition(".")[0] for name in outside_imports(script, root)}
    imported -= {"potluck", *sys.stdlib_module_names}
    sources = importlib.metadata.packages_distributions() if imported - {"torch", "numpy"} else {}
    names = {module: sources.get(module, [module])[0] for module in sorted(imported)}
    return {module: _pinned(name) for module, name in names.items()}


def _pinned(name: str) -> str:
    try:
        return f"{name}=={importlib.metadata.version(name).partition('+')[0]}"
    except importlib.metadata.PackageNotFoundError:
        return name
