"""Starts a machine's workers and watches them. The first real failure is reported, and ends them all."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import socket
import sys
from dataclasses import dataclass, field

import psutil

from potluck import lifeline
from potluck.errors import PotluckError, say
from potluck.launch.job import Job
from potluck.place import Place

_START = "from potluck.launch.worker import main; main()"
#: How long the cause of a rank's lost contact has to show itself.
_CAUSE_SECONDS = 2
#: How long a worker has to run its own clean-up, before each harder way of stopping it.
_GRACE_SECONDS = 3


class RunFailedError(PotluckError):
    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class _Worker:
    rank: int
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    process: asyncio.subprocess.Process | None = None
    line: asyncio.StreamWriter | None = None
    hung_up: asyncio.Event = field(default_factory=asyncio.Event)
    made_run: bool = False
    reported: bool = False
    finished: bool = False


class Supervisor:
    def __init__(self, job: Job, places: list[Place]) -> None:
        self._job = job
        self._places = places
        self._workers = [_Worker(place.rank) for place in places]
        self._outcome: asyncio.Future[RunFailedError | None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Returns when all workers have succeeded. No worker outlives this call."""
        server = await asyncio.start_server(self._listen, "127.0.0.1", 0, limit=1 << 20)
        watchers = []
        try:
            common = _common_environment(self._job, self._places[0])
            for worker, place in zip(self._workers, self._places, strict=True):
                line = f"{server.sockets[0].getsockname()[1]}:{worker.token}"
                worker.process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-c", _START, self._job.script, *self._job.arguments),
                    env={**common, **place.as_environment(), lifeline.VARIABLE: line},
                    stdin=None if place.local_rank == 0 else asyncio.subprocess.DEVNULL,
                )
                watchers.append(asyncio.create_task(self._watch(worker, worker.process)))
            if (failure := await asyncio.shield(self._outcome)) is not None:
                raise failure
        finally:
            self.end(None)
            await self._stop_all()
            await asyncio.gather(*watchers)
            server.close()

    def end(self, failure: RunFailedError | None) -> None:
        """Settle the outcome, unless it is settled."""
        if not self._outcome.done():
            self._outcome.set_result(failure)

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        worker = None
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, asyncio.CancelledError):
            token = (await asyncio.wait_for(reader.readline(), 10)).strip()
            worker = next((w for w in self._workers if secrets.compare_digest(w.token.encode(), token)), None)
            if worker is None:
                return
            worker.line = writer
            async for line in reader:
                self._take_report(worker, *json.loads(line))
        if worker is not None:
            worker.hung_up.set()

    def _take_report(self, worker: _Worker, kind: str, text: str, status: int) -> None:
        if kind == lifeline.RUNNING:
            worker.made_run = True
            self._check_progress()
            return
        worker.reported = True
        delay = _CAUSE_SECONDS if kind == lifeline.BEREFT else 0
        asyncio.get_running_loop().call_later(delay, self.end, RunFailedError(text, status))

    async def _watch(self, worker: _Worker, process: asyncio.subprocess.Process) -> None:
        status = await process.wait()
        # Its last report may still be on the way. A forked child can keep the line open, so do not wait for long.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(worker.hung_up.wait(), 0.3)
        if worker.reported:
            return
        if status:
            self.end(RunFailedError(_describe_exit(worker.rank, status), status if status > 0 else 128 - status))
            return
        worker.finished = True
        self._check_progress()

    def _check_progress(self) -> None:
        absent = [worker.rank for worker in self._workers if worker.finished and not worker.made_run]
        script, place = self._job.script, self._places[0]
        if absent and (place.spans_machines or any(worker.made_run for worker in self._workers)):
            message = f"{script} ended on rank {absent[0]} without calling potluck.Run(), which every rank must call."
            self.end(RunFailedError(message))
        elif all(worker.finished for worker in self._workers) and not self._outcome.done():
            if absent and (place.world_size > 1 or place.command_line):
                say(f"{script} never called potluck.Run(), so Potluck divided no work and applied no settings.")
            self.end(None)

    async def _stop_all(self) -> None:
        alive = [(w, w.process) for w in self._workers if w.process is not None and w.process.returncode is None]
        try:
            await asyncio.gather(*(_stop(process, is_leaving=worker.reported) for worker, process in alive))
        finally:
            for worker in self._workers:
                if worker.line is not None:
                    worker.line.close()


async def _stop(process: asyncio.subprocess.Process, is_leaving: bool) -> None:
    try:
        family = psutil.Process(process.pid).children(recursive=True)
    except psutil.Error:
        family = []
    for patience, stop in ((_GRACE_SECONDS if is_leaving else 0.2, process.terminate), (_GRACE_SECONDS, process.kill)):
        try:
            await asyncio.wait_for(process.wait(), patience)
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                stop()
    await process.wait()
    for child in family:
        with contextlib.suppress(psutil.Error):
            child.terminate()


def _describe_exit(rank: int, status: int) -> str:
    if status > 0:
        return f"rank {rank} exited with status {status}."
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = " The system does that when memory runs out; try a smaller batch." if name == "SIGKILL" else ""
    return f"rank {rank} was killed by {name}.{hint}"


def _common_environment(job: Job, place: Place) -> dict[str, str]:
    environment = dict(os.environ)
    if job.threads:
        environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = str(job.threads)
    if place.spans_machines:
        return environment
    # Left alone, Gloo picks the interface that the host name resolves to, which may be none or a public one.
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        environment.setdefault("GLOO_SOCKET_IFNAME", loopback)
    # For a script that calls init_process_group itself. Windows builds of torch have no libuv.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    if sys.platform == "win32":
        environment.setdefault("USE_LIBUV", "0")
    return environment
