"""A run on this machine alone."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Awaitable, Callable

from potluck.launcher.failures import RunFailedError, RunStoppedError
from potluck.launcher.job import Job
from potluck.launcher.supervisor import Supervisor
from potluck.utils.log import say


async def run_locally(job: Job, max_restarts: int = 0) -> None:
    job.require_shares_for(job.ranks, "device")
    await with_restarts(lambda: _run_directly(job) if job.link is None else _run_over_link(job, job.link), max_restarts)


async def with_restarts(attempt: Callable[[], Awaitable[None]], max_restarts: int) -> None:
    for restart in itertools.count(1):
        try:
            return await attempt()
        except RunFailedError as failure:
            if restart > max_restarts or isinstance(failure, RunStoppedError):
                raise
            say(f"error: {failure}")
            say(f"restart {restart} of {max_restarts}: from the last checkpoint, or without one from the beginning.")


async def _run_directly(job: Job) -> None:
    with tempfile.TemporaryDirectory(prefix="potluck-", ignore_cleanup_errors=True) as folder:
        infos = job.process_infos(0, job.ranks, shares=job.shares, store_file=os.path.join(folder, "store"))
        await Supervisor(job, infos).run(first_alone=job.may_need_one_process())


async def _run_over_link(job: Job, link: tuple[float, float]) -> None:
    from potluck.distributed.pool.slow_switch import SlowSwitch

    with contextlib.closing(SlowSwitch(range(job.ranks), *link)) as switch:
        infos = job.process_infos(
            0, job.ranks, shares=job.shares, pool_port=await switch.open(), pool_token=switch.token
        )
        await Supervisor(job, infos).run()
