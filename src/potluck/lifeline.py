"""A worker's line to its launcher. Reports go up it, and the worker exits when it breaks."""

import contextlib
import json
import os
import socket
import threading

import psutil

VARIABLE = "POTLUCK_LIFELINE"
#: What a worker can report: it has made a Run, and that Run will save when it gets a signal.
RUNNING, SAVES = "running", "saves"
#: From rank 0 of a pool: training has begun, with the text RESUMABLE if it could resume; a machine only slows it.
TRAINING, RESUMABLE, DRAG = "training", "resumable", "drag"
#: How it can end: it failed; it failed only because another rank did; it was asked to stop.
FAILED, BEREFT, STOPPED = "failed", "bereft", "stopped"
SAVING_NOTICE = "saving at the next step, then stopping. Press Ctrl-C again to stop at once."

_line: socket.socket | None = None


def hold() -> None:
    global _line
    port, token = os.environ.pop(VARIABLE).split(":")
    _line = socket.create_connection(("127.0.0.1", int(port)))
    _line.sendall(f"{token}\n".encode())
    threading.Thread(target=_exit_when_broken, args=(_line,), name="potluck-lifeline", daemon=True).start()


def is_held() -> bool:
    return _line is not None


def tell(kind: str, text: str = "", status: int = 1) -> None:
    """Does nothing in a process that no launcher started."""
    if _line is not None:
        with contextlib.suppress(OSError):
            _line.sendall(json.dumps([kind, text[-100_000:], status]).encode() + b"\n")


def _exit_when_broken(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.recv(1)
    # Such as DataLoader workers, which would take seconds to notice.
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process().children(recursive=True):
            child.kill()
    os._exit(1)
