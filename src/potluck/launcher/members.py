"""The host's side of each joiner: lets it in, takes it back after an outage, and notices when it is gone."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from potluck.distributed.pool.channel import DOUBT_SECONDS, Channel
from potluck.distributed.pool.link import Link, LinkLostError
from potluck.distributed.pool.packets import DATA, Packet, ProtocolError, control
from potluck.launcher import pooled
from potluck.launcher.job import MOST_RANKS
from potluck.launcher.shared_files import SharedFiles
from potluck.utils.log import debug
from potluck.utils.tasks import Tasks
from potluck.utils.text import printable

MOST_MACHINES = 64
_MOST_FETCHES = 8
_REDIAL_SECONDS = 1.2


@dataclass(eq=False)
class Member:
    name: str
    size: int
    #: Its place in `--shares`. The host has 0, and a machine that leaves frees its own.
    share_index: int
    channel: Channel = field(default_factory=Channel)
    #: The same each time that one `potluck join` comes back.
    identity: str = ""
    #: The latest group that it has answered. What it sent before that is stale.
    group: int = -1
    has_trained: bool = False
    #: It is kept out until then, for this reason.
    waits_until: float = 0.0
    why_it_waits: str = ""
    #: It only slowed the run, and is called back at once if another machine is lost.
    is_idle: bool = False

    @property
    def must_wait(self) -> bool:
        return time.monotonic() < self.waits_until

    def keep_waiting(self, seconds: float, why: str) -> None:
        self.waits_until, self.why_it_waits = time.monotonic() + seconds, why

    def send(self, **message: Any) -> None:
        self.channel.send(control(**message))


class Listener(Protocol):
    def announce(self, text: str) -> None: ...
    def why_closed(self) -> str | None: ...
    def joined(self, member: Member, about: str) -> None: ...
    def gone(self, member: Member, news: str) -> None: ...
    def heard(self, member: Member, message: dict[str, Any]) -> None: ...
    async def route(self, member: Member, packet: Packet) -> None: ...


class Membership:
    def __init__(self, listener: Listener, own_name: str, shared_files: SharedFiles | str) -> None:
        """`shared_files` is the files that a joiner may fetch, or why there are none."""
        self.members: list[Member] = []
        self._listener = listener
        self._own_name = own_name
        self._shared_files = shared_files
        self._channels: dict[str, Channel] = {}
        self._tasks = Tasks()
        #: Since when this machine could be reached without a break, if it can be now.
        self.reachable_since: Callable[[], float | None] = lambda: None
        #: By channel: the names of machines that are fetching files. And the latest that were turned away, with why.
        self.fetching: dict[str, str] = {}
        self.turned_away: deque[tuple[str, str]] = deque(maxlen=3)

    @property
    def in_doubt(self) -> bool:
        return any(channel.quiet >= DOUBT_SECONDS for channel in self._channels.values())

    async def admit(self, link: Link, greeting: dict[str, Any]) -> None:
        key = str(greeting.get("channel"))
        if key not in self._channels:
            if greeting.get("resume"):
                return await link.send(control(refused="unknown"))
            if refusal := self._why_not(greeting):
                self.turned_away.append((name := printable(greeting.get("name"), 64), refusal))
                self._listener.announce(f"turned {name} away: {refusal}")
                return await link.send(control(refused=refusal))
            self._open(key, greeting)
        who = "a new link of a known machine" if greeting.get("resume") else printable(greeting.get("name"), 64)
        debug(f"accepted {who}")
        channel = self._channels[key]
        await link.send(control(welcome=True))
        await channel.carry(link)
        self._tasks.spawn(self._end_if_dead(channel, link))

    async def refresh_files(self) -> None:
        """Before the host's workers start, so that joiners fetch what those run."""
        if isinstance(self._shared_files, SharedFiles):
            self._shared_files = await asyncio.to_thread(self._shared_files.refreshed)

    def dismiss(self, member: Member, reason: str) -> None:
        """It hangs up when it hears this."""
        if member in self.members:
            self.members.remove(member)
            self.turned_away.append((member.name, reason))
            member.send(dismissed=reason)

    async def close(self, patience: float, **last_word: Any) -> None:
        members, self.members = self.members, []
        for member in members:
            member.send(**last_word)
        try:
            await asyncio.gather(*(channel.close(patience) for channel in list(self._channels.values())))
        finally:
            for task in self._tasks:
                task.cancel()

    def _why_not(self, greeting: dict[str, Any]) -> str | None:
        if refusal := pooled.why_incompatible(greeting):
            return refusal
        if greeting.get("wants") == "files":
            if len(self._channels) - len(self.members) >= _MOST_FETCHES:
                return f"{_MOST_FETCHES} other machines are fetching its files. Try again in a moment."
            return self._shared_files if isinstance(self._shared_files, str) else None
        if type(greeting.get("ranks")) is not int or not 1 <= greeting["ranks"] <= MOST_RANKS:
            return f"a machine must bring from 1 to {MOST_RANKS} devices."
        if len(self.members) + 1 >= MOST_MACHINES:
            return f"the pool has {MOST_MACHINES} machines, which is the most."
        return self._listener.why_closed()

    def _open(self, key: str, greeting: dict[str, Any]) -> None:
        if greeting.get("wants") == "files" and isinstance(self._shared_files, SharedFiles):
            channel = Channel()
            self.fetching[key] = name = printable(greeting.get("name"), 64)
            work = self._serve_files(self._shared_files, channel, name)
        else:
            share_index = next(n for n in itertools.count(1) if all(member.share_index != n for member in self.members))
            member = Member(self._unique(printable(greeting.get("name"), 64)), greeting["ranks"], share_index)
            member.identity = printable(greeting.get("identity"), 64)
            channel, work = member.channel, self._serve(member)
            self.members.append(member)
            self._listener.joined(member, printable(f"{greeting.get('system')}, torch {greeting.get('torch')}", 80))
        self._channels[key] = channel
        task = self._tasks.spawn(work)
        task.add_done_callback(lambda _: self._channels.pop(key).end("it was closed"))
        task.add_done_callback(lambda _: self.fetching.pop(key, None))

    async def _serve_files(self, files: SharedFiles, channel: Channel, name: str) -> None:
        if problem := await files.serve(channel):
            self.turned_away.append((name, problem))
            self._listener.announce(f"{name} cannot take part: {problem}")

    async def _end_if_dead(self, channel: Channel, link: Link) -> None:
        """A process that dies has its connection closed, and a live one would dial again at once."""
        closed_at = time.monotonic()
        await asyncio.sleep(_REDIAL_SECONDS + 6 * channel.round_trip)
        since = self.reachable_since()
        # Where a loss would end the run, a machine gets all of its time.
        if channel.link is link and since is not None and since < closed_at and not self._listener.why_closed():
            channel.end("its connection closed")

    def _unique(self, name: str) -> str:
        taken = {self._own_name, *(member.name for member in self.members)}
        candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        return next(candidate for candidate in candidates if candidate not in taken)

    async def _serve(self, member: Member) -> None:
        # Apart from the reading, which can be held up by a full channel to another machine.
        watching = asyncio.create_task(self._watch(member))
        try:
            while True:
                packet = await member.channel.receive()
                if member not in self.members:
                    continue
                if packet.kind == DATA:
                    await self._listener.route(member, packet)
                elif "leaving" in (message := packet.message()):
                    self._remove(member, f"{member.name} left: {printable(message['leaving'])}")
                else:
                    self._listener.heard(member, message)
        except (LinkLostError, ProtocolError) as reason:
            self._remove(member, f"lost {member.name}: {reason}.")
        finally:
            watching.cancel()

    async def _watch(self, member: Member) -> None:
        await member.channel.ended.wait()
        # Its last words come first.
        await asyncio.sleep(0.1)
        self._remove(member, f"lost {member.name}: {member.channel.loss}.")

    def _remove(self, member: Member, news: str) -> None:
        if member in self.members:
            self.members.remove(member)
            self._listener.gone(member, news)
