"""The folder in which a pool's rank 0 leaves its last step. After a failure it may hold the only copy."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from potluck.config.checkpoint_files import MANIFEST
from potluck.utils.log import say


@contextlib.contextmanager
def snapshot_folder() -> Iterator[str]:
    folder = Path(tempfile.mkdtemp(prefix="potluck-"))
    try:
        yield str(folder)
    except BaseException:
        if not _keep(folder):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)


def _keep(folder: Path) -> bool:
    """Whether it holds a saved step. That is moved to the working folder, if it can be."""
    runs = [path.parent.parent for path in folder.glob(f"run*/[0-9]*/{MANIFEST}")]
    saved = runs or [path for path in folder.glob("loop*") if not path.suffix]
    if not saved:
        return False
    newest = max(saved, key=lambda path: path.stat().st_mtime)
    with contextlib.suppress(OSError):
        newest = Path(shutil.move(newest, time.strftime("potluck-saved-%Y%m%d-%H%M%S")))
        shutil.rmtree(folder, ignore_errors=True)
    how = "start the pool with it as --checkpoint-dir" if runs else "resume from it in the library's own way"
    say(f"the pool's last saved step is kept in {newest}. To go on, {how}.")
    return True
