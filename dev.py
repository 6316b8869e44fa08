"""Sets up a virtual environment in this checkout, on any OS, and runs something in it.

python dev.py demo [--pool]          in .venv-demo
python dev.py test [PYTEST ARGS]     in .venv-dev: all tests
python dev.py test --quick           those in tests/quick, for every edit
python dev.py test --gpu             the tests on real GPUs: in this Python if it has torch and pytest
python dev.py lint                   in .venv-dev: ruff on everything, import-linter and mypy on src

The tests on XLA have a script of their own, tests/xla/run.sh.
"""

import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# Installed first and alone, so that no other requirement can bring in a different build.
TORCH = "torch==2.13.0"


def call(*command: object) -> None:
    caches_bytecode = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    if status := subprocess.call([str(part) for part in command], cwd=ROOT, env=caches_bytecode):
        sys.exit(status)


def environment(name: str, requirement: str) -> Path:
    """The environment's Python. It is installed again only when the requirements change."""
    folder = ROOT / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = folder / "requirements.sha256"
    wanted = hashlib.sha256(f"{TORCH} {ROOT}".encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not (python.exists() and stamp.is_file() and stamp.read_text() == wanted):
        print(f"Installing PyTorch and Potluck into {name} ...", file=sys.stderr, flush=True)
        call(sys.executable, "-m", "venv", folder)
        # Most installed modules are never imported, and compiling them would double the time.
        install = python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"
        call(*install, TORCH)
        call(*install, TORCH, "--editable", requirement)
        stamp.write_text(wanted)
    return python


def test_workers() -> int:
    """Most tests start two or three processes of their own. More workers starve those that depend on timing."""
    return min(max((os.cpu_count() or 2) // 2, 2), 8)


def test_gpus(arguments: list[str]) -> None:
    """A build of torch that sees the GPU is often installed by hand, so this Python's comes first."""
    needs = ("torch", "pytest", "xdist", "pytest_timeout", "hypothesis", "typer", "websockets", "cryptography")
    python = sys.executable if all(map(importlib.util.find_spec, needs)) else environment(".venv-dev", ".[dev]")
    if subprocess.call([python, "-c", "import sys, torch; sys.exit(not torch.accelerator.is_available())"]):
        sys.exit(f"The torch in {python} sees no GPU, so there is nothing to test. `potluck doctor` says why.")
    call(python, "-m", "pytest", "-q", "-n", test_workers(), "-m", "gpu", "tests/slow/hardware/test_gpu.py", *arguments)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Potluck needs Python 3.11 or later, and this is {sys.version.split()[0]}. Use a newer one.")
    task, *arguments = sys.argv[1:] or [""]
    if task == "demo":
        call(environment(".venv-demo", "."), "-m", "potluck", "demo", *arguments)
    elif task == "test" and "--gpu" in arguments:
        test_gpus([argument for argument in arguments if argument != "--gpu"])
    elif task == "test":
        arguments = ["tests/quick" if argument == "--quick" else argument for argument in arguments]
        call(environment(".venv-dev", ".[dev]"), "-m", "pytest", "-q", "-n", test_workers(), *arguments)
    elif task == "lint":
        python = environment(".venv-dev", ".[dev]")
        call(python, "-m", "ruff", "check", ".")
        call(python, "-m", "ruff", "format", "--check", ".")
        call(python.with_name("lint-imports"))
        call(python, "-m", "mypy")
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
