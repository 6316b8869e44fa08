"""The host of a pool: runs rank 0, and starts all workers again whenever the members change."""

import asyncio
import contextlib
import itertools
import socket
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from potluck.distributed import launcher_client
from potluck.distributed.pool.channel import SILENCE_SECONDS
from potluck.distributed.pool.packets import Packet, ProtocolError
from potluck.launcher import pooled
from potluck.launcher.endpoint import Venue, open_venue
from potluck.launcher.generation import Generation
from potluck.launcher.job import Job
from potluck.launcher.members import MOST_MACHINES, Guest, Members
from potluck.launcher.shared_files import Offer
from potluck.launcher.supervisor import RegroupingError, RunFailedError, RunStoppedError
from potluck.utils.errors import SettingError, printable, say

#: Machines that were started together get this long to be counted together.
_GATHERING_SECONDS = 0.3
NO_FILES = "it does not share its files. Bring your own copy: potluck join INVITE SCRIPT [ARGS]"


class Host:
    def __init__(self, job: Job, machines: int, offer: Offer | str = NO_FILES) -> None:
        """`offer` is the files that a joiner may fetch, or why there are none."""
        if machines > MOST_MACHINES:
            raise SettingError(f"--machines is {machines}, and a pool holds {MOST_MACHINES} at most. Use fewer.")
        job.require_shares_for(machines, "machine")
        self._job = job
        self._machines = machines
        self._name = socket.gethostname()
        self._members = Members(self, self._name, offer)
        self._generation: Generation | None = None
        self._failure: RunFailedError | None = None
        self._is_over = False

    async def run(self, venue: Venue, show_invite: Callable[[str], None]) -> None:
        async with open_venue(venue, self._members.admit, lambda: self._members.in_doubt) as invite:
            try:
                show_invite(invite.encode())
                if self._machines > 1:
                    say(f"waiting for {self._machines - 1} more machine(s) at {invite.url} ...")
                while not self._is_full():
                    await _until(self._is_full)
                    await asyncio.sleep(_GATHERING_SECONDS)
                with tempfile.TemporaryDirectory(prefix="potluck-", ignore_cleanup_errors=True) as rescue_dir:
                    await self._train(rescue_dir)
            except BaseException as failure:
                self._is_over = True
                await self._members.close(3, failed=pooled.summary(failure))
                raise
            await self._members.close(SILENCE_SECONDS, finished=True)

    def _is_full(self) -> bool:
        return len(self._members.guests) + 1 >= self._machines

    async def _train(self, rescue_dir: str) -> None:
        for number in itertools.count():
            crew = [guest for guest in self._members.guests if not guest.is_idle]
            self._generation = generation = Generation(number, self._job, crew, self._hear_rank_0)
            if number:
                say(f"starting the script again on {len(crew) + 1} machine(s), with {generation.world_size} device(s).")
            with contextlib.closing(generation.switch):
                if await self._finishes(generation, rescue_dir):
                    return
                generation.break_up()

    async def _finishes(self, generation: Generation, rescue_dir: str) -> bool:
        try:
            await generation.run(self._name, rescue_dir)
        except RegroupingError:
            if self._failure is not None:
                raise self._failure from None
            return False
        except RunFailedError as failure:
            if isinstance(failure, RunStoppedError) or not generation.newcomers:
                raise
            if not generation.is_broken:
                self._turn_away(generation.suspects(str(failure), None), pooled.summary(failure))
            return False
        self._is_over = True
        await _until(lambda: generation.is_broken or not generation.working)
        if self._failure is not None:
            raise self._failure
        return True

    def announce(self, text: str) -> None:
        # On a terminal rank 0 redraws the table, and would wipe out another process's line.
        generation = self._generation
        is_drawing = generation is not None and generation.is_training and sys.stderr.isatty()
        if not (is_drawing and generation and generation.supervisor and generation.supervisor.tell_first(say=text)):
            say(text)

    def why_closed(self) -> str | None:
        if self._is_over:
            return "the run has ended."
        if self._generation is not None and self._generation.is_training and not self._generation.can_resume:
            return f"training has begun, and {self._generation.why_not}"
        return None

    def joined(self, guest: Guest, about: str) -> None:
        count = f"{len(self._members.guests) + 1} of {self._machines} machines are in."
        state = count if self._generation is None else "it comes in after the next step."
        self.announce(f"{guest.name} joined with {guest.size} device(s) ({about}): {state}")
        guest.tell(note=f"joined the pool: {state}")
        self._regroup_if_wanted()

    def gone(self, guest: Guest, news: str) -> None:
        generation = self._generation
        if generation is None:
            say(f"{news} That was before the start.")
        elif guest in generation.working:
            self._go_on_without(generation, guest, news)
        elif guest not in generation.ranks:
            self.announce(news)

    def heard(self, guest: Guest, message: dict[str, Any]) -> None:
        generation = self._generation
        if generation is None or message.get("generation") != generation.number or guest not in generation.working:
            return
        if "started" in message:
            guest.generation = generation.number
        elif "done" in message:
            generation.working.remove(guest)
        elif "failed" in message and not generation.is_broken:
            self._take_failure(generation, guest, printable(message["failed"]))

    async def route(self, guest: Guest, packet: Packet) -> None:
        generation = self._generation
        if generation is not None and guest.generation == generation.number:
            if packet.source not in generation.ranks[guest]:
                raise ProtocolError(f"it sent data as rank {packet.source}")
            await generation.switch.route(packet, guest.channel)

    def _take_failure(self, generation: Generation, guest: Guest, text: str) -> None:
        if generation.newcomers:
            self._turn_away(generation.suspects(text, guest), text)
            generation.break_up()
        elif generation.number == 0 and not generation.is_training:
            self._fail(generation, f"{guest.name} stopped: {text}")
        else:
            self._members.dismiss(guest, text)
            self._go_on_without(generation, guest, f"{guest.name} stopped: {text}")

    def _turn_away(self, guests: list[Guest], reason: str) -> None:
        for guest in guests:
            say(f"turned {guest.name} away, and the others go on: {reason}")
            self._members.dismiss(guest, reason)

    def _go_on_without(self, generation: Generation, guest: Guest, news: str) -> None:
        generation.working.remove(guest)
        if generation.supervisor is not None and generation.supervisor.is_signalled:
            # Its workers may just have stopped on the same request. If not, rank 0 must not wait for them.
            asyncio.get_running_loop().call_later(1, generation.break_up)
        elif self._is_over:
            say(news)
        elif generation.is_training and not generation.can_resume:
            self._fail(generation, f"{news} The others would go on, but {generation.why_not}")
        else:
            self.announce(f"{news} The others go on.")
            for other in self._members.guests:
                other.is_idle = False
            generation.break_up()

    def _fail(self, generation: Generation, text: str) -> None:
        self._failure = self._failure or RunFailedError(text)
        generation.working.clear()
        if generation.supervisor is None:
            generation.break_up()
        else:
            generation.supervisor.end(self._failure)

    def _hear_rank_0(self, kind: str, rank: int) -> None:
        generation = self._generation
        assert generation is not None
        for guest, ranks in generation.ranks.items():
            if kind == launcher_client.DRAG and rank in ranks and generation.can_resume and not guest.is_idle:
                guest.is_idle = True
                guest.tell(note="this machine is left idle, since it only slows the run. It stands by for a lost one.")
        self._regroup_if_wanted()

    def _regroup_if_wanted(self) -> None:
        generation = self._generation
        if generation is None or generation.supervisor is None or not generation.is_training:
            return
        changes = [guest for guest in self._members.guests if guest.is_idle == (guest in generation.ranks)]
        if not generation.can_resume:
            self._turn_away(changes, f"training has begun, and {generation.why_not}")
        elif changes:
            generation.supervisor.tell_first(regroup=True)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.02)
