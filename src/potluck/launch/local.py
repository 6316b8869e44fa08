"""A run on this machine alone."""

import os
import tempfile

from potluck.launch.job import Job
from potluck.launch.supervisor import Supervisor


async def run_locally(job: Job) -> None:
    job.require_shares_for(job.ranks, "device")
    with tempfile.TemporaryDirectory(prefix="potluck-", ignore_cleanup_errors=True) as folder:
        places = job.places(0, job.ranks, shares=job.shares, store_file=os.path.join(folder, "store"))
        await Supervisor(job, places).run()
