"""One worker process: the environment that it starts in, and how it ends."""

import asyncio
import contextlib
import os
import signal
import sys

import psutil

from potluck import network
from potluck.launcher.job import Job
from potluck.place import Place

#: How long a worker has to run its own clean-up, before each harder way of stopping it.
GRACE_SECONDS = 3


async def stop(process: asyncio.subprocess.Process, is_leaving: bool, at_once: bool) -> None:
    try:
        family = psutil.Process(process.pid).children(recursive=True)
    except psutil.Error:
        family = []
    if at_once:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    for patience, harder in ((GRACE_SECONDS if is_leaving else 0.2, process.terminate), (GRACE_SECONDS, process.kill)):
        try:
            await asyncio.wait_for(process.wait(), patience)
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                harder()
    await process.wait()
    for child in family:
        with contextlib.suppress(psutil.Error):
            child.terminate()


async def stays_suspended(process: asyncio.subprocess.Process, seconds: float) -> bool:
    """False once the process has ended."""
    sightings, gap = 0, 0.25
    while sightings * gap < seconds:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), gap)
            return False
        with contextlib.suppress(psutil.Error):
            sightings = sightings + 1 if psutil.Process(process.pid).status() == psutil.STATUS_STOPPED else 0
    return True


def describe_exit(rank: int, status: int) -> str:
    if status > 0:
        return f"rank {rank} exited with status {status}."
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = " The system does that when memory runs out; try a smaller batch." if name == "SIGKILL" else ""
    return f"rank {rank} was killed by {name}.{hint}"


def common_environment(job: Job, place: Place) -> dict[str, str]:
    environment = {**os.environ, **job.environment}
    if job.threads:
        environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = str(job.threads)
    if sys.platform == "win32":
        # Windows builds of torch have no libuv.
        environment.setdefault("USE_LIBUV", "0")
    if place.spans_machines:
        return environment
    if loopback := network.interface_with("127.0.0.1"):
        environment.setdefault(network.GLOO_INTERFACE, loopback)
    # For a script that calls init_process_group itself.
    environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(network.free_port()))
    return environment
