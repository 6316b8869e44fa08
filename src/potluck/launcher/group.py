"""One numbering of a pool's ranks, as the host sees it. It lasts until the members change."""

import itertools
from statistics import fmean
from typing import Any

from potluck.distributed.pool.switch import Switch
from potluck.launcher.job import Job
from potluck.launcher.members import Member

_NUMBERS = itertools.count()


class Group:
    def __init__(self, job: Job, members: list[Member]) -> None:
        self.number = next(_NUMBERS)
        self.ranks: dict[Member, range] = {}
        self.world_size = job.ranks
        for member in members:
            self.ranks[member] = range(self.world_size, self.world_size + member.size)
            self.world_size += member.size
        #: The members that have neither finished the script nor been lost.
        self.working = set(members)
        self.switch = Switch(range(job.ranks), {member.channel: ranks for member, ranks in self.ranks.items()})
        self._job = job

    @property
    def place(self) -> dict[str, Any]:
        """What all of its ranks are told alike."""
        return {"world_size": self.world_size, "shares": self._shares()}

    def member_with(self, rank: object) -> Member | None:
        return next((member for member, ranks in self.ranks.items() if rank in ranks), None)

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
