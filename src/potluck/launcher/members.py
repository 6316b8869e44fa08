"""The host's side of each joiner: lets it in, takes it back after an outage, and notices when it is gone."""

import asyncio
import itertools
from dataclasses import dataclass, field
from typing import Any, Protocol

from potluck.distributed.pool.channel import DOUBT_SECONDS, Channel
from potluck.distributed.pool.link import Link, LinkLostError
from potluck.distributed.pool.packets import DATA, Packet, ProtocolError, control
from potluck.launcher import pooled
from potluck.launcher.job import MOST_RANKS
from potluck.launcher.shared_files import Offer
from potluck.utils.errors import printable

MOST_MACHINES = 64
_MOST_FETCHES = 8


@dataclass(eq=False)
class Guest:
    name: str
    size: int
    #: Its place in `--shares`. The host has 0, and a machine that leaves frees its own.
    seat: int
    channel: Channel = field(default_factory=Channel)
    #: The latest start of the workers that it has answered. What it sent before that is stale.
    generation: int = -1
    has_trained: bool = False
    is_idle: bool = False

    def tell(self, **message: Any) -> None:
        self.channel.send(control(**message))


class Listener(Protocol):
    def announce(self, text: str) -> None: ...
    def why_closed(self) -> str | None: ...
    def joined(self, guest: Guest, about: str) -> None: ...
    def gone(self, guest: Guest, news: str) -> None: ...
    def heard(self, guest: Guest, message: dict[str, Any]) -> None: ...
    async def route(self, guest: Guest, packet: Packet) -> None: ...


class Members:
    def __init__(self, listener: Listener, own_name: str, offer: Offer | str) -> None:
        """`offer` is the files that a joiner may fetch, or why there are none."""
        self.guests: list[Guest] = []
        self._listener = listener
        self._own_name = own_name
        self._offer = offer
        self._channels: dict[str, Channel] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def in_doubt(self) -> bool:
        return any(channel.quiet >= DOUBT_SECONDS for channel in self._channels.values())

    async def admit(self, link: Link, greeting: dict[str, Any]) -> None:
        key = str(greeting.get("channel"))
        if key not in self._channels:
            if greeting.get("resume"):
                return await link.send(control(refused="unknown"))
            if refusal := self._why_not(greeting):
                self._listener.announce(f"turned {printable(greeting.get('name'), 64)} away: {refusal}")
                return await link.send(control(refused=refusal))
            self._open(key, greeting)
        channel = self._channels[key]
        await link.send(control(welcome=True))
        await channel.carry(link)

    def dismiss(self, guest: Guest, reason: str) -> None:
        """It hangs up when it hears this."""
        if guest in self.guests:
            self.guests.remove(guest)
            guest.tell(dismissed=reason)

    async def close(self, patience: float, **last_word: Any) -> None:
        guests, self.guests = self.guests, []
        for guest in guests:
            guest.tell(**last_word)
        try:
            await asyncio.gather(*(channel.close(patience) for channel in list(self._channels.values())))
        finally:
            for task in self._tasks:
                task.cancel()

    def _why_not(self, greeting: dict[str, Any]) -> str | None:
        if refusal := pooled.why_incompatible(greeting):
            return refusal
        if greeting.get("wants") == "files":
            if len(self._channels) - len(self.guests) >= _MOST_FETCHES:
                return f"{_MOST_FETCHES} other machines are fetching its files. Try again in a moment."
            return self._offer if isinstance(self._offer, str) else None
        if type(greeting.get("ranks")) is not int or not 1 <= greeting["ranks"] <= MOST_RANKS:
            return f"a machine must bring from 1 to {MOST_RANKS} devices."
        if len(self.guests) + 1 >= MOST_MACHINES:
            return f"the pool has {MOST_MACHINES} machines, which is the most."
        return self._listener.why_closed()

    def _open(self, key: str, greeting: dict[str, Any]) -> None:
        if greeting.get("wants") == "files" and isinstance(self._offer, Offer):
            channel = Channel()
            work = self._offer.serve(channel)
        else:
            seat = next(n for n in itertools.count(1) if all(guest.seat != n for guest in self.guests))
            guest = Guest(self._unique(printable(greeting.get("name"), 64)), greeting["ranks"], seat)
            channel, work = guest.channel, self._serve(guest)
            self.guests.append(guest)
            self._listener.joined(guest, printable(f"{greeting.get('system')}, torch {greeting.get('torch')}", 80))
        self._channels[key] = channel
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._channels.pop(key).end("it was closed"))

    def _unique(self, name: str) -> str:
        taken = {self._own_name, *(guest.name for guest in self.guests)}
        candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        return next(candidate for candidate in candidates if candidate not in taken)

    async def _serve(self, guest: Guest) -> None:
        # Apart from the reading, which can be held up by a full channel to another machine.
        watching = asyncio.create_task(self._watch(guest))
        try:
            while True:
                packet = await guest.channel.receive()
                if guest not in self.guests:
                    continue
                if packet.kind == DATA:
                    await self._listener.route(guest, packet)
                elif "leaving" in (message := packet.message()):
                    self._remove(guest, f"{guest.name} left: {printable(message['leaving'])}")
                else:
                    self._listener.heard(guest, message)
        except (LinkLostError, ProtocolError) as reason:
            self._remove(guest, f"lost {guest.name}: {reason}.")
        finally:
            watching.cancel()

    async def _watch(self, guest: Guest) -> None:
        await guest.channel.ended.wait()
        # Its last words come first.
        await asyncio.sleep(0.1)
        self._remove(guest, f"lost {guest.name}: {guest.channel.loss}.")

    def _remove(self, guest: Guest, news: str) -> None:
        if guest in self.guests:
            self.guests.remove(guest)
            self._listener.gone(guest, news)
