"""A worker's line to its launcher. Reports go up it, and the worker exits when it breaks."""

import contextlib
import json
import os
import socket
import threading

VARIABLE = "POTLUCK_LIFELINE"
#: What a worker can report: it has made a Run; it failed; it failed only because another rank did.
RUNNING, FAILED, BEREFT = "running", "failed", "bereft"

_line: socket.socket | None = None


def hold() -> None:
    global _line
    port, token = os.environ.pop(VARIABLE).split(":")
    _line = socket.create_connection(("127.0.0.1", int(port)))
    _line.sendall(f"{token}\n".encode())
    threading.Thread(target=_exit_when_broken, args=(_line,), name="potluck-lifeline", daemon=True).start()


def tell(kind: str, text: str = "", status: int = 1) -> None:
    """Does nothing in a process that no launcher started."""
    if _line is not None:
        with contextlib.suppress(OSError):
            _line.sendall(json.dumps([kind, text[-100_000:], status]).encode() + b"\n")


def _exit_when_broken(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.recv(1)
    os._exit(1)
