"""Lets every rank read a file or folder that only rank 0's machine has."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from potluck.distributed.pool.paths import is_portable
from potluck.integrations.process import ProcessContext
from potluck.utils.errors import PotluckError
from potluck.utils.text import printable
from potluck.utils.transfer_bar import TransferBar

_LABEL = "fetching rank 0's checkpoint"
_BLOCK = 4 << 20


@contextlib.contextmanager
def broadcast_files(process: ProcessContext, path: str | os.PathLike[str] | None) -> Iterator[str | None]:
    """Where this rank finds what rank 0 calls `path`; None if rank 0 passes None. Call it on all ranks."""
    comm, info = process.comm, process.info
    is_local = comm.rank == 0 and path is not None and os.path.exists(path)
    files = _listing(Path(path)) if is_local and path is not None and info.spans_machines else None
    name, files = comm.all_gather_json(_LABEL, [None if path is None else os.fspath(path), files])[0]
    if files is None:
        yield name
        return
    if info.rank == info.local_rank:
        _carry(process, Path(name).absolute().parent, files, writes=False)
        yield name
        return
    with tempfile.TemporaryDirectory(prefix="potluck-", ignore_cleanup_errors=True) as folder:
        for relative, _ in files:
            if not is_portable(relative):
                raise PotluckError(f"rank 0's checkpoint holds {printable(relative)!r}, an unsafe name. Rename it.")
        _carry(process, Path(folder), files, writes=True)
        yield os.path.join(folder, files[0][0].partition("/")[0]) if files else folder


def _listing(path: Path) -> list[tuple[str, int]]:
    """Each file's size, and its path from the folder above."""
    path = path.absolute()
    files = [path] if path.is_file() else sorted(part for part in path.rglob("*") if part.is_file())
    names = ((file.relative_to(path.parent).as_posix(), file.stat().st_size) for file in files)
    return [(name, size) for name, size in names if "/." not in name]


def _carry(process: ProcessContext, folder: Path, files: list[tuple[str, int]], writes: bool) -> None:
    comm = process.comm
    with TransferBar(_LABEL, sum(size for _, size in files), shows=writes and process.info.local_rank == 0) as transfer:
        for name, size in files:
            if writes:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / name if writes or comm.rank == 0 else os.devnull, "wb" if writes else "rb") as file:
                for _ in range(0, size, _BLOCK):
                    block = comm.broadcast_bytes(_LABEL, file.read(_BLOCK) if comm.rank == 0 else b"")
                    if writes:
                        file.write(block)
                    transfer.advance(len(block))
