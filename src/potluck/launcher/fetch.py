"""Fetches the host's files into a folder of their own, with the user's consent."""

import asyncio
import contextlib
import hashlib
import json
import re
import shutil
import unicodedata
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from potluck.distributed.pool.channel import Channel
from potluck.distributed.pool.dial import channel_to_host
from potluck.distributed.pool.invite import Invite
from potluck.distributed.pool.link import LinkLostError
from potluck.distributed.pool.packets import DATA, control
from potluck.distributed.pool.paths import is_portable
from potluck.launcher import consent, pooled
from potluck.launcher.shared_files import MOST_FILES, MOST_LISTED
from potluck.utils import atomic, long_paths, shell
from potluck.utils.checksum import checksum_of
from potluck.utils.errors import PotluckError
from potluck.utils.log import say
from potluck.utils.text import printable
from potluck.utils.transfer_bar import TransferBar
from potluck.utils.units import as_size

_MOST_LISTING_BYTES = 64 << 20
_ASKED_AT_ONCE = 1000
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
            texts = [
                *(text for name, _, checksum in files for text in (name, checksum)),
                *listing.arguments,
                *listing.withheld,
                *listing.packages.values(),
            ]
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
        if len(self.files) > MOST_LISTED:
            return f"they are more than {MOST_LISTED} files"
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


@contextlib.asynccontextmanager
async def _files_channel(invite: Invite, patience: float, **request: object) -> AsyncIterator[Channel]:
    async with channel_to_host(invite, {**pooled.about_this_machine(), "wants": "files"}, patience) as channel:
        channel.send(control(**request))
        yield channel


async def read_listing(invite: Invite, patience: float) -> Listing:
    async with _files_channel(invite, patience, listing=True) as channel:
        return Listing.parse(b"".join([block async for block in _blocks(channel, _MOST_LISTING_BYTES)]))


async def tell_host(invite: Invite, problem: str) -> None:
    """Why this machine cannot take part, if the host can be reached."""
    with contextlib.suppress(PotluckError):
        async with _files_channel(invite, 0, problem=problem):
            pass


def show(listing: Listing, folder: Path) -> None:
    """Every file that can run is named. Of many others, the largest are."""
    runnable = [entry for entry in listing.files if entry[0].endswith(".py") or entry[0] == listing.script]
    others = sorted(set(listing.files).difference(runnable), key=lambda entry: (-entry[1], entry[0]))
    lines = "".join(f"  {as_size(size):>10}  {name}\n" for name, size, _ in sorted(runnable + others[:MOST_FILES]))
    lines += f"and {len(others) - MOST_FILES} smaller files,\n" * (len(others) > MOST_FILES)
    command = printable(shell.join("python", listing.script, *listing.arguments), 100_000)
    say(f"the host offers {len(listing.files)} file(s), {as_size(listing.size)} in all:\n{lines}to run as: {command}")
    for path in listing.withheld:
        say(printable(f"the host does not share {path}. If the script reads it, put a copy at {folder / path}."))


def ask_consent(folder: Path, without_a_terminal: str, own_copy: str = _OWN_COPY) -> None:
    answer = consent.agrees(f"Fetch them into {folder} and run that? It can do all that you can on this machine.")
    if answer is None:
        fix = f"{without_a_terminal} {own_copy}"
        raise PotluckError(f"running the host's code needs your consent, and there is no terminal to ask on. {fix}")
    if not answer:
        raise PotluckError(f"nothing was fetched, since you did not agree. Join again to agree. {own_copy}")


async def fetch_files(invite: Invite, patience: float, listing: Listing, folder: Path) -> None:
    """Only what matches the checksums that the user agreed to. Files that are there already do not travel again."""
    try:
        folder.mkdir(exist_ok=True)
        targets = {number: _target(folder, name) for number, (name, _, _) in enumerate(listing.files)}
        wanted = [number for number, path in targets.items() if not _holds(path, listing.files[number][2])]
        parts = {number: _partial(folder, listing.files[number]) for number in wanted}
        size = sum(listing.files[number][1] - done for number, (_, done) in parts.items())
        if size > shutil.disk_usage(folder).free:
            raise PotluckError(f"{folder} has no room for {as_size(size)}. Free some space, or join from elsewhere.")
        if not wanted:
            return
        async with _files_channel(invite, patience, listing=True) as channel:
            async for _ in _blocks(channel, _MOST_LISTING_BYTES):
                pass
            with TransferBar("fetching the host's files", size) as transfer:
                for first in range(0, len(wanted), _ASKED_AT_ONCE):
                    for number in (numbers := wanted[first : first + _ASKED_AT_ONCE]):
                        channel.send(control(file=number, start=parts[number][1]))
                    for number in numbers:
                        await _fetch_one(channel, *parts[number], targets[number], listing.files[number], transfer)
    except OSError as error:
        raise PotluckError(f"cannot write in {folder}: {error.strerror}. Join from another folder.") from None


def _target(folder: Path, name: str) -> Path:
    path = long_paths.with_room(folder.parent.resolve(), len(f"/{folder.name}/{name}") + 20) / folder.name / name
    if path.resolve() != path:
        raise PotluckError(f"{folder / name} goes through a link, so it is not written. Remove the link.")
    return path


def _holds(path: Path, checksum: str) -> bool:
    return path.is_file() and checksum_of(path) == checksum


def _partial(folder: Path, entry: tuple[str, int, str]) -> tuple[Path, int]:
    """Where a file waits until it is whole, and how much of it an earlier fetch has left there."""
    path = _target(folder, f".potluck-{hashlib.sha256(repr(entry).encode()).hexdigest()[:16]}")
    return path, min(path.stat().st_size, entry[1]) if path.is_file() else 0


async def _fetch_one(
    channel: Channel, partial: Path, done: int, path: Path, entry: tuple[str, int, str], transfer: TransferBar
) -> None:
    name, size, checksum = entry
    with partial.open("ab") as file:
        async for block in _blocks(channel, size - done):
            file.write(block)
            transfer.advance(len(block))
    if await asyncio.to_thread(checksum_of, partial) != checksum:
        partial.unlink()
        raise PotluckError(f"{name} has changed since the host started. Have it start again. {_OWN_COPY}")
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic.publish(partial, path)


async def _blocks(channel: Channel, most: int) -> AsyncIterator[bytes]:
    try:
        while (packet := await channel.receive()).kind == DATA:
            most -= len(packet.body) or 1
            if most < 0:
                raise PotluckError(f"the host sent more than it listed. Have it start again. {_OWN_COPY}")
            yield packet.body
    except LinkLostError as reason:
        raise PotluckError(f"lost the host while fetching: {reason}. Join again: what has arrived is kept.") from None
