"""`launch`, `host` and `join` as functions, for a notebook's cells. Workers are fresh processes, never forks."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from potluck.config import settings
from potluck.integrations import packed_function
from potluck.launcher import fetch, pooled
from potluck.launcher.failures import RunStoppedError, logging_failure
from potluck.launcher.fetched_program import fetch_program
from potluck.launcher.hosting import host_pool, plan_endpoint
from potluck.launcher.job import Job, plan_job
from potluck.launcher.join import PATIENCE, join_pool, read_invite
from potluck.launcher.local import run_locally
from potluck.utils.errors import PotluckError, SettingError
from potluck.utils.log import say

_T = TypeVar("_T")
_Function = Callable[..., Any]
_A_JOINERS_OWN = ("devices", "virtual", "precision", "memory", "speeds")


def launch(
    function: _Function, args: Sequence[Any] = (), *, cpu: bool = False, max_restarts: int = 0, **options: Any
) -> Any:
    """Call `function(*args)` on each of this machine's devices, and return rank 0's result.

    Args:
        function: it is copied to the workers, with the variables that it uses.
        args: its arguments.
        cpu: use the CPU even if there is an accelerator.
        max_restarts: how many times to start again after a failure.
        options: those of `potluck launch`, such as `virtual=2` and `precision="auto"`.

    Raises:
        PotluckError: an option is not allowed, the function or its result cannot be pickled, or a worker fails.
        KeyboardInterrupt: the run was interrupted.
    """
    with _workspace() as folder:
        job = _plan(packed_function.pack(function, args, folder / "code"), [], options, cpu, folder)
        _run(lambda: run_locally(job, max_restarts))
        return packed_function.unpack(folder / "result")


def host(
    function: _Function,
    args: Sequence[Any] = (),
    *,
    listen: str | None = None,
    relay: str | None = None,
    public_url: str | None = None,
    tunnel: bool = False,
    machines: int = 2,
    invite_file: str | os.PathLike[str] | None = None,
    share_files: bool = True,
    wait: float = 30,
    cpu: bool = False,
    **options: Any,
) -> Any:
    """Print an invite, call `function(*args)` on a pool of machines, and return rank 0's result.

    Args:
        function: it is copied to the workers, with the variables that it uses.
        args: its arguments.
        listen: `ADDR:PORT` at which to take connections. Without `relay` and `tunnel`, all addresses by default.
        relay: the URL of a relay that all machines can reach.
        public_url: what joiners dial, if that is not `listen`.
        tunnel: get a public address from cloudflared.
        machines: training begins when so many are in, this one included.
        invite_file: a file to write the invite to. A host that starts again with it keeps the same invite.
        share_files: let whoever has the invite fetch the function, its arguments and its variables.
        wait: seconds to wait for the relay.
        cpu: use the CPU even if there is an accelerator.
        options: the other options of `potluck host`.

    Raises:
        PotluckError: an option is not allowed, the function or its result cannot be pickled, or the pool fails.
        KeyboardInterrupt: the run was interrupted.
    """
    endpoint = plan_endpoint(
        listen, relay, public_url, tunnel, None if invite_file is None else Path(invite_file), wait
    )
    settings.whole_number("machines", machines)
    if "link" in options:
        raise SettingError("link stands in for a network between virtual devices. Use it with potluck.launch.")
    with _workspace() as folder:
        job = _plan(packed_function.pack(function, args, folder / "code"), [], options, cpu, folder)
        _run(lambda: host_pool(job, endpoint, machines, share_files))
        return packed_function.unpack(folder / "result")


def join(
    invite: str | os.PathLike[str],
    function: _Function | None = None,
    args: Sequence[Any] = (),
    *,
    yes: bool = False,
    install: bool = False,
    wait: float | None = None,
    cpu: bool = False,
    **options: Any,
) -> Any:
    """Add this machine to a pool, and return its first rank's result.

    Args:
        invite: what the host printed, or a file that holds it.
        function: your own copy of the host's function. Without it, the host's code is fetched and run.
        args: the arguments of `function`.
        yes: fetch the host's code without asking.
        install: install the host's versions of packages in a separate environment, without asking.
        wait: seconds to wait for the relay or the host. By default 60, and 3,600 for a host that has been there.
        cpu: use the CPU even if there is an accelerator.
        options: `devices`, `virtual`, `precision`, `memory` and `speeds`.

    Raises:
        PotluckError: the host cannot be reached or turns this machine away, you do not agree, or the pool fails.
        KeyboardInterrupt: the run was interrupted.
    """
    decoded = read_invite(os.fspath(invite))
    for key in settings.checked(options).keys() - _A_JOINERS_OWN:
        raise SettingError(f"{key} is the host's to choose. A joiner may set {', '.join(_A_JOINERS_OWN)} and cpu.")
    pooled.mention_notebook_terms()
    with _workspace() as folder:
        if function is None:
            own_copy = "Or bring your own copy: potluck.join(invite, function)"
            ask = functools.partial(fetch.ask_consent, without_a_terminal="Add yes=True.", own_copy=own_copy)
            patience = PATIENCE if wait is None else wait
            fetched = fetch_program(_run, decoded, patience, None if yes else ask, install, "install=True")
            job = fetched.place(_plan(fetched.script, fetched.arguments, options, cpu, folder))
        else:
            job = _plan(packed_function.pack(function, args, folder / "code"), [], options, cpu, folder)
        _run(lambda: join_pool(job, decoded, wait))
        return packed_function.unpack(folder / "result")


@contextlib.contextmanager
def _workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="potluck-", ignore_cleanup_errors=True) as folder:
        Path(folder, "code").mkdir()
        yield Path(folder)


def _plan(script: str, arguments: list[str], options: Mapping[str, Any], cpu: bool, folder: Path) -> Job:
    # So that a mistake is named as it was written, not as a flag.
    settings.checked(options)
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    environment = {packed_function.RESULT: str(folder / "result"), packed_function.PATHS: paths}
    return dataclasses.replace(plan_job(script, arguments, options, cpu, environment), is_from_a_cell=True)


def _run(work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
    """On a thread, since a kernel's own event loop is running. An interrupt acts as Ctrl-C does on the command."""
    outcome: Future[_T] = Future()
    interrupts = 0

    async def heed_interrupts() -> _T:
        task, heard = asyncio.ensure_future(work()), 0
        while not task.done():
            await asyncio.wait([task], timeout=0.05)
            if heard < interrupts:
                heard += 1
                task.cancel(signal.SIGINT)
        return task.result()

    def serve() -> None:
        # On Windows, Jupyter's default loop cannot start processes.
        new_loop = getattr(asyncio, "ProactorEventLoop", None)
        try:
            with logging_failure(), asyncio.Runner(loop_factory=new_loop) as runner:
                result = runner.run(heed_interrupts())
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    # The context tells a kernel which cell the output belongs to.
    threading.Thread(target=contextvars.copy_context().run, args=(serve,), name="potluck-launcher").start()
    while not outcome.done():
        try:
            with contextlib.suppress(TimeoutError):
                outcome.exception(0.1)
        except KeyboardInterrupt:
            interrupts += 1
    error = outcome.exception()
    if isinstance(error, RunStoppedError | asyncio.CancelledError):
        say(str(error) if isinstance(error, RunStoppedError) else "interrupted.")
        raise KeyboardInterrupt from None
    if isinstance(error, PotluckError):
        # The launcher's own frames say nothing about the cause.
        raise error.with_traceback(None)
    return outcome.result()
