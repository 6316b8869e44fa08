"""The standard library's private names."""

import multiprocessing
import runpy


def is_importing_for_spawn() -> bool:
    """Whether this process was just spawned by `multiprocessing`, and is importing its parent's script."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def run_module_as_main(name: str) -> None:
    """What `python -m` itself calls."""
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]
