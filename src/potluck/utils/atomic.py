"""Writes a file or a folder so that a killed process leaves the old one or the new one, never a part of either."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_WINDOWS_PATIENCE_SECONDS = 30


@contextlib.contextmanager
def draft(path: Path) -> Iterator[Path]:
    """A place to write in, which is removed unless it was published. It must be on the target's file system."""
    _remove(path)
    try:
        yield path
    finally:
        _remove(path)


def publish(draft: Path, target: Path, replaces_folder: bool = False) -> None:
    """Flush a finished file or folder to the disk, and rename it."""
    for path in (*draft.rglob("*"), draft):
        _when_free(flush, path)
    if replaces_folder:
        shutil.rmtree(target, ignore_errors=True)
    _when_free(draft.rename if draft.is_dir() else draft.replace, target)
    flush(target.parent)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `target` if the block ends without an error."""
    with draft(target.with_name(f".{target.name}.{os.getpid()}")) as path:
        yield path
        publish(path, target)


def flush(path: Path) -> None:
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    # Windows and some network file systems cannot flush a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _when_free(operation: Callable[[Path], object], path: Path) -> None:
    """Windows refuses while any program has a file open, and virus scanners and cloud drives open each new one."""
    deadline = time.monotonic() + (_WINDOWS_PATIENCE_SECONDS if sys.platform == "win32" else 0)
    while True:
        try:
            operation(path)
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.1)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
