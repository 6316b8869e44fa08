"""What each worker process runs: the user's script as `__main__`, with failures sent to the launcher."""

import contextlib
import functools
import io
import math
import os
import pkgutil
import signal
import sys
import time
import traceback
from types import ModuleType

from potluck.config.process_info import find_process_info
from potluck.distributed import launcher_client
from potluck.distributed.stop_signal import Interrupted, Stopped
from potluck.launcher.after_import import AfterImport
from potluck.utils import log
from potluck.utils.compat import python_compat
from potluck.utils.crash import advice_on, record_crash
from potluck.utils.errors import PeerLostError, PoolEndedError, PotluckError, RankMismatchError

#: Names a function to call before the script, as `module:function`.
PROLOGUE = "POTLUCK_PROLOGUE"


def main() -> None:
    launcher_client.connect()
    log.keep = functools.partial(launcher_client.report, launcher_client.LOG)
    log.prefix = f"rank {os.environ['RANK']}: "
    log.set_verbose(bool(os.environ.pop(launcher_client.VERBOSE, "")))
    owner = os.getpid()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Whole lines, so that the ranks' output does not mix and none is lost when a worker is stopped.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    del sys.argv[0]
    _take_ctrl_c_once()
    try:
        AfterImport("accelerate.state", "potluck.integrations.accelerate.stock:patch_state")
        AfterImport("transformers.modeling_utils", "potluck.integrations.transformers.loading:patch_loading")
        AfterImport("transformers.trainer", "potluck.integrations.transformers.step_in:patch_trainer")
        if find_process_info().pool_port is not None:
            AfterImport("torch", "potluck.integrations.torchrun:patch_torch")
        if prologue := os.environ.pop(PROLOGUE, None):
            pkgutil.resolve_name(prologue)()
        try:
            _run_module() if sys.argv[0] == "-m" else _run_script(os.path.abspath(sys.argv[0]))
        except Exception as error:
            if os.getpid() == owner and (isinstance(error, PoolEndedError) or launcher_client.may_lack_results):
                (launcher_client.on_peer_lost or launcher_client.exit_to_restart)()
            raise
    except launcher_client.RestartRequested as error:
        record_crash(error)
    except BaseException as error:
        if os.getpid() != owner or (isinstance(error, SystemExit) and error.code in (0, None)):
            raise
        kind, text, status = _describe(error)
        # Before the report, on which the launcher stops all workers. A failure here must not hide the script's.
        with contextlib.suppress(Exception):
            if launcher_client.on_failure is not None:
                launcher_client.on_failure()
        launcher_client.report(kind, text, status, error.rank if isinstance(error, RankMismatchError) else None)
        # As after an uncaught exception, so that exit handlers do not wait for the other ranks.
        record_crash(error)
        sys.exit(status)


def _take_ctrl_c_once() -> None:
    """It comes from the terminal and from the launcher, and the second must not break into the script's clean-up."""
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > 1:
            last = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)


def _run_script(path: str) -> None:
    # Not runpy: it takes `__main__` away again, and threads and exit handlers still need it.
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = path
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    with open(path, "rb") as file:
        source = file.read()
    exec(compile(source, path, "exec", dont_inherit=True), vars(script))


def _run_module() -> None:
    name = sys.argv.pop(1)
    sys.modules["__main__"] = ModuleType("__main__")
    sys.path.insert(0, os.getcwd())
    python_compat.run_module_as_main(name)


def _describe(error: BaseException) -> tuple[str, str, int]:
    rank = f"rank {os.environ['RANK']}"
    if isinstance(error, KeyboardInterrupt):
        return (
            launcher_client.STOPPED,
            str(error) if isinstance(error, Interrupted) else "interrupted.",
            128 + signal.SIGINT,
        )
    if isinstance(error, Stopped):
        return launcher_client.STOPPED, error.message, error.args[0]
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return launcher_client.FAILED, f"{rank} exited with status {error.code}.", error.code % 256 or 1
        return launcher_client.FAILED, str(error.code), 1
    if isinstance(error, PotluckError):
        return launcher_client.PEER_LOST if isinstance(error, PeerLostError) else launcher_client.FAILED, str(error), 1
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    advice = advice_on(error)
    return launcher_client.FAILED, f"{rank} failed:\n{trace}{f'potluck: {advice}' if advice else ''}".rstrip(), 1
