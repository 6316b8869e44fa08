"""Starts real `potluck` processes, and makes sure that none outlives its test."""

import contextlib
import copy
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from fork_client import FOLDER, LIBRARIES
from fork_server import PRELOADED

from support import fake_device

TESTS = Path(__file__).parent.parent
EXAMPLES = TESTS.parent / "examples"


posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
needs_fake_device = pytest.mark.skipif(not fake_device.IS_POSSIBLE, reason="the fake device needs a later torch")


def environment(hides_gpus=True):
    paths = os.pathsep.join(map(str, [TESTS, TESTS / "support" / "startup", TESTS.parent / "src"]))
    # Idle OpenMP threads spin, which starves the other tests' processes.
    own = {"PYTHONPATH": paths, "PYTHONUTF8": "1", "PYTHONDONTWRITEBYTECODE": "", "OMP_WAIT_POLICY": "PASSIVE"}
    return {**os.environ, **own, **({"CUDA_VISIBLE_DEVICES": "-1"} if hides_gpus else {})}


@contextlib.contextmanager
def fork_servers():
    """The folder of their sockets. Each server imports its libraries only when it is first needed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        for libraries, parity in itertools.product(PRELOADED, (0, 1)):
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(f"{folder}/{libraries}-{parity}")
                listener.listen()
                code = f"import fork_server; exec(*fork_server.serve({listener.fileno()}, {libraries!r}))"
                streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "pass_fds": [listener.fileno()]}
                command = [sys.executable, "-P", "-c", code]
                servers.enter_context(subprocess.Popen(command, env=environment(), start_new_session=True, **streams))
        yield folder


class Process:
    def __init__(self, command, cwd, env, hides_gpus=True):
        self._logs = [tempfile.NamedTemporaryFile(dir=cwd, prefix=".log-", delete=False) for _ in range(2)]  # noqa: SIM115
        self.popen = self._open(list(map(str, command)), cwd, {**environment(hides_gpus), **(env or {})})
        for log in self._logs:
            log.close()

    def _open(self, command, cwd, env):
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._logs[0], "stderr": self._logs[1]}
        return subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **streams)

    def _read(self, log):
        return Path(log.name).read_text(encoding="utf-8")

    @property
    def out(self):
        """Without what torch 2.9's Gloo prints as it connects."""
        return re.sub(r"\[Gloo\] Rank .*\n", "", self._read(self._logs[0]))

    @property
    def err(self):
        return self._read(self._logs[1])

    def wait_for(self, text, times=1):
        wait_until(lambda: (self.out + self.err).count(text) >= times or self.popen.poll() is not None)
        assert (self.out + self.err).count(text) >= times, self.err
        return self

    def press_ctrl_c(self):
        """As a terminal does: to the whole process group."""
        os.killpg(self.popen.pid, signal.SIGINT)

    def succeeds(self):
        assert self.popen.wait(280) == 0, self.err
        return self

    def fails(self):
        assert self.popen.wait(120) != 0, self.out + self.err
        return self

    def error(self):
        """Its one error message, which must be a single line with no traceback before it."""
        lines = self.fails().err.splitlines()
        assert "Traceback" not in self.err, self.err
        assert [line for line in lines if line.startswith("potluck: error: ")] == lines[-1:] != [], self.err
        return lines[-1]

    def kill(self):
        if self.popen.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self.popen.pid).children(recursive=True):
                    child.kill()
            self.popen.kill()
            self.popen.wait()


class Shell:
    def __init__(self, folder, on_the_cpu=True):
        """Most results are compared with the CPU's, so by default a developer's GPU is hidden."""
        self.folder = folder
        self._device = ["--cpu"] * on_the_cpu
        #: Variables for the processes started from now on.
        self.env = {}
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()

    def starts_fresh(self):
        """For tests of starting and ending themselves: no process is a fork of a server."""
        self.env[FOLDER] = ""
        return self

    def preloads(self, libraries):
        self.env[LIBRARIES] = libraries
        return self

    def elsewhere(self, name):
        """Another machine: it has a folder of its own, and its processes end with this shell's."""
        other = copy.copy(self)
        other.folder = self.folder / name
        other.folder.mkdir(exist_ok=True)
        return other

    def python(self, *arguments, env=None, prefix=()):
        command = [*prefix, sys.executable, *arguments]
        self._started.append(Process(command, self.folder, self.env | (env or {}), hides_gpus=bool(self._device)))
        return self._started[-1]

    def potluck(self, *arguments, **options):
        return self.python("-m", "potluck", *arguments, **options)

    def script(self, source, name="script.py"):
        (self.folder / name).write_text(textwrap.dedent(source), encoding="utf-8")
        return name

    def relay(self, port=0):
        return self.potluck("relay", "--listen", f"127.0.0.1:{port}").wait_for("\n").out.split()[-1]

    def host(self, *arguments):
        """The host, on loopback, and its invite."""
        where = [] if {"--relay", "--listen"} & set(arguments) else ["--listen", "127.0.0.1:0"]
        host = self.potluck("host", *self._device, *where, *arguments, env={"OMP_NUM_THREADS": "1"})
        return host, host.wait_for("potluck join ").out.split()[2]

    def join(self, invite, *arguments):
        return self.potluck("join", invite, *self._device, *arguments, env={"OMP_NUM_THREADS": "1"})


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
