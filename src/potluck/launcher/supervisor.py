"""Starts a machine's workers and watches them. The first real failure is reported, and ends them all."""

import asyncio
import contextlib
import json
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from potluck.config.process_info import ProcessInfo
from potluck.distributed import launcher_client
from potluck.launcher.failures import RestartError, RunFailedError, RunStoppedError
from potluck.launcher.job import Job
from potluck.launcher.process import (
    GRACE_SECONDS,
    common_environment,
    describe_exit,
    echo,
    start,
    stays_suspended,
    stop,
)
from potluck.utils import log
from potluck.utils.log import say

#: How long the cause of a rank's lost contact has to show itself.
_CAUSE_SECONDS = 2
#: How long one rank may wait in `Run()` before the ranks that are not there yet are named.
_LATE_SECONDS = 15
_FOR_THE_POOL = launcher_client.TRAINING, launcher_client.STRAGGLER, launcher_client.AWAITED, launcher_client.WELCOME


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
    #: It waits for a place in a pool's next group.
    is_ready: bool = False


class Supervisor:
    """Runs one start of one machine's workers, from their launch to the first failure or the last success."""

    def __init__(
        self,
        job: Job,
        infos: list[ProcessInfo],
        environment: dict[str, str] | None = None,
        on_report: Callable[[str, str, int], None] | None = None,
        frozen_after: float | None = None,
    ) -> None:
        """`on_report` hears what workers have to tell a pool. A worker suspended for `frozen_after` s fails."""
        self._on_report = on_report or (lambda *_: None)
        self._admits = False
        self._frozen_after = frozen_after
        self._is_dismissed = False
        self._environment = {**common_environment(job, infos[0]), **(environment or {})}
        self._saves = False
        self._signal = 0
        self._job = job
        self._infos = infos
        self._workers = [_Worker(info.rank) for info in infos]
        self._infos_waiting: list[ProcessInfo] = []
        self._has_run_or_ended = asyncio.Event()
        self._watchers: list[asyncio.Task[None]] = []
        self._echoes: list[asyncio.Task[None]] = []
        self._outcome: asyncio.Future[RunFailedError | None] = asyncio.get_running_loop().create_future()

    async def run(self, first_alone: bool = False) -> None:
        """Returns when all workers have succeeded. No worker outlives this call.

        With `first_alone`, the others start only if the first makes a Run.
        """
        server = await asyncio.start_server(self._listen, "127.0.0.1", 0, limit=1 << 20)
        port, self._infos_waiting = server.sockets[0].getsockname()[1], self._infos[1:] if first_alone else []
        self._workers = self._workers[:1] if first_alone else self._workers
        late_start = asyncio.create_task(self._start_the_waiting(port))
        try:
            for worker, info in zip(list(self._workers), self._infos, strict=False):
                await self._start(worker, info, port)
            if (failure := await self._await_outcome()) is not None:
                raise failure
        finally:
            self.end(None)
            await self._see_through(asyncio.create_task(self._clear_up(late_start)))
            server.close()

    async def _clear_up(self, late_start: asyncio.Task[None]) -> None:
        await late_start
        await self._stop_all()
        await asyncio.gather(*self._watchers)
        if self._echoes:
            # Not for long: a worker's own child may keep the pipes open.
            await asyncio.wait(self._echoes, timeout=1)

    async def _see_through(self, clearing_up: asyncio.Task[None]) -> None:
        """The workers may have heard a signal, saved and reported before it gets here. Then it is no news."""
        try:
            await asyncio.shield(clearing_up)
        except asyncio.CancelledError as cancellation:
            task, is_stopped = asyncio.current_task(), isinstance(self._outcome.result(), RunStoppedError)
            if self._signal or not is_stopped or not cancellation.args or task is None:
                clearing_up.cancel()
                raise
            task.uncancel()
            self._signal = cancellation.args[0]
            await clearing_up

    async def _start(self, worker: _Worker, info: ProcessInfo, port: int) -> None:
        environment = {**self._environment, launcher_client.VARIABLE: f"{port}:{worker.token}"}
        worker.process = await start(self._job, info, environment)
        log.debug(f"started rank {info.rank} of {info.world_size} as process {worker.process.pid}")
        self._watchers.append(asyncio.create_task(self._watch(worker, worker.process)))
        self._echoes.append(asyncio.create_task(echo(worker.process)))

    async def _start_the_waiting(self, port: int) -> None:
        await self._has_run_or_ended.wait()
        for info in [] if self._outcome.done() else self._infos_waiting:
            self._workers.append(worker := _Worker(info.rank))
            await self._start(worker, info, port)

    @property
    def is_signalled(self) -> bool:
        return bool(self._signal)

    def send_to_first(self, **news: object) -> bool:
        """Says whether this machine's first worker is there to be told."""
        worker = self._workers[0]
        if worker.line is None or worker.line.is_closing() or worker.reported or self._outcome.done():
            return False
        if worker.line.transport.get_write_buffer_size() < 1 << 16:
            worker.line.write(json.dumps(news).encode() + b"\n")
        return True

    def assign(self, first_rank: int | None, **place: object) -> None:
        """Give the waiting workers their places in a new group. With None there is none, and rank 0 must save."""
        for local, worker in enumerate(self._workers):
            if worker.is_ready and worker.line is not None and not worker.line.is_closing():
                worker.is_ready, worker.rank = False, worker.rank if first_rank is None else first_rank + local
                message = {"place": None if first_rank is None else {"rank": worker.rank, **place}, "restart": False}
                worker.line.write(json.dumps(message).encode() + b"\n")

    def dismiss(self) -> None:
        """The workers hold nothing that is needed, so they go at once."""
        if not self._outcome.done():
            self._is_dismissed = True
            self.end(RunStoppedError.by(self._signal) if self._signal else RestartError())

    async def verdict(self) -> RunFailedError | None:
        """The outcome as soon as it is known, which is before the workers have been stopped."""
        return await asyncio.shield(self._outcome)

    async def _await_outcome(self) -> RunFailedError | None:
        """A signal arrives as a cancellation with its number. The first is passed on; the second kills."""
        while True:
            try:
                return await self.verdict()
            except asyncio.CancelledError as cancellation:
                task = asyncio.current_task()
                if self._signal or not cancellation.args or task is None:
                    self._send_to_all(None)
                    raise
                task.uncancel()
                self._signal = cancellation.args[0]
            # On Windows a console has told every process, a notebook has told none, and no signal can be sent.
            if self._job.is_from_a_cell:
                for line in (worker.line for worker in self._workers):
                    if line is not None and not line.is_closing():
                        line.write(json.dumps({"interrupt": True}).encode() + b"\n")
            elif sys.platform != "win32":
                self._send_to_all(self._signal)
            if self._saves:
                say(launcher_client.SAVING_NOTICE)
            else:
                asyncio.get_running_loop().call_later(GRACE_SECONDS, self.end, RunStoppedError.by(self._signal))

    def _send_to_all(self, signal_number: int | None) -> None:
        """None kills."""
        for process in (worker.process for worker in self._workers):
            if process is not None and process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    process.kill() if signal_number is None else process.send_signal(signal_number)

    def end(self, failure: RunFailedError | None) -> None:
        """Settle the outcome, unless it is settled."""
        if failure is not None and self._signal and not isinstance(failure, RunStoppedError):
            failure = RunStoppedError(f"error: {failure}", failure.status)
        if not self._outcome.done():
            self._outcome.set_result(failure)
        self._has_run_or_ended.set()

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

    def _take_report(self, worker: _Worker, kind: str, text: str, status: int, culprit: int | None) -> None:
        if kind == launcher_client.LOG:
            return log.keep(text)
        log.debug(f"rank {worker.rank} reports: {kind}")
        loop = asyncio.get_running_loop()
        if kind == launcher_client.RUNNING:
            if not any(other.made_run for other in self._workers):
                loop.call_later(_LATE_SECONDS, self._name_latecomers)
            worker.made_run = True
            self._has_run_or_ended.set()
            self._check_progress()
        elif kind == launcher_client.ALONE:
            worker.made_run = True
        elif kind == launcher_client.SAVES:
            self._saves = True
        elif kind in _FOR_THE_POOL:
            self._on_report(kind, text, status)
        elif kind == launcher_client.READY:
            worker.is_ready = True
            self._admits = bool(status) if worker is self._workers[0] else self._admits
            if all(other.is_ready for other in self._workers):
                self._on_report(kind, text, self._admits)
        elif kind == launcher_client.RESTARTING:
            # Only rank 0 knows when the state is saved. A joiner's launcher hears of it from the host.
            worker.reported = worker.finished = True
            if worker.rank == 0:
                return self.end(RestartError())
            self._on_report(kind, text, status)
            if self._workers[0].rank == 0 and self._workers[0].finished:
                self._check_progress()
        elif kind == launcher_client.STOPPED:
            worker.reported = True
            # The others are stopping too, and may have clean-up of their own.
            delay = 0 if all(other.reported for other in self._workers) else _CAUSE_SECONDS / 2
            loop.call_later(delay, self.end, RunStoppedError(text, status))
        else:
            worker.reported = True
            loop.call_later(
                _CAUSE_SECONDS if kind == launcher_client.PEER_LOST else 0,
                self.end,
                RunFailedError(text, status, culprit),
            )

    def _name_latecomers(self) -> None:
        late = [str(worker.rank) for worker in self._workers if not worker.made_run]
        if late and not self._outcome.done():
            say(f"waiting for rank {', '.join(late)} to reach potluck.Run(). The run goes on.")

    async def _watch(self, worker: _Worker, process: asyncio.subprocess.Process) -> None:
        if self._frozen_after is not None and await stays_suspended(process, self._frozen_after):
            self._is_dismissed = True
            self.end(RunFailedError(f"rank {worker.rank} was suspended for {self._frozen_after:g} s."))
        status = await process.wait()
        log.debug(f"rank {worker.rank} exited with status {status}")
        # Its last report may still be on the way. A forked child can keep the line open, so do not wait for long.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(worker.hung_up.wait(), 0.3)
        if worker.reported:
            return
        if status and self._signal:
            self.end(RunStoppedError.by(self._signal))
            return
        if status:
            self.end(RunFailedError(describe_exit(worker.rank, status), status if status > 0 else 128 - status))
            return
        worker.finished = True
        self._check_progress()

    def _check_progress(self) -> None:
        absent = [worker.rank for worker in self._workers if worker.finished and not worker.made_run]
        script, info = self._job.script, self._infos[0]
        in_pool = info.spans_machines and info.pool_port is not None
        if absent and (in_pool or any(worker.made_run for worker in self._workers)):
            message = f"{script} ended on rank {absent[0]} without calling potluck.Run(), which every rank must call."
            self.end(RunFailedError(message))
        elif all(worker.finished for worker in self._workers) and not self._outcome.done():
            if absent and (info.world_size > 1 or info.command_line):
                say(f"{script} never called potluck.Run(), so Potluck divided no work and applied no settings.")
                if hint := self._job.hint():
                    say(hint)
            self.end(None)

    async def _stop_all(self) -> None:
        alive = [(w, w.process) for w in self._workers if w.process is not None and w.process.returncode is None]
        try:
            await asyncio.gather(*(stop(process, worker.reported, self._is_dismissed) for worker, process in alive))
        finally:
            for worker in self._workers:
                if worker.line is not None:
                    worker.line.close()
