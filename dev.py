"""Sets up a virtual environment in this checkout, on any OS, and runs something in it.

python dev.py demo [--pool]          in .venv-demo
python dev.py test [PYTEST ARGS]     in .venv-dev: all tests
python dev.py test --quick           those in tests/quick, for every edit
python dev.py test --gpu             the tests on real GPUs: in this Python if it has torch and pytest
python dev.py test --oldest          with the lowest version of each library that pyproject.toml allows
python dev.py test --colab           with the versions that Colab has
python dev.py test --newest          with the latest release of each library
python dev.py test --windows         on Linux, with Windows Python under Wine; --quick runs a short part
python dev.py lint                   in .venv-dev: ruff on everything, import-linter and mypy on src

The tests on XLA have a script of their own, tests/xla/run.sh.
"""

import hashlib
import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# Installed first and alone, so that no other requirement can bring in a different build.
TORCH = "torch==2.13.0"
COLAB = ["torch==2.11.*", "transformers==5.15.*", "accelerate==1.14.*", "keras==3.13.*"]


def call(*command: object) -> None:
    caches_bytecode = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    if status := subprocess.call([str(part) for part in command], cwd=ROOT, env=caches_bytecode):
        sys.exit(status)


def up_to_date(folder: Path, install, *inputs: object) -> None:
    """Call `install` unless it has filled this folder for the same requirements."""
    stamp = folder / "requirements.sha256"
    wanted = hashlib.sha256(f"{TORCH} {ROOT} {inputs}".encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not (stamp.is_file() and stamp.read_text() == wanted):
        print(f"Installing into {folder.name} ...", file=sys.stderr, flush=True)
        install()
        stamp.write_text(wanted)


def environment(name: str, install, *inputs: object) -> Path:
    """The environment's Python, which `install` gets too."""
    python = ROOT / name / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    up_to_date(ROOT / name, lambda: install(python), *inputs)
    return python


def pip_install(python: Path, *requirements: str) -> None:
    if not python.exists():
        call(sys.executable, "-m", "venv", python.parent.parent)
    # Most installed modules are never imported, and compiling them would double the time.
    call(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile", *requirements)


def demo_environment() -> Path:
    def install(python: Path) -> None:
        pip_install(python, TORCH)
        pip_install(python, TORCH, "--editable", ".")

    return environment(".venv-demo", install)


def dev_environment() -> Path:
    def install(python: Path) -> None:
        pip_install(python, TORCH, "uv")
        call(python, "-m", "uv", "pip", "install", "--quiet", "--python", python, TORCH, "--editable", ".[dev]")

    return environment(".venv-dev", install)


def floors() -> list[str]:
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    declared = [line for lines in (project["dependencies"], *extras) for line in lines]
    pins = {line.replace(">=", "==") for line in declared if re.fullmatch(r"[\w-]+>=[\d.]+", line)}
    # Later ones fail beside NumPy 1, and do not declare it.
    pins |= {"pyarrow<22", "tensorflow-cpu<2.20; platform_machine == 'x86_64' or platform_machine == 'AMD64'"}
    # On Windows, several ranks need torch 2.11.
    return sorted("torch==2.11" if os.name == "nt" and pin.startswith("torch==") else pin for pin in pins)


def test_versions(name: str, arguments: list[str]) -> None:
    """The quick tier, and the tests marked `versions`. uv finds or fetches the Python."""
    version, pins = {"oldest": ("3.11", floors()), "colab": ("3.13", COLAB), "newest": ("3.13", ["--upgrade"])}[name]

    def install(python: Path) -> None:
        uv = environment(".venv-tools", lambda tools: pip_install(tools, "uv")), "-m", "uv"
        call(*uv, "venv", "--quiet", "--clear", "--python", version, python.parent.parent)
        call(*uv, "pip", "install", "--quiet", "--python", python, *pins, "--editable", ".[test,triton]")

    python = environment(f".venv-{name}", install, version, pins)
    call(python, "-m", "pytest", "-q", "-n", test_workers(), "-m", "versions", *arguments)


def test_windows(arguments: list[str]) -> None:
    wine, python = runpy.run_path(str(ROOT / "tests/windows/wine.py")), dev_environment()
    folder, requirements = ROOT / ".venv-windows", [TORCH, "--requirements", ROOT / "pyproject.toml"]
    up_to_date(folder, lambda: wine["install"](folder, [python, "-m", "uv"], requirements))
    arguments = ["-m=not thorough" if argument == "--quick" else argument for argument in arguments]
    call(python, "-m", "pytest", "-q", "tests/windows", *arguments)


def test_workers() -> int:
    """Most tests start two or three processes of their own. More workers starve those that depend on timing."""
    return min(max((os.cpu_count() or 2) // 2, 2), 8)


def test_gpus(arguments: list[str]) -> None:
    """A build of torch that sees the GPU is often installed by hand, so this Python's comes first."""
    needs = ("torch", "pytest", "xdist", "pytest_timeout", "hypothesis", "typer", "websockets", "cryptography")
    python = sys.executable if all(map(importlib.util.find_spec, needs)) else dev_environment()
    if subprocess.call([python, "-c", "import sys, torch; sys.exit(not torch.accelerator.is_available())"]):
        sys.exit(f"The torch in {python} sees no GPU, so there is nothing to test. `potluck doctor` says why.")
    call(python, "-m", "pytest", "-q", "-n", test_workers(), "-m", "gpu", "tests/slow/hardware/test_gpu.py", *arguments)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Potluck needs Python 3.11 or later, and this is {sys.version.split()[0]}. Use a newer one.")
    task, *arguments = sys.argv[1:] or [""]
    if task == "demo":
        call(demo_environment(), "-m", "potluck", "demo", *arguments)
    elif task == "test" and "--gpu" in arguments:
        test_gpus([argument for argument in arguments if argument != "--gpu"])
    elif task == "test" and "--windows" in arguments:
        test_windows([argument for argument in arguments if argument != "--windows"])
    elif task == "test" and (flag := next((a for a in arguments if a in ("--oldest", "--colab", "--newest")), None)):
        test_versions(flag[2:], [argument for argument in arguments if argument != flag])
    elif task == "test":
        arguments = ["tests/quick" if argument == "--quick" else argument for argument in arguments]
        call(dev_environment(), "-m", "pytest", "-q", "-n", test_workers(), *arguments)
    elif task == "lint":
        python = dev_environment()
        call(python, "-m", "ruff", "check", ".")
        call(python, "-m", "ruff", "format", "--check", ".")
        call(python.with_name("lint-imports"))
        call(python, "-m", "mypy")
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
