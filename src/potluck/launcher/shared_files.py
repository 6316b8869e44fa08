"""The files that a host lets joiners fetch, as they were listed when its workers started."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from potluck.distributed.pool.channel import Channel
from potluck.distributed.pool.link import LinkLostError
from potluck.distributed.pool.packets import DATA, MAX_BODY, Packet, ProtocolError, control
from potluck.distributed.pool.paths import is_portable
from potluck.launcher.imports import own_modules, package_versions
from potluck.launcher.job import Job
from potluck.launcher.walk import ignored_by_git, rules_above, walk
from potluck.utils.checksum import checksum_of
from potluck.utils.errors import PotluckError, SettingError
from potluck.utils.text import printable
from potluck.utils.units import as_size

#: What is offered unasked. `--share` adds to it, at any size.
MOST_FILES, MOST_BYTES = 2000, 200 << 20
MOST_LISTED = 200_000
_MOST_NAMED = 5
_BRING_YOUR_OWN = "Joiners need their own copy: potluck join INVITE SCRIPT [ARGS]"


@dataclass(frozen=True)
class SharedFiles:
    root: Path
    #: `files` as path, size and SHA-256; `script`; `arguments`; `withheld`; `packages` by the name imported.
    listing: dict[str, Any]
    #: The script and its modules, by path. Joiners get these as the host runs them, even if the files are edited.
    sources: dict[str, bytes]
    #: What is not offered because there is too much, the largest first.
    left_out: list[str]

    def __str__(self) -> str:
        files = self.listing["files"]
        return f"{len(files)} file(s) in {self.root} ({as_size(sum(size for _, size, _ in files))})"

    def advice(self) -> str | None:
        if not self.left_out:
            return None
        more = f" and {len(self.left_out) - _MOST_NAMED} more" * (len(self.left_out) > _MOST_NAMED)
        return (
            f"the folder holds over {MOST_FILES} files or {as_size(MOST_BYTES)}, so these are not offered: "
            f"{', '.join(self.left_out[:_MOST_NAMED])}{more}. To offer a file or folder of any size, add --share PATH."
        )

    def refreshed(self) -> "SharedFiles":
        """With the script and its modules as they are now."""
        sources, files = _read_sources(self.root, self.sources), self.listing["files"]
        files = [_entry_for(name, sources[name]) if name in sources else [name, *rest] for name, *rest in files]
        return dataclasses.replace(self, listing=self.listing | {"files": files}, sources=sources)

    async def serve(self, channel: Channel) -> str | None:
        """Gives the joiner's reason, if it says that it cannot take part.

        Files are asked for by their number in the listing, so no path ever comes from the other end.
        """
        with contextlib.suppress(LinkLostError, ProtocolError):
            if "listing" not in (request := (await channel.receive()).message()):
                return printable(request.get("problem"))
            await _send(channel, iter([json.dumps(self.listing).encode()]))
            while True:
                request = (await channel.receive()).message()
                number, start = request.get("file"), request.get("start")
                if not (type(number) is type(start) is int and 0 <= number < len(self.listing["files"]) and start >= 0):
                    break
                name, size, _ = self.listing["files"][number]
                await _send(channel, self._read(name, size, start))
        return None

    def _read(self, name: str, size: int, start: int) -> Iterator[bytes]:
        """The joiner tells from the checksum if a file has changed or gone."""
        if name in self.sources:
            yield self.sources[name][start:]
            return
        path = self.root / name
        with contextlib.suppress(OSError), path.open("rb") as file:
            file.seek(min(start, size))
            while (
                path.resolve() == path and file.tell() < size and (block := file.read(min(size - file.tell(), 1 << 20)))
            ):
                yield block


async def _send(channel: Channel, blocks: Iterator[bytes]) -> None:
    for block in blocks:
        for start in range(0, len(block), MAX_BODY):
            await channel.wait_for_room()
            channel.send(Packet(DATA, body=block[start : start + MAX_BODY]))
    channel.send(control(end=True))


def list_shared_files(job: Job, private: Sequence[str | Path], chosen: Sequence[str] = ()) -> SharedFiles | str:
    """The working folder's files, or the script's folder's if the script lies elsewhere; or why there are none.

    `chosen` are files and folders to offer whatever their size, and even if git ignores them.
    """
    script, root = Path(job.script).resolve(), Path.cwd().resolve()
    root = root if script.is_relative_to(root) and not job.is_from_a_cell else script.parent
    kept_home = {Path(path).resolve() for path in private}
    sizes = _sizes(root, (path for word in chosen for path in _chosen(word, root, kept_home)), MOST_LISTED + 1)
    if len(sizes) > MOST_LISTED - 2 * MOST_FILES:
        raise SettingError("--share names too many files. Pack them into an archive, and share that.")
    code = [path.relative_to(root).as_posix() for path in (script, *sorted(own_modules(script)))]
    is_home = root in (Path.home().resolve(), Path(root.anchor))
    found = {} if is_home else _sizes(root, walk(root, rules_above(root), kept_home), 10 * MOST_FILES)
    for name in ignored_by_git(root, list(found)):
        found.pop(name, None)
    if not is_portable(code[0]):
        return f"its script is hidden, or has a name that some systems forbid, so it shares no files. {_BRING_YOUR_OWN}"
    # A module that git ignores may hold a key.
    offered = [name for name in code if name in found or name in sizes or name == code[0]]
    sources = _read_sources(root, offered[:MOST_FILES])
    others, left_out = _within_limits(
        {name: size for name, size in found.items() if name not in sizes and name not in sources}
    )
    sizes |= others
    files = [_entry_for(name, raw) for name, raw in sources.items()]
    files += [[name, size, _checksum(root / name)] for name, size in sizes.items() if name not in sources]
    arguments = [_as_the_joiner_needs(word, root, sizes | dict.fromkeys(sources, 0)) for word in job.arguments]
    listing = {"files": sorted(files), "script": code[0], "arguments": [word for word, _ in arguments]}
    withheld = [*(path for _, path in arguments if path), *(name for name in code if name not in offered)]
    withheld = list(dict.fromkeys(withheld + left_out[:_MOST_NAMED]))[: 4 * _MOST_NAMED]
    return SharedFiles(root, {**listing, "withheld": withheld, "packages": _packages(script, root)}, sources, left_out)


def _chosen(word: str, root: Path, private: set[Path]) -> Iterator[Path]:
    path = Path(word).expanduser().resolve()
    if not path.exists():
        raise SettingError(f"--share names {word}, which does not exist. Check its path.")
    if path != root and not (path.is_relative_to(root) and is_portable(path.relative_to(root).as_posix())):
        raise SettingError(f"--share names {word}, which is hidden or lies outside {root}. Move or copy it there.")
    return walk(path, None, private) if path.is_dir() else iter([path])


def _sizes(root: Path, paths: Iterator[Path], most: int) -> dict[str, int]:
    sizes = {}
    for path in itertools.islice(paths, most):
        with contextlib.suppress(OSError):
            sizes[path.relative_to(root).as_posix()] = path.stat().st_size
    return sizes


def _within_limits(sizes: dict[str, int]) -> tuple[dict[str, int], list[str]]:
    """The smallest entries of the top folder that fit, and the others' names. Half of a folder would mislead."""
    entries = defaultdict[str, dict[str, int]](dict)
    for name, size in sizes.items():
        entries[name.partition("/")[0]][name] = size
    kept, left_out, total = dict[str, int](), list[str](), 0
    for top, own in sorted(entries.items(), key=lambda entry: sum(entry[1].values())):
        if len(kept) + len(own) <= MOST_FILES and total + sum(own.values()) <= MOST_BYTES:
            kept, total = kept | own, total + sum(own.values())
        else:
            left_out.append(top)
    return kept, left_out[::-1]


def _read_sources(root: Path, names: Iterable[str]) -> dict[str, bytes]:
    sources = {}
    for name in names:
        with contextlib.suppress(OSError):
            sources[name] = (root / name).read_bytes()
    return sources


def _entry_for(name: str, raw: bytes) -> list[Any]:
    return [name, len(raw), hashlib.sha256(raw).hexdigest()]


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
    found = package_versions(script, root).items()
    return {module: f"{name}=={version}" if version else name for module, (name, version) in found}
