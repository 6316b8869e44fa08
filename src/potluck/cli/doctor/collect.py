"""Collects a machine's facts. Each framework is probed in a process of its own, which may crash or hang."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from potluck.hardware.diagnosis import probe
from potluck.hardware.diagnosis.system import system_facts
from potluck.utils import network
from potluck.utils.errors import PotluckError
from potluck.utils.log import say

_QUIET_SECONDS = 8
#: Each is probed for a script only if that imports one of these names.
_OTHER_FRAMEWORKS = {
    "tensorflow": ("tensorflow", "keras", "tf_keras"),
    "jax": ("jax", "flax", "keras"),
    "torch_xla": ("torch_xla", "potluck"),
    "bitsandbytes": ("bitsandbytes", "peft", "trl"),
}
#: These keep a probe from writing caches, and from claiming a GPU's whole memory.
_GENTLY = {
    **{"PYTHONDONTWRITEBYTECODE": "1", "CUDA_CACHE_DISABLE": "1", "MIOPEN_DISABLE_CACHE": "1"},
    **{"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
}


def collect(python: str | None, patience: float, imports: set[str] | None = None) -> dict[str, Any]:
    """`patience`: the seconds that any one step of a probe may take. `imports`: a script's, if there is one."""
    others = [name for name, users in _OTHER_FRAMEWORKS.items() if imports is None or imports.intersection(users)]
    executable = _find_python(python)
    with tempfile.TemporaryDirectory(prefix="potluck-doctor-", ignore_cleanup_errors=True) as folder:
        jobs = {name: [name] for name in ("python", "torch", *others)}
        jobs |= {f"rank {rank}": ["all_reduce", rank, os.path.join(folder, "store")] for rank in "01"}
        jobs |= {"trainer": ["training_arguments"]} if imports is not None else {}
        with contextlib.ExitStack() as running:
            probes = {
                name: running.enter_context(_Probe(executable, Path(folder), name, job)) for name, job in jobs.items()
            }
            facts = system_facts()
            while [each for each in probes.values() if each.is_running(patience)]:
                time.sleep(0.05)
    if "python" not in probes["python"].known:
        if probes["python"].known.get("failure") == "hang":
            raise PotluckError(f"{executable} did not start in {patience:g} s. Pass a longer --timeout.")
        reason = probes["python"].last_words
        raise PotluckError(f"{executable} did not run as Python 3.8 or later ({reason}). Give --python such a one.")
    return facts | _assembled(probes, facts)


def _assembled(probes: dict[str, "_Probe"], system: dict[str, Any]) -> dict[str, Any]:
    facts = dict(probes["python"].known)
    for name in ("torch", *_OTHER_FRAMEWORKS):
        if name in probes and probes[name].known.pop("installed", False):
            facts[name] = probes[name].known
    if "gpus" in facts.get("tensorflow", {}):
        facts["tensorflow_gpus"] = facts["tensorflow"].pop("gpus")
    if "trainer" in probes and "names" in probes["trainer"].known:
        facts["training_arguments"] = probes["trainer"].known["names"]
    torch = facts.get("torch")
    if torch is None:
        return facts
    torch.setdefault("version", facts["packages"].get("torch"))
    # nvidia-smi lists hidden cards too, but torch knows more of those that it sees.
    if (seen := torch.pop("devices", [])) and len(seen) >= len(system["gpus"]):
        facts["gpus"] = seen
    facts["checks"] = probes["torch"].checks
    if "error" not in torch:
        sums = sorted(probes["rank 0"].checks + probes["rank 1"].checks, key=lambda check: "error" in check)
        facts["checks"] += {check["device"]: check for check in sums}.values()
    return facts


class _Probe:
    def __init__(self, python: str, folder: Path, name: str, job: list[str]) -> None:
        self.known: dict[str, Any] = {}
        self.checks: list[dict[str, Any]] = []
        self.last_words = "no output"
        self._name, self._news, self._log = name, folder / f"{name}.jsonl", folder / f"{name}.log"
        self._news.touch()
        self._read, self._doing, self._since = 0, "starting Python", time.monotonic()
        self._is_over = self._has_spoken = False
        environment = {**os.environ, **_GENTLY, "KERAS_HOME": str(folder)}
        if loopback := network.interface_with("127.0.0.1"):
            environment[network.GLOO_INTERFACE] = loopback
        command = [python, probe.__file__, str(self._news), *job]
        with self._log.open("wb") as log:
            try:
                self._process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
            except OSError as error:
                raise PotluckError(f"cannot run {python}: {error.strerror}. Give --python an interpreter.") from None

    def __enter__(self) -> "_Probe":
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()

    def is_running(self, patience: float) -> bool:
        if self._is_over:
            return False
        status = self._process.poll()
        self._take_news()
        quiet = time.monotonic() - self._since
        if status is not None and self._doing is not None:
            lines = self._log.read_text(errors="replace").strip().splitlines()
            self.last_words = lines[-1][:300] if lines else self.last_words
            self._fail("crash", f"the process died with {_explain(status)}" + f" ({self.last_words})" * bool(lines))
        elif status is None and quiet > patience:
            self._kill()
            self._fail("hang", f"no answer in {patience:g} s")
        elif quiet > _QUIET_SECONDS and not self._has_spoken and not self._name.startswith("rank"):
            self._has_spoken = True
            say(f"still waiting for {self._name}, for up to {patience:g} s ...")
        self._is_over = self._is_over or status is not None
        return not self._is_over

    def _take_news(self) -> None:
        raw = self._news.read_bytes()[self._read :]
        for line in raw.split(b"\n")[:-1]:
            news = json.loads(line)
            self._read, self._since = self._read + len(line) + 1, time.monotonic()
            self._doing = news.pop("doing", self._doing)
            self.checks += [news.pop("check")] if "check" in news else []
            self.known |= news

    def _fail(self, how: str, what: str) -> None:
        self._is_over = True
        if isinstance(self._doing, dict):
            self.checks.append({**self._doing, "failure": how, "error": what})
        else:
            self.known |= {"failure": how, "error": f"{self._doing}: {what}"}

    def _kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            for process in [*self._process.children(recursive=True), self._process]:
                process.kill()
            # A process that is stuck in a driver cannot even be killed.
            self._process.wait(1)


def _explain(status: int) -> str:
    if status < 0 and -status in set(signal.Signals):
        return signal.Signals(-status).name
    return f"status {status:#x}" if status > 255 else f"status {status}"


def _find_python(given: str | None) -> str:
    """An environment's folder will do too. Links are not resolved, since that would leave the environment."""
    if given is None:
        return sys.executable
    path = Path(given).expanduser()
    inside = (path / name for name in ("bin/python", "Scripts/python.exe", "python.exe"))
    found = next((str(each) for each in inside if each.is_file()), None) or shutil.which(path) or shutil.which(given)
    if found is None:
        raise PotluckError(f"--python {given} is no interpreter and no environment's folder. Check the path.")
    return os.path.abspath(found)
