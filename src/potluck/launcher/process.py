"""One worker process: the environment that it starts in, and how it ends."""

import asyncio
import codecs
import contextlib
import os
import signal
import sys
from typing import Any

import psutil

from potluck.config.process_info import ProcessInfo
from potluck.distributed import launcher_client
from potluck.launcher.job import Job
from potluck.utils import log, network

#: How long a worker has to run its own clean-up, before each harder way of stopping it.
GRACE_SECONDS = 3
_START = "from potluck.launcher.worker import main; main()"


async def start(job: Job, info: ProcessInfo, environment: dict[str, str]) -> asyncio.subprocess.Process:
    with contextlib.ExitStack() as files:
        output: Any = asyncio.subprocess.PIPE if job.is_from_a_cell else None
        if job.output is not None:
            output = files.enter_context(open(job.output, "ab"))
        return await asyncio.create_subprocess_exec(
            *(job.python or sys.executable, "-P", "-c", _START, *["-m"] * job.is_module, job.script, *job.arguments),
            env={**environment, **info.as_environment()},
            stdin=None if info.local_rank == 0 and not job.is_from_a_cell else asyncio.subprocess.DEVNULL,
            cwd=job.folder,
            stdout=output,
            stderr=output,
        )


async def echo(process: asyncio.subprocess.Process) -> None:
    """Write what the worker prints to `sys.stdout` and `sys.stderr`, which in a notebook are no files."""

    async def pump(pipe: asyncio.StreamReader, stream: str) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        while data := await pipe.read(1 << 16):
            print(decoder.decode(data), end="", file=getattr(sys, stream), flush=True)

    if process.stdout is not None and process.stderr is not None:
        await asyncio.gather(pump(process.stdout, "stdout"), pump(process.stderr, "stderr"))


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
    if status >> 30 == 3:
        return f"rank {rank} crashed with Windows' status 0x{status:X}."
    if status > 0:
        return f"rank {rank} exited with status {status}."
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = " The system does that when memory runs out; try a smaller batch." if name == "SIGKILL" else ""
    return f"rank {rank} was killed by {name}.{hint}"


def common_environment(job: Job, info: ProcessInfo) -> dict[str, str]:
    environment = {**os.environ, **job.environment}
    if job.threads:
        environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = str(job.threads)
    if log.is_verbose():
        environment[launcher_client.VERBOSE] = "1"
    if job.is_from_a_cell:
        environment["PYTHONIOENCODING"] = "utf-8"
    if sys.platform == "win32":
        # Windows builds of torch have no libuv.
        environment.setdefault("USE_LIBUV", "0")
    if info.spans_machines:
        return environment
    if loopback := network.interface_with("127.0.0.1"):
        environment.setdefault(network.GLOO_INTERFACE, loopback)
    # For a script that calls init_process_group itself.
    port = job.environment.get("MASTER_PORT") or str(network.free_port())
    environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    return environment
