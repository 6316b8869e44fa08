"""Fetches the host's files into a folder of their own, with the user's consent."""

import builtins
import hashlib
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
import unicodedata
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from types import BuiltinFunctionType

from potluck.distributed.pool.channel import Channel
from potluck.distributed.pool.dial import channel_to_host
from potluck.distributed.pool.invite import Invite
from potluck.distributed.pool.link import LinkLostError
from potluck.distributed.pool.packets import DATA, control
from potluck.distributed.pool.paths import is_portable
from potluck.launcher import pooled
from potluck.launcher.shared_files import MOST_BYTES, MOST_FILES
from potluck.utils import atomic, long_paths, shell
from potluck.utils.checksum import checksum_of
from potluck.utils.errors import PotluckError
from potluck.utils.log import say
from potluck.utils.text import printable
from potluck.utils.transfer_bar import TransferBar
from potluck.utils.units import as_size

_MOST_LISTING_BYTES = 4 << 20
_REQUIREMENT = re.compile(r"[A-Za-z0-9][\w.-]*(==[\w.!]+)?")
_OWN_COPY = "Or bring your own copy: potluck join INVITE SCRIPT [ARGS]"


@dataclass(frozen=True)
class Listing:
    files: list[tuple[str, int, str]]
    script: str
    arguments: list[str]
    #: Files that the arguments name, and that the host keeps to itself.
    withheld: list[str]
    packages: dict[str, str]

    @classmethod
    def parse(cls, raw: bytes) -> "Listing":
        """Nothing in it is trusted."""
        try:
            given = json.loads(raw)
            files = [(name, size, checksum) for name, size, checksum in given["files"]]
            listing = cls(files, given["script"], [*given["arguments"]], [*given["withheld"]], {**given["packages"]})
            texts = [*(name for name, _, _ in files), *listing.arguments, *listing.withheld, *listing.packages.values()]
            if not all(isinstance(text, str) and "\0" not in text and text.encode() is not None for text in texts):
                raise TypeError
            if not all(type(size) is int and size >= 0 for _, size, _ in files):
                raise TypeError
        except (ValueError, TypeError, KeyError, RecursionError):
            raise PotluckError("the host's list of files is malformed. Install the same Potluck on both.") from None
        if problem := listing._problem():
            raise PotluckError(f"the host's files are refused: {problem}. Have the host put that right. {_OWN_COPY}")
        return listing

    @property
    def size(self) -> int:
        return sum(size for _, size, _ in self.files)

    def _problem(self) -> str | None:
        if len(self.files) > MOST_FILES or self.size > MOST_BYTES:
            return f"they are more than {MOST_FILES} files or {as_size(MOST_BYTES)}"
        seen: set[str] = set()
        for name, _, _ in self.files:
            folded = unicodedata.normalize("NFC", name).casefold()
            if not is_portable(name):
                return f"{printable(name, 200)!r} is not a plain path inside their folder"
            if folded in seen:
                return f"{name!r} differs from another name only in case, which some systems ignore"
            seen.add(folded)
        if not any(name == self.script for name, _, _ in self.files):
            return "the script is not among them"
        if not all(name.isidentifier() and _REQUIREMENT.fullmatch(pin) for name, pin in self.packages.items()):
            return "a package's name is malformed"
        return None


def folder_for(invite: Invite) -> Path:
    return Path(f"potluck-{invite.room[:8]}").absolute()


async def read_listing(invite: Invite, patience: float) -> Listing:
    async with channel_to_host(invite, {**pooled.about_this_machine(), "wants": "files"}, patience) as channel:
        return Listing.parse(b"".join([block async for block in _blocks(channel, _MOST_LISTING_BYTES)]))


def ask_consent(listing: Listing, folder: Path, is_given: bool, in_a_cell: bool = False) -> None:
    lines = "".join(f"  {as_size(size):>10}  {name}\n" for name, size, _ in listing.files)
    command = printable(shell.join("python", listing.script, *listing.arguments), 100_000)
    say(f"the host offers {len(listing.files)} file(s), {as_size(listing.size)} in all:\n{lines}to run as: {command}")
    if missing := [pin for name, pin in listing.packages.items() if _is_missing(name)]:
        raise PotluckError(
            f"the script needs packages that this machine lacks. If you trust them, run this and join again: "
            f"{shell.join(sys.executable, '-m', 'pip', 'install', *missing)}"
        )
    for path in listing.withheld:
        say(printable(f"the host does not share {path}. If the script reads it, put a copy at {folder / path}."))
    if is_given:
        return
    answer = _ask(f"Fetch them into {folder} and run that? It can do all that you can on this machine. [y/N] ")
    own_copy = "Or bring your own copy: potluck.join(invite, function)" if in_a_cell else _OWN_COPY
    if answer is None:
        fix = f"Add {'yes=True' if in_a_cell else '--yes'}. {own_copy}"
        raise PotluckError(f"running the host's code needs your consent, and there is no terminal to ask on. {fix}")
    if answer.strip().lower() not in ("y", "yes"):
        raise PotluckError(f"nothing was fetched, since you did not agree. Join again to agree. {own_copy}")


def _ask(question: str) -> str | None:
    """None if nobody is there to answer."""
    if sys.stdin and sys.stdin.isatty():
        sys.stderr.write(question)
        sys.stderr.flush()
        return sys.stdin.readline()
    try:
        # A notebook's kernel replaces `input` with a box under the cell.
        return None if isinstance(builtins.input, BuiltinFunctionType) else input(question)
    except (EOFError, NotImplementedError):
        return None


def _is_missing(module: str) -> bool:
    return module not in sys.modules and importlib.util.find_spec(module) is None


async def fetch_files(invite: Invite, patience: float, listing: Listing, folder: Path) -> None:
    """Only what matches the checksums that the user agreed to. Files that are there already do not travel again."""
    try:
        folder.mkdir(exist_ok=True)
        targets = {number: _target(folder, name) for number, (name, _, _) in enumerate(listing.files)}
        wanted = [number for number, path in targets.items() if not _holds(path, listing.files[number][2])]
        size = sum(listing.files[number][1] for number in wanted)
        if size > shutil.disk_usage(folder).free:
            raise PotluckError(f"{folder} has no room for {as_size(size)}. Free some space, or join from elsewhere.")
        if not wanted:
            return
        async with channel_to_host(invite, {**pooled.about_this_machine(), "wants": "files"}, patience) as channel:
            async for _ in _blocks(channel, _MOST_LISTING_BYTES):
                pass
            for number in wanted:
                channel.send(control(file=number))
            with TransferBar("fetching the host's files", size) as transfer:
                for number in wanted:
                    await _fetch_one(channel, targets[number], listing.files[number], transfer)
    except OSError as error:
        raise PotluckError(f"cannot write in {folder}: {error.strerror}. Join from another folder.") from None


def _target(folder: Path, name: str) -> Path:
    path = long_paths.with_room(folder.parent.resolve(), len(f"/{folder.name}/{name}") + 20) / folder.name / name
    if path.resolve() != path:
        raise PotluckError(f"{folder / name} goes through a link, so it is not written. Remove the link.")
    return path


def _holds(path: Path, checksum: str) -> bool:
    return path.is_file() and checksum_of(path) == checksum


async def _fetch_one(channel: Channel, path: Path, entry: tuple[str, int, str], transfer: TransferBar) -> None:
    name, size, checksum = entry
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".potluck-")
    try:
        digest = hashlib.sha256()
        with os.fdopen(descriptor, "wb") as file:
            async for block in _blocks(channel, size):
                file.write(block)
                digest.update(block)
                transfer.advance(len(block))
        if digest.hexdigest() != checksum:
            raise PotluckError(f"{name} has changed since the host started. Have it start again. {_OWN_COPY}")
        atomic.publish(Path(temporary), path)
    finally:
        Path(temporary).unlink(missing_ok=True)


async def _blocks(channel: Channel, most: int) -> AsyncIterator[bytes]:
    try:
        while (packet := await channel.receive()).kind == DATA:
            most -= len(packet.body) or 1
            if most < 0:
                raise PotluckError(f"the host sent more than it listed. Have it start again. {_OWN_COPY}")
            yield packet.body
    except LinkLostError as reason:
        raise PotluckError(f"lost the host while fetching: {reason}. Join again: what has arrived is kept.") from None
