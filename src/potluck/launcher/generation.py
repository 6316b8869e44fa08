"""One start of a pool's workers, as the host sees it. It lasts until the script ends or the members change."""

import asyncio
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

from potluck.distributed import launcher_client
from potluck.distributed.pool.switch import Switch
from potluck.launcher.job import Job
from potluck.launcher.members import Member
from potluck.launcher.supervisor import Supervisor
from potluck.utils.log import debug
from potluck.utils.units import name_ranks

_NEEDS_EPOCHS = "the script cannot go on from a saved step. Write `for epoch in run.epochs(n)` around its loop."


class Generation:
    def __init__(
        self, previous: "Generation | None", job: Job, members: list[Member], on_report: Callable[[str, int], None]
    ) -> None:
        self.number: int = 0 if previous is None else previous.number + 1
        self.ranks: dict[Member, range] = {}
        self.world_size = job.ranks
        for member in members:
            self.ranks[member] = range(self.world_size, self.world_size + member.size)
            self.world_size += member.size
        self.first_world_size: int = self.world_size if previous is None else previous.first_world_size
        #: Machines that have not trained in this pool yet. If the start fails, they are the likely cause.
        self.newcomers = [member for member in members if self.number and not member.has_trained]
        self.working = set(members)
        #: Rank 0 has made a step; and its loop could go on from a saved one.
        self.is_training = self.can_resume = False
        self.why_not = _NEEDS_EPOCHS
        self.is_broken = False
        self.switch = Switch(range(job.ranks), {member.channel: ranks for member, ranks in self.ranks.items()})
        self.supervisor: Supervisor | None = None
        self._job = job
        self._on_report = on_report

    async def run(self, name: str, snapshot_dir: str) -> None:
        """Returns when the host's workers have finished the script."""
        job = self._job
        ranks_by_name = {name: range(job.ranks)} | {member.name: ranks for member, ranks in self.ranks.items()}
        debug(
            f"generation {self.number}: "
            + ", ".join(f"{who} has {name_ranks(ranks)}" for who, ranks in ranks_by_name.items())
        )
        assignment: dict[str, Any] = {
            "world_size": self.world_size,
            "shares": self._shares(),
            "generation": self.number,
            "first_world_size": self.first_world_size,
        }
        for member, ranks in self.ranks.items():
            member.send(
                start=True, first_rank=ranks.start, name=member.name, command_line=job.command_line, **assignment
            )
        switch_address: dict[str, Any] = {"pool_port": await self.switch.open(), "pool_token": self.switch.token}
        infos = job.process_infos(0, machine=name, snapshot_dir=snapshot_dir, **switch_address, **assignment)
        self.supervisor = Supervisor(job, infos, on_report=self._on_message)
        reporting = asyncio.create_task(self._report_links(self.supervisor))
        try:
            await self.supervisor.run()
            await self.switch.drain()
        finally:
            reporting.cancel()

    def end(self) -> None:
        """Rank 0 finds the pool gone at its next exchange, and saves its last finished step."""
        if not self.is_broken:
            debug(f"ending generation {self.number}")
            self.is_broken = True
            self.switch.cut()
            for member in self.ranks:
                member.send(stop=True)

    def suspects(self, culprit: object, reporter: Member | None) -> list[Member]:
        """All ranks fail when two differ, so who reports first says less than the `culprit` that it names."""
        differing = [member for member in self.newcomers if culprit in self.ranks[member]]
        return differing or [member for member in self.newcomers if member is reporter] or self.newcomers

    def _shares(self) -> list[float] | None:
        """A machine's share is divided evenly among its devices. One beyond the list gets the mean."""
        if (given := self._job.shares) is None:
            return None
        machines = [(0, self._job.ranks), *((member.share_index, member.size) for member in self.ranks)]
        return [
            (given[share_index] if share_index < len(given) else fmean(given)) / n
            for share_index, n in machines
            for _ in range(n)
        ]

    def _on_message(self, kind: str, text: str, number: int) -> None:
        if kind == launcher_client.TRAINING:
            self.is_training, self.can_resume, self.newcomers = True, text == launcher_client.RESUMABLE, []
            self.why_not = text if text and not self.can_resume else _NEEDS_EPOCHS
            for member in self.ranks:
                member.has_trained = True
        self._on_report(kind, number)

    async def _report_links(self, supervisor: Supervisor) -> None:
        """For the live table: each machine's bytes so far, and its round trip."""
        while True:
            await asyncio.sleep(1)
            channels = {str(ranks.start): member.channel for member, ranks in self.ranks.items()}
            links = {rank: [c.bytes_received, c.bytes_sent, c.round_trip] for rank, c in channels.items()}
            supervisor.send_to_first(links=[time.monotonic(), links])
