"""Finds out whether the ranks hold the same data, without sending it."""

import math
import time
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from potluck.data import randomness
from potluck.distributed.communicator import Communicator
from potluck.utils import tree, wire
from potluck.utils.tensor_bytes import bytes_of

_MOST_SAMPLES = 50_000
_SECONDS = 2.0
# Unlike CPUs round a transform differently, so floating-point values are compared loosely.
_TOLERANCE = 1e-5

#: A checksum of all that is exact, then a weighted sum of the floating-point values, and its scale.
Digest = tuple[int, float, float]


def digest(sample: Any) -> Digest:
    checksum, total, scale = 0, 0.0, 0.0
    pending = [sample]
    while pending:
        node = pending.pop()
        if isinstance(node, list) and node and all(type(item) in (int, str) for item in node):
            node = repr(node)
        elif isinstance(node, float | np.generic) or (isinstance(node, np.ndarray) and node.dtype.kind in "biuf"):
            node = np.array(node, dtype=node.dtype.newbyteorder("=") if isinstance(node, np.ndarray) else None)
            node = torch.from_numpy(node.copy()) if node.dtype.kind in "biuf" else repr(node)
        if isinstance(node, torch.Tensor) and node.layout == torch.strided:
            checksum = zlib.crc32(repr(tuple(node.shape)).encode(), checksum)
            if node.is_floating_point():
                values = node.detach().cpu().double().flatten().nan_to_num(1.0, 2.0, 3.0)
                total += float(values @ torch.linspace(1, 2, len(values), dtype=torch.double)) * (1 + checksum % 7)
                scale += float(torch.linalg.vector_norm(values)) * 7
            else:
                checksum = zlib.crc32(bytes_of(node), checksum)
        elif isinstance(node, bool | int | str | bytes):
            checksum = zlib.crc32(repr(node).encode(errors="replace"), checksum)
        elif (parts := tree.children(node)) is not None:
            keys = sorted(parts, key=repr) if isinstance(node, Mapping) else parts
            pending.extend(parts[key] for key in keys)
    return checksum, total, scale


def agree(one: Digest, other: Digest) -> bool:
    return one[0] == other[0] and not abs(one[1] - other[1]) > _TOLERANCE * max(one[2], other[2])


def is_plain(dataset: Any) -> bool:
    """Whether reading a sample is sure to run none of the user's code."""
    if type(dataset) is Subset:
        return is_plain(dataset.dataset)
    return type(dataset) in (TensorDataset, list, tuple, torch.Tensor, np.ndarray)


def first_difference(dataset: Any, comm: Communicator, exhaustive: bool) -> tuple[int, int] | None:
    """A rank and a sample at which it differs from rank 0. Samples are spread evenly, as many as time allows."""
    size = len(dataset)
    stride = next(step for step in range(max(1, int(size * 0.618)), 2 * size + 2) if math.gcd(step, size) == 1)
    indices = [position * stride % size for position in range(min(size, _MOST_SAMPLES if exhaustive else 16))]
    mine = torch.tensor(_probe(dataset, indices), dtype=torch.double, device="cpu")
    main, *others = (
        wire.decode(raw).tolist() for raw in comm.all_gather_bytes("run.prepare's look at data", wire.encode(mine))
    )
    for rank, digests in enumerate(others, start=1):
        for index, one, other in zip(indices, main, digests, strict=False):
            if not agree(one, other):
                return rank, index
    return None


def _probe(dataset: Any, indices: list[int]) -> list[Digest]:
    def read(limit: int) -> list[Digest]:
        randomness.seed_all(0)
        digests, deadline = [], time.monotonic() + _SECONDS
        for index in indices[:limit]:
            digests.append(digest(dataset[index]))
            if time.monotonic() > deadline:
                break
        return digests

    with randomness.set_aside():
        try:
            digests = read(len(indices))
            # Augmentation from a generator of its own differs on every read, and says nothing of the data.
            return digests if all(map(agree, digests, read(32))) else []
        except Exception:
            # Its keys are not 0, 1, 2..., or it opens its files in a worker. The loader reports any real fault.
            return []
