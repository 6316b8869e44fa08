"""The host of a pool: invites machines, gives them their ranks, and runs rank 0."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import potluck
from potluck.errors import say
from potluck.launch import pooled
from potluck.launch.job import MOST_RANKS, Job
from potluck.launch.supervisor import RunFailedError
from potluck.pool.door import Door
from potluck.pool.identity import HostIdentity
from potluck.pool.link import Link, LinkLostError
from potluck.pool.packets import DATA, ProtocolError
from potluck.pool.switch import Switch


@dataclass(frozen=True)
class Venue:
    """Where joiners find the host: at an address of its own, or at a relay."""

    listen: tuple[str, int] | None = None
    relay: str | None = None
    #: What joiners dial, when that is not the address listened on.
    public_url: str | None = None
    invite_file: Path | None = None
    patience: float = 30


@dataclass(eq=False)
class _Guest:
    name: str
    link: Link
    size: int
    ranks: range = range(0)
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Host:
    def __init__(self, job: Job, machines: int) -> None:
        job.require_shares_for(machines, "machine")
        self._job = job
        self._machines = machines
        self._guests: list[_Guest] = []
        self._full = asyncio.Event()
        self._switch: asyncio.Future[Switch] = asyncio.get_running_loop().create_future()
        self._lost: asyncio.Future[RunFailedError] = asyncio.get_running_loop().create_future()

    async def run(self, venue: Venue, announce: Callable[[str], None]) -> None:
        """`announce` gets the invite."""
        identity = HostIdentity.for_file(venue.invite_file)
        door = Door(identity, self._admit)
        try:
            url = venue.relay if venue.listen is None else await door.listen(*venue.listen)
            assert url is not None
            invite = identity.invite(venue.public_url or url)
            if venue.invite_file is not None:
                identity.write(venue.invite_file, invite.url)
            if venue.listen is None:
                await door.wait_at_relay(identity.invite(url), venue.patience)
            announce(invite.encode())
            if self._machines > 1:
                say(f"waiting for {self._machines - 1} more machine(s) at {invite.url} ...")
                await self._full.wait()
            self._full.set()
            await self._train()
        except BaseException as failure:
            await pooled.tell_failure(self._links(), pooled.summary(failure))
            raise
        finally:
            await asyncio.gather(*(link.close() for link in self._links()))
            await door.close()

    def _links(self) -> list[Link]:
        return [guest.link for guest in self._guests]

    async def _train(self) -> None:
        job, world_size = self._job, self._job.ranks
        for guest in self._guests:
            guest.ranks = range(world_size, world_size + guest.size)
            world_size += guest.size
        sizes = [job.ranks, *(guest.size for guest in self._guests)]
        # A machine's share is divided evenly among its devices.
        shares = job.shares and [part / size for part, size in zip(job.shares, sizes, strict=True) for _ in range(size)]
        switch = Switch(range(job.ranks), {guest.link: guest.ranks for guest in self._guests})
        terms = {"world_size": world_size, "shares": shares, "command_line": job.command_line}
        for guest in self._guests:
            await pooled.tell([guest.link], first_rank=guest.ranks.start, **terms)
        self._switch.set_result(switch)
        await pooled.run_workers(job, switch, 0, world_size, self._lost, shares=shares)
        for guest in self._guests:
            await guest.done.wait()
        if self._lost.done():
            raise self._lost.result()
        await pooled.tell(self._links(), finished=True)

    async def _admit(self, link: Link, greeting: dict[str, Any]) -> None:
        name = pooled.printable(greeting.get("name"), 64)
        if refusal := self._why_not(greeting):
            say(f"turned {name} away: {refusal}")
            await pooled.tell([link], refused=refusal)
            return
        guest = _Guest(name, link, greeting["ranks"])
        self._guests.append(guest)
        present = len(self._guests) + 1
        say(f"{name} joined with {guest.size} device(s): {present} of {self._machines} machines are in.")
        if present == self._machines:
            self._full.set()
        await pooled.tell([link], present=present, machines=self._machines)
        try:
            await self._serve(guest)
        except (LinkLostError, ProtocolError) as reason:
            if not self._full.is_set():
                self._guests.remove(guest)
                say(f"{name} left before the start.")
            elif not guest.done.is_set():
                self._fail(f"lost {name} (rank {guest.ranks.start}): {reason}. Check it, and start the pool again.")
        finally:
            guest.done.set()

    def _why_not(self, greeting: dict[str, Any]) -> str | None:
        if greeting.get("protocol") != pooled.PROTOCOL:
            theirs = pooled.printable(greeting.get("version"), 20)
            return f"the host has Potluck {potluck.__version__} and the joiner {theirs}. Install the same on both."
        if type(greeting.get("ranks")) is not int or not 1 <= greeting["ranks"] <= MOST_RANKS:
            return f"a machine must bring from 1 to {MOST_RANKS} devices."
        if self._full.is_set() or self._machines == 1:
            return f"the pool has its {self._machines} machine(s) already. Start the host again with more --machines."
        return None

    async def _serve(self, guest: _Guest) -> None:
        while True:
            packet = await guest.link.receive()
            if packet.kind == DATA:
                if packet.source not in guest.ranks:
                    raise ProtocolError(f"it sent data as rank {packet.source}")
                await (await self._switch).route(packet, guest.link)
            elif "failed" in (message := packet.message()):
                if self._full.is_set():
                    self._fail(f"{guest.name} stopped: {pooled.printable(message['failed'])}")
                raise LinkLostError("it stopped")
            elif "done" in message:
                guest.done.set()

    def _fail(self, text: str) -> None:
        if not self._lost.done():
            self._lost.set_result(RunFailedError(text))
