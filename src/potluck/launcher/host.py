"""The host of a pool: runs rank 0, and starts all workers again whenever the members change."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Callable
from typing import Any

from potluck.distributed import launcher_client
from potluck.distributed.pool.channel import SILENCE_SECONDS
from potluck.distributed.pool.packets import Packet, ProtocolError
from potluck.launcher import pooled
from potluck.launcher.endpoint import Endpoint, open_endpoint
from potluck.launcher.failures import RestartError, RunFailedError, RunStoppedError
from potluck.launcher.generation import Generation
from potluck.launcher.job import Job
from potluck.launcher.members import MOST_MACHINES, Member, Membership
from potluck.launcher.pool_state import snapshot_folder
from potluck.launcher.shared_files import SharedFiles
from potluck.utils.errors import SettingError
from potluck.utils.log import debug, say
from potluck.utils.text import printable

#: Machines that were started together get this long to be counted together.
_GATHERING_SECONDS = 0.3
NO_FILES = "it does not share its files. Bring your own copy: potluck join INVITE SCRIPT [ARGS]"


class Host:
    def __init__(self, job: Job, machines: int, shared_files: SharedFiles | str = NO_FILES) -> None:
        """`shared_files` is the files that a joiner may fetch, or why there are none."""
        if machines > MOST_MACHINES:
            raise SettingError(f"--machines is {machines}, and a pool holds {MOST_MACHINES} at most. Use fewer.")
        job.require_shares_for(machines, "machine")
        self._job = job
        self._machines = machines
        self._name = socket.gethostname()
        self._membership = Membership(self, self._name, shared_files)
        self._generation: Generation | None = None
        self._failure: RunFailedError | None = None
        self._is_over = False

    async def run(self, endpoint: Endpoint, show_invite: Callable[[str], None]) -> None:
        async with open_endpoint(endpoint, self._membership.admit, lambda: self._membership.in_doubt) as invite:
            try:
                show_invite(invite.encode())
                if self._machines > 1:
                    say(f"waiting for {self._machines - 1} more machine(s) at {invite.url} ...")
                while not self._is_full():
                    await _until(self._is_full)
                    await asyncio.sleep(_GATHERING_SECONDS)
                with snapshot_folder() as snapshot_dir:
                    await self._train(snapshot_dir)
            except BaseException as failure:
                self._is_over = True
                await self._membership.close(3, failed=pooled.summary(failure))
                raise
            await self._membership.close(SILENCE_SECONDS, finished=True)

    def _is_full(self) -> bool:
        return len(self._membership.members) + 1 >= self._machines

    async def _train(self, snapshot_dir: str) -> None:
        while True:
            members = [member for member in self._membership.members if not member.is_idle]
            self._generation = generation = Generation(self._generation, self._job, members, self._on_report)
            if generation.number:
                devices = generation.world_size
                say(f"starting the script again on {len(members) + 1} machine(s), with {devices} device(s).")
            with contextlib.closing(generation.switch):
                if await self._finishes(generation, snapshot_dir):
                    return
                generation.end()

    async def _finishes(self, generation: Generation, snapshot_dir: str) -> bool:
        try:
            await generation.run(self._name, snapshot_dir)
        except RestartError:
            if self._failure is not None:
                raise self._failure from None
            return False
        except RunFailedError as failure:
            if isinstance(failure, RunStoppedError) or not generation.newcomers:
                raise
            if not generation.is_broken:
                self._turn_away(generation.suspects(failure.culprit, None), pooled.summary(failure))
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
        if not (is_drawing and generation and generation.supervisor and generation.supervisor.send_to_first(say=text)):
            say(text)

    def why_closed(self) -> str | None:
        if self._is_over:
            return "the run has ended."
        if self._generation is not None and self._generation.is_training and not self._generation.can_resume:
            return f"training has begun, and {self._generation.why_not}"
        return None

    def joined(self, member: Member, about: str) -> None:
        count = f"{len(self._membership.members) + 1} of {self._machines} machines are in."
        state = count if self._generation is None else "it comes in after the next step."
        self.announce(f"{member.name} joined with {member.size} device(s) ({about}): {state}")
        member.send(note=f"joined the pool: {state}")
        self._restart_if_wanted()

    def gone(self, member: Member, news: str) -> None:
        generation = self._generation
        if generation is None:
            say(f"{news} That was before the start.")
        elif member in generation.working:
            self._go_on_without(generation, member, news)
        elif member not in generation.ranks:
            self.announce(news)

    def heard(self, member: Member, message: dict[str, Any]) -> None:
        generation = self._generation
        if generation is None or message.get("generation") != generation.number or member not in generation.working:
            return
        if "started" in message:
            member.generation = generation.number
        elif "done" in message:
            generation.working.remove(member)
        elif "failed" in message and not generation.is_broken:
            self._take_failure(generation, member, printable(message["failed"]), message.get("culprit"))

    async def route(self, member: Member, packet: Packet) -> None:
        generation = self._generation
        if generation is not None and member.generation == generation.number:
            if packet.source not in generation.ranks[member]:
                raise ProtocolError(f"it sent data as rank {packet.source}")
            await generation.switch.route(packet, member.channel)

    def _take_failure(self, generation: Generation, member: Member, text: str, culprit: object) -> None:
        if generation.newcomers:
            self._turn_away(generation.suspects(culprit, member), text)
            generation.end()
        elif generation.number == 0 and not generation.is_training:
            self._fail(generation, f"{member.name} stopped: {text}")
        else:
            self._membership.dismiss(member, text)
            self._go_on_without(generation, member, f"{member.name} stopped: {text}")

    def _turn_away(self, members: list[Member], reason: str) -> None:
        for member in members:
            say(f"turned {member.name} away, and the others go on: {reason}")
            self._membership.dismiss(member, reason)

    def _go_on_without(self, generation: Generation, member: Member, news: str) -> None:
        generation.working.remove(member)
        if generation.supervisor is not None and generation.supervisor.is_signalled:
            # Its workers may just have stopped on the same request. If not, rank 0 must not wait for them.
            asyncio.get_running_loop().call_later(1, generation.end)
        elif self._is_over:
            say(news)
        elif generation.is_training and not generation.can_resume:
            self._fail(generation, f"{news} The others would go on, but {generation.why_not}")
        else:
            self.announce(f"{news} The others go on.")
            for other in self._membership.members:
                other.is_idle = False
            generation.end()

    def _fail(self, generation: Generation, text: str) -> None:
        self._failure = self._failure or RunFailedError(text)
        generation.working.clear()
        if generation.supervisor is None:
            generation.end()
        else:
            generation.supervisor.end(self._failure)

    def _on_report(self, kind: str, rank: int) -> None:
        generation = self._generation
        assert generation is not None
        for member, ranks in generation.ranks.items():
            if kind == launcher_client.STRAGGLER and rank in ranks and generation.can_resume and not member.is_idle:
                member.is_idle = True
                member.send(note="this machine is left idle, since it only slows the run. It stands by for a lost one.")
        self._restart_if_wanted()

    def _restart_if_wanted(self) -> None:
        generation = self._generation
        if generation is None or generation.supervisor is None or not generation.is_training:
            return
        changes = [member for member in self._membership.members if member.is_idle == (member in generation.ranks)]
        if not generation.can_resume:
            self._turn_away(changes, f"training has begun, and {generation.why_not}")
        elif changes:
            debug(f"asking rank 0 for a restart, for {', '.join(member.name for member in changes)}")
            generation.supervisor.send_to_first(restart=True)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.02)
