"""The host of a pool: runs rank 0, and decides what each change of members leads to."""

import asyncio
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from potluck.distributed import launcher_client
from potluck.distributed.pool.channel import SILENCE_SECONDS
from potluck.distributed.pool.packets import Packet, ProtocolError
from potluck.launcher import backoff, pooled, program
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
#: A machine that keeps rank 0 waiting for this long is dropped. The variable lets tests wait less.
_HANG_SECONDS = float(os.environ.get("POTLUCK_TEST_HANG", "180"))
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
        self._is_over = self._has_turned_away = False
        self._where = ""
        self._losses, self._slowness = backoff.after_a_loss(), backoff.after_slowing_the_run()

    async def run(self, endpoint: Endpoint, show_invite: Callable[[str], None]) -> None:
        async with open_endpoint(endpoint, self._membership) as invite:
            try:
                show_invite(invite.encode())
                self._where = " or ".join(invite.urls)
                with snapshot_folder() as snapshot_dir:
                    await self._train(snapshot_dir)
            except BaseException as failure:
                self._is_over = True
                await self._membership.close(3, failed=pooled.summary(failure))
                raise
            await self._membership.close(SILENCE_SECONDS, finished=True)

    async def _gather(self) -> None:
        def missing() -> int:
            return self._machines - 1 - len(self._membership.members)

        if missing() > 0:
            say(f"waiting for {missing()} more machine(s) at {self._where} ...")
        while missing() > 0:
            await _until(lambda: missing() <= 0)
            await asyncio.sleep(_GATHERING_SECONDS)

    async def _train(self, snapshot_dir: str) -> None:
        while True:
            if self._generation is None:
                await self._gather()
            await self._membership.refresh_files()
            previous, members = self._generation, [m for m in self._membership.members if not m.must_wait]
            self._generation = generation = Generation(
                previous, self._job, members, self._on_report, self._ask_for_changes
            )
            if previous is not None:
                devices = generation.group.world_size
                say(f"starting the script again on {len(members) + 1} machine(s), with {devices} device(s).")
                if edited := program.changed_files(previous.program, generation.program):
                    say(f"{', '.join(edited)} changed since the last start, and the pool now runs the new code.")
            try:
                if await self._finishes(generation, snapshot_dir):
                    return
                generation.end()
            finally:
                generation.close()
            if generation.number == 0 and not generation.is_training and self._has_turned_away:
                self._generation, self._has_turned_away = None, False

    async def _finishes(self, generation: Generation, snapshot_dir: str) -> bool:
        try:
            await generation.run(self._name, snapshot_dir, self._waiting)
        except RestartError:
            if self._failure is not None:
                raise self._failure from None
            return False
        except RunFailedError as failure:
            is_own = not generation.newcomers or (generation.number == 0 and failure.culprit is None)
            if isinstance(failure, RunStoppedError) or is_own:
                raise
            if not generation.is_broken:
                self._turn_away(generation.suspects(failure.culprit, None), pooled.summary(failure))
            return False
        self._is_over = True
        await _until(lambda: generation.is_broken or not generation.group.working)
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
        state = f"{len(self._membership.members) + 1} of {self._machines} machines are in."
        if self._generation is not None:
            state = "it comes in when it has loaded the script."
            if seconds := self._losses.seconds_for(member.identity):
                member.keep_waiting(seconds, "was lost")
                state = f"it was lost before, so it comes in when it has stayed connected for {seconds:g} s."
        self.announce(f"{member.name} joined with {member.size} device(s) ({about}): {state}")
        member.send(note=f"joined the pool: {state}")
        self._ask_for_changes()

    def gone(self, member: Member, news: str) -> None:
        generation = self._generation
        if generation is None:
            return say(f"{news} That was before the start.")
        self._losses.count(member.identity)
        if member in generation.group.working:
            self._go_on_without(generation, member, news)
        elif member in generation.loading or member not in generation.group.ranks:
            generation.stop_loading(member)
            self.announce(news)

    def heard(self, member: Member, message: dict[str, Any]) -> None:
        generation = self._generation
        if "differs" in message:
            self.announce(program.warning(member.name, printable(message["differs"], 1000)))
        elif generation is not None and member in generation.loading and message.get("group") is None:
            self._heard_while_loading(generation, member, message)
        elif generation and message.get("group") == generation.group.number and member in generation.group.working:
            self._heard_in_the_group(generation, member, message)

    async def route(self, member: Member, packet: Packet) -> None:
        if (generation := self._generation) is None:
            return
        if member in generation.loading:
            ranks, switch = generation.loading[member]
        elif member.group == generation.group.number:
            ranks, switch = generation.group.ranks[member], generation.group.switch
        else:
            return
        if packet.source in ranks and packet.body:
            await switch.route(packet, member.channel)
        elif member not in generation.loading:
            raise ProtocolError(f"it sent data as rank {packet.source}")

    def _heard_while_loading(self, generation: Generation, member: Member, message: dict[str, Any]) -> None:
        if "ready" in message:
            generation.ready.add(member)
        elif "failed" in message or "done" in message:
            generation.stop_loading(member)
            self._turn_away([member], printable(message.get("failed", "its script ended before any training loop.")))
        self._ask_for_changes()

    def _heard_in_the_group(self, generation: Generation, member: Member, message: dict[str, Any]) -> None:
        if "started" in message:
            member.group = generation.group.number
        elif "ready" in message:
            generation.ready.add(member)
        elif "done" in message:
            generation.group.working.remove(member)
        elif "restarting" in message:
            generation.end()
        elif "failed" in message and not generation.is_broken:
            self._take_failure(generation, member, printable(message["failed"]), message.get("culprit"))
        generation.regroup_if_ready()

    def _take_failure(self, generation: Generation, member: Member, text: str, culprit: object) -> None:
        if not generation.newcomers:
            self._membership.dismiss(member, text)
            return self._go_on_without(generation, member, f"{member.name} stopped: {text}")
        self._turn_away(generation.suspects(culprit, member), text)
        generation.end()

    def _turn_away(self, members: list[Member], reason: str) -> None:
        generation = self._generation
        has_begun = generation is not None and (generation.number > 0 or generation.is_training)
        self._has_turned_away |= not has_begun
        for member in members:
            self.announce(f"turned {member.name} away{', and the others go on' * has_begun}: {reason}")
            self._membership.dismiss(member, reason)

    def _go_on_without(self, generation: Generation, member: Member, news: str) -> None:
        generation.group.working.remove(member)
        is_signalled = generation.supervisor is not None and generation.supervisor.is_signalled
        if generation.welcome is not None and not generation.is_broken:
            generation.drop(member)
        elif is_signalled:
            # Its workers may just have stopped on the same request. If not, rank 0 must not wait for them.
            asyncio.get_running_loop().call_later(1, generation.end)
        elif generation.is_training and not generation.can_resume and not self._is_over:
            return self._fail(generation, f"{news} The others would go on, but {generation.why_not}")
        elif not self._is_over:
            generation.end()
        if self._is_over:
            say(news)
        elif not is_signalled:
            self.announce(f"{news} The others go on.")
            for other in self._membership.members:
                other.waits_until, other.is_idle = 0.0 if other.is_idle else other.waits_until, False
        generation.regroup_if_ready()
        self._ask_for_changes()

    def _fail(self, generation: Generation, text: str) -> None:
        self._failure = self._failure or RunFailedError(text)
        generation.group.working.clear()
        if generation.supervisor is None:
            generation.end()
        else:
            generation.supervisor.end(self._failure)

    def _on_report(self, kind: str, text: str, rank: int) -> None:
        generation = self._generation
        assert generation is not None
        member = generation.group.member_with(rank)
        if member is not None and member in generation.group.working and generation.can_resume:
            if kind == launcher_client.STRAGGLER and not member.must_wait:
                self._leave_idle(generation, member)
            elif kind == launcher_client.AWAITED:
                self._drop_if_hanging(generation, member, *json.loads(text))

    def _leave_idle(self, generation: Generation, member: Member) -> None:
        self._slowness.count(member.identity)
        # A try that takes two restarts must be rarer.
        seconds = self._slowness.seconds_for(member.identity) * (10 if generation.welcome is None else 1)
        member.keep_waiting(seconds, "slowed the run")
        member.is_idle = True
        member.send(note=f"this machine is left idle, since it only slows the run. It is tried again in {seconds:g} s.")

    def _drop_if_hanging(self, generation: Generation, member: Member, waited: float, line: str) -> None:
        is_signalled = generation.supervisor is not None and generation.supervisor.is_signalled
        if waited >= (min(SILENCE_SECONDS, _HANG_SECONDS) if is_signalled else _HANG_SECONDS):
            reason = printable(f"its script has kept the others waiting for {waited:.0f} s, at {line}.")
            self._membership.dismiss(member, reason)
            if is_signalled:
                self.announce(f"dropped {member.name}: {reason}")
            self._go_on_without(generation, member, f"dropped {member.name}: {reason}")

    def _ask_for_changes(self) -> None:
        generation = self._generation
        if generation is None or generation.supervisor is None or not generation.is_training or generation.is_broken:
            return
        group = generation.group
        outside = [member for member in self._membership.members if member not in group.ranks and not member.must_wait]
        if not generation.can_resume:
            return self._turn_away(outside, f"training has begun, and {generation.why_not}")
        if generation.welcome is not None:
            for member in outside:
                if member not in generation.loading:
                    generation.load(member)
            outside = [member for member in outside if member in generation.ready]
        leaving = [member for member in group.ranks if member.must_wait or member not in self._membership.members]
        if changes := outside + leaving:
            debug(f"asking rank 0 for a change of members, for {', '.join(member.name for member in changes)}")
            generation.supervisor.send_to_first(restart=True)

    def _waiting(self) -> list[tuple[str, str]]:
        """For the table: the machines that do not train, and why."""
        generation, membership = self._generation, self._membership
        rows = [(name, "fetching files") for name in membership.fetching.values()]
        for member in membership.members:
            if member.must_wait:
                left = member.waits_until - time.monotonic()
                rows.append((member.name, f"{member.why_it_waits}; waits {left:.0f} s"))
            elif generation is not None and member not in generation.group.ranks:
                rows.append((member.name, "loading the script, or catching up"))
        return rows + [(name, f"turned away: {why}") for name, why in membership.turned_away]


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.02)
