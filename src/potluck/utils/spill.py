"""Tensors that wait in temporary files, so that a model can be saved without memory for all of it."""

import contextlib
import mmap
import os
import tempfile
from typing import IO

import torch
from torch import Tensor

from potluck.utils.tensor_bytes import bytes_of

#: A mapping takes a file descriptor, so tensors share one.
_FILE_BYTES, _ALIGNMENT = 1 << 30, 64
_LEAST_BYTES = 1 << 20


class Spill:
    """A file goes when its last tensor does. It lies beside the checkpoint, since /tmp may be memory."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._map = mmap.mmap(-1, 1)
        self._used = len(self._map)

    def keep(self, tensor: Tensor) -> Tensor:
        """The same values, mapped from a file."""
        if tensor.layout != torch.strided or tensor.nbytes < _LEAST_BYTES:
            return tensor
        try:
            if self._file is None or self._used + tensor.nbytes > len(self._map):
                self._open(max(_FILE_BYTES, tensor.nbytes))
            assert self._file is not None
            # Not through the mapping, where a full disk would kill the process.
            self._file.seek(self._used)
            self._file.write(bytes_of(tensor))
            self._file.flush()
        except OSError:
            # The other ranks are still sending. The save itself will report the disk.
            return tensor
        start, self._used = self._used, self._used + tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return torch.frombuffer(self._map, dtype=tensor.dtype, count=tensor.numel(), offset=start).view(tensor.shape)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()

    def _open(self, size: int) -> None:
        self.close()
        os.makedirs(self._folder, exist_ok=True)
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        file.truncate(size)
        self._file, self._map, self._used = file, mmap.mmap(file.fileno(), size), 0
