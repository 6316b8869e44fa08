"""One start of the host's workers. It lasts until the script ends, or until a change of members needs a restart."""

import asyncio
import json
import time
from collections.abc import Callable
from typing import Any

from potluck.distributed import launcher_client
from potluck.distributed.pool.switch import Switch
from potluck.launcher import program
from potluck.launcher.group import Group
from potluck.launcher.job import Job
from potluck.launcher.members import Member
from potluck.launcher.supervisor import Supervisor
from potluck.utils.log import debug
from potluck.utils.tasks import Tasks
from potluck.utils.units import name_ranks

_NEEDS_EPOCHS = "the script cannot go on from a saved step. Write `for epoch in run.epochs(n)` around its loop."


class Generation:
    def __init__(
        self,
        previous: "Generation | None",
        job: Job,
        members: list[Member],
        on_report: Callable[[str, str, int], None],
        ask_for_changes: Callable[[], None],
    ) -> None:
        """`ask_for_changes` is called whenever the members that should train may have changed."""
        self.number: int = 0 if previous is None else previous.number + 1
        self.group = Group(job, members)
        self.first_world_size: int = self.group.world_size if previous is None else previous.first_world_size
        #: Machines that have not trained in this pool yet. If the start fails, they are the likely cause.
        self.newcomers = [member for member in members if not member.has_trained]
        #: Rank 0 has made a step; and its loop could go on from a saved one.
        self.is_training = self.can_resume = False
        self.why_not = _NEEDS_EPOCHS
        #: What a latecomer needs to load its script. None unless the members can change without a restart.
        self.welcome: dict[str, Any] | None = None
        #: The members whose workers run the script alone, each with its ranks there and its switch to rank 0.
        self.loading: dict[Member, tuple[range, Switch]] = {}
        #: Those whose workers wait for the next group.
        self.ready: set[Member] = set()
        #: None until the host's own workers wait for the next group. Then, whether newcomers may be in it.
        self.admits: bool | None = None
        self.is_broken = False
        self.supervisor: Supervisor | None = None
        #: As it is when the workers start, which the files may not stay.
        self.program = program.describe(job)
        self._job = job
        self._on_report = on_report
        self._ask_for_changes = ask_for_changes
        self._tasks = Tasks()

    async def run(self, name: str, snapshot_dir: str, waiting: Callable[[], list[tuple[str, str]]]) -> None:
        """Returns when the host's workers have finished the script. `waiting` lists machines that do not train."""
        job, group = self._job, self.group
        self._log_ranks()
        place = {**group.place, "generation": self.number, "first_world_size": self.first_world_size}
        for member, ranks in group.ranks.items():
            member.send(start=True, group=group.number, first_rank=ranks.start, **self._terms_for(member), **place)
        place |= {"pool_port": await group.switch.open(), "pool_token": group.switch.token}
        infos = job.process_infos(0, machine=name, snapshot_dir=snapshot_dir, **place)
        self.supervisor = Supervisor(job, infos, on_report=self._on_message)
        reporting = asyncio.create_task(self._report_links(self.supervisor, waiting))
        try:
            await self.supervisor.run()
            await self.group.switch.drain()
        finally:
            reporting.cancel()

    def end(self) -> None:
        """Rank 0 finds the pool gone at its next exchange, and saves its last finished step."""
        if not self.is_broken:
            debug(f"ending generation {self.number}")
            self.is_broken = True
            self.group.switch.cut()
            for member in (*self.group.ranks, *self.loading):
                member.send(stop=True)
        if self.supervisor is not None:
            self.supervisor.assign(None)

    def load(self, member: Member) -> None:
        """Have it run the script up to the training loop, while the others go on."""
        assert self.welcome is not None
        size = max(self.welcome["world_size"], 1 + member.size)
        ranks = range(size - member.size, size)
        self.loading[member] = ranks, Switch(range(1), {member.channel: ranks})
        self._tasks.spawn(self._open_side_line(*self.loading[member]))
        place = {"world_size": size, "shares": None, "generation": 0, "first_world_size": None}
        member.send(start=True, first_rank=ranks.start, welcome=self.welcome, **self._terms_for(member), **place)

    def stop_loading(self, member: Member) -> None:
        if member in self.loading:
            self.loading.pop(member)[1].close()

    def close(self) -> None:
        self.group.switch.close()
        for member in list(self.loading):
            self.stop_loading(member)

    def drop(self, member: Member) -> None:
        """The other ranks end their collectives without it, and then ask for a new group."""
        self.group.switch.drop(member.channel)

    def regroup_if_ready(self) -> None:
        old = self.group
        if self.admits is None or self.is_broken or not old.working <= self.ready:
            return
        staying = [member for member in old.ranks if member in old.working and not member.must_wait]
        coming = (
            sorted(self.ready.intersection(self.loading), key=lambda member: member.share_index) if self.admits else []
        )
        for member in old.working.difference(staying):
            member.send(stop=True)
        for member in coming:
            self.stop_loading(member)
        self.ready, self.admits = self.ready.intersection(self.loading), None
        old.switch.close()
        self.group = group = Group(self._job, staying + coming)
        self._log_ranks()
        for member, ranks in group.ranks.items():
            member.has_trained = True
            member.send(regroup=True, generation=self.number, group=group.number, first_rank=ranks.start, **group.place)
        self._tasks.spawn(self._assign(group))

    def suspects(self, culprit: object, reporter: Member | None) -> list[Member]:
        """All ranks fail when two differ, so who reports first says less than the `culprit` that it names."""
        differing = [member for member in self.newcomers if culprit in self.group.ranks[member]]
        return differing or [member for member in self.newcomers if member is reporter] or self.newcomers

    async def _open_side_line(self, ranks: range, switch: Switch) -> None:
        port = await switch.open()
        assert self.supervisor is not None
        self.supervisor.send_to_first(**{f"{launcher_client.SIDE_LINE} {port}": [port, switch.token, list(ranks)]})

    async def _assign(self, group: Group) -> None:
        port = await group.switch.open()
        assert self.supervisor is not None
        self.supervisor.assign(0, pool_port=port, pool_token=group.switch.token, **group.place)
        self._ask_for_changes()

    def _terms_for(self, member: Member) -> dict[str, Any]:
        return {"name": member.name, "command_line": self._job.command_line, "program": self.program}

    def _log_ranks(self) -> None:
        ranks = [("the host", range(self._job.ranks)), *((m.name, ranks) for m, ranks in self.group.ranks.items())]
        debug(f"generation {self.number}: " + ", ".join(f"{who} has {name_ranks(own)}" for who, own in ranks))

    def _on_message(self, kind: str, text: str, number: int) -> None:
        if kind == launcher_client.TRAINING:
            self.is_training, self.can_resume, self.newcomers = True, text == launcher_client.RESUMABLE, []
            self.why_not = text if text and not self.can_resume else _NEEDS_EPOCHS
            for member in self.group.ranks:
                member.has_trained = True
        elif kind == launcher_client.WELCOME:
            self.welcome = json.loads(text)
        elif kind == launcher_client.READY:
            self.admits = bool(number)
            self.end() if self.is_broken else self.regroup_if_ready()
        elif kind == launcher_client.RESTARTING:
            self.end()
        self._on_report(kind, text, number)
        self._ask_for_changes()

    async def _report_links(self, supervisor: Supervisor, waiting: Callable[[], list[tuple[str, str]]]) -> None:
        """For the live table: each machine's bytes so far, and its round trip."""
        while True:
            await asyncio.sleep(1)
            channels = {str(ranks.start): member.channel for member, ranks in self.group.ranks.items()}
            links = {rank: [c.bytes_received, c.bytes_sent, c.round_trip] for rank, c in channels.items()}
            supervisor.send_to_first(links=[time.monotonic(), links], waiting=waiting())
            # A machine's wait may be over.
            self._ask_for_changes()
