"""A shell whose Python is Windows', under Wine. Each command has a console of its own, as a terminal window does."""

import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from support.processes import TESTS, Process, Shell
from windows import wine

HOME = TESTS.parent / ".venv-windows"
PYTHON = HOME / "python" / "python.exe"


def as_windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


class WindowsProcess(Process):
    def _open(self, command, cwd, env):
        """Python cannot start under Wine if a standard stream is a plain file."""
        self._keyboard, console = os.openpty()
        streams = {"stdin": console, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        popen = subprocess.Popen(["setsid", "--ctty", *command], cwd=cwd, env=env, **streams)
        os.close(console)
        pairs = zip((popen.stdout, popen.stderr), self._logs, strict=True)
        self._pumps = [threading.Thread(target=_pump, args=(pipe, log.name), daemon=True) for pipe, log in pairs]
        for pump in self._pumps:
            pump.start()
        return popen

    def _read(self, log):
        if self.popen.poll() is not None:
            for pump in self._pumps:
                pump.join(2)
        # The code page of a Western Windows, which Python uses for a pipe.
        return Path(log.name).read_text(encoding="cp1252")

    def press_ctrl_c(self):
        os.write(self._keyboard, b"\x03")


def _pump(pipe, path):
    with pipe, open(path, "ab", buffering=0) as log:
        shutil.copyfileobj(pipe.raw, log)


class WindowsShell(Shell):
    def run(self, *command, env=None):
        paths = ";".join(map(as_windows_path, [TESTS.parent / "src"]))
        own = {**wine.variables(HOME), "PYTHONPATH": paths, "PYTHONUTF8": "0", "LC_ALL": "C.UTF-8"}
        self._started.append(WindowsProcess(["wine", *command], self.folder, own | self.env | (env or {})))
        return self._started[-1]

    def python(self, *arguments, env=None):
        return self.run(PYTHON, *arguments, env=env)


@pytest.fixture(scope="session")
def wine_server():
    """Started apart, so that it holds no test's pipes. It takes every Windows process with it."""
    if not PYTHON.exists():
        pytest.skip("run these with `python dev.py test --windows`")
    quietly = {"env": os.environ | wine.variables(HOME), "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(["wineserver", "--persistent"], **quietly)
    subprocess.run(["wine", "wineboot"], **quietly)
    yield
    subprocess.run(["wineserver", "--kill"], **quietly)


@pytest.fixture
def windows(wine_server, tmp_path):
    (folder := tmp_path / "Zoë's PC").mkdir()
    with WindowsShell(folder) as shell:
        yield shell
