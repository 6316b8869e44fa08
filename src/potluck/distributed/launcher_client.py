"""A worker's connection to its launcher. It carries the worker's reports, and the worker exits when it breaks."""

import _thread
import contextlib
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import psutil

from potluck.utils.log import say

VARIABLE = "POTLUCK_LAUNCHER"
#: Set for a worker whose launcher is verbose.
VERBOSE = "POTLUCK_VERBOSE"
#: A line for the log that a failed run leaves.
LOG = "log"
#: What a worker can report: it has made a Run, and that Run will save when it gets a signal.
RUNNING, SAVES = "running", "saves"
#: One process drives all the devices, so the others are not needed.
ALONE = "alone"
#: From rank 0 of a pool: training has begun, with the text RESUMABLE or why it is not; a machine only slows it.
TRAINING, RESUMABLE, STRAGGLER = "training", "resumable", "straggler"
#: From rank 0 of a pool: it has long waited for a rank; and whether members can change without a restart, which is
#: so if the text holds what a latecomer needs to load its script.
AWAITED, WELCOME = "awaited", "welcome"
#: It has left its group, or has loaded its script, and waits for a place in the next. Rank 0's status says whether
#: newcomers can come in at this point.
READY = "ready"
#: The start of a topic on which the launcher tells rank 0 how to reach a machine that is loading.
SIDE_LINE = "side line"
#: How it can end: it failed; it failed only because another rank did; it was asked to stop; its pool starts again.
FAILED, PEER_LOST, STOPPED, RESTARTING = "failed", "peer lost", "stopped", "restarting"
SAVING_NOTICE = "saving at the next step, then stopping. Press Ctrl-C again to stop at once."

#: The latest that the launcher has said, by topic.
messages: dict[str, Any] = {}
#: In a pool, what to do when one of torch's own collectives finds a rank gone.
on_peer_lost: Callable[[], None] | None = None
#: Whether a failure of the script may just come from a lost machine's missing results.
may_lack_results = False
#: Called when the script ends with an exception, or is interrupted.
on_failure: Callable[[], None] | None = None
_connection: socket.socket | None = None


class RestartRequested(BaseException):
    """Ends the script so that it can start again. It is no `Exception`, which a loop might catch and skip."""


def connect() -> None:
    global _connection
    port, token = os.environ.pop(VARIABLE).split(":")
    _connection = socket.create_connection(("127.0.0.1", int(port)))
    _connection.sendall(f"{token}\n".encode())
    threading.Thread(target=_exit_when_broken, args=(_connection,), name="potluck-launcher", daemon=True).start()


def is_connected() -> bool:
    return _connection is not None


def report(kind: str, text: str = "", status: int = 1, culprit: int | None = None) -> None:
    """Does nothing in a process that no launcher started. `culprit` is the rank that caused a failure, if known."""
    if _connection is not None:
        with contextlib.suppress(OSError):
            _connection.sendall(json.dumps([kind, text[-100_000:], status, culprit]).encode() + b"\n")


def wait_for(topic: str) -> Any:
    """The launcher's next message on it."""
    # Polled, since on Windows Ctrl-C does not end a wait for a lock.
    while topic not in messages:
        time.sleep(0.002)
    return messages.pop(topic)


def exit_to_restart() -> NoReturn:
    sys.stdout.flush()
    report(RESTARTING)
    raise RestartRequested


def _exit_when_broken(connection: socket.socket) -> None:
    with contextlib.suppress(OSError, ValueError):
        # Unbuffered: a buffer's lock, held by this thread, would hang a forked child and the interpreter's exit.
        pending = b""
        while data := connection.recv(1 << 16):
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                messages.update(json.loads(line))
                if "say" in messages:
                    say(messages.pop("say"))
                if messages.pop("interrupt", False):
                    _thread.interrupt_main()
    # Such as DataLoader workers, which would take seconds to notice.
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process().children(recursive=True):
            child.kill()
    os._exit(1)
