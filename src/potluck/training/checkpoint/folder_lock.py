"""Keeps two runs on one machine from training into the same checkpoint folder."""

import contextlib
import functools
import hashlib
import os
import tempfile

import filelock

from potluck.utils.errors import PotluckError

#: A killed run's DataLoader workers hold its lock for up to 5 seconds.
_PATIENCE_SECONDS = 6


@functools.cache
def _lock_for(folder: str, pid: int) -> filelock.BaseFileLock:
    """One for each process. It lies outside the folder, which scripts expect to hold only checkpoints."""
    name = hashlib.sha256(os.fsencode(os.path.normcase(os.path.abspath(folder)))).hexdigest()[:32]
    return filelock.FileLock(os.path.join(tempfile.gettempdir(), f"potluck-{name}.lock"), thread_local=False)


def acquire(folder: str) -> None:
    try:
        # Another user's lock file cannot be opened, and must not stop this run.
        with contextlib.suppress(PermissionError):
            _lock_for(folder, os.getpid()).acquire(_PATIENCE_SECONDS)
    except filelock.Timeout:
        raise PotluckError(
            f"another run is training into {folder}, and the two would remove each other's checkpoints. "
            "Stop it, or give this one another checkpoint_dir."
        ) from None


def release(folder: str) -> None:
    _lock_for(folder, os.getpid()).release(force=True)
