"""Finds out whether the ranks hold the same data, without sending it."""

import math
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from potluck.data import randomness
from potluck.utils import tree
from potluck.utils.tensor_bytes import bytes_of

_MOST_SAMPLES = 50_000
_SECONDS = 2.0
#: These show which fields change from read to read, as a time or an unseeded augmentation does.
_READ_TWICE = 16
_MOST_FIELDS, _WHOLE = 32, "a sample"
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
                weighted = float(values @ torch.linspace(1, 2, len(values), dtype=torch.double)) * (1 + checksum % 7)
                # By its logarithm, or one huge field, such as a Unix time, would hide the others in its tolerance.
                if 0 < (norm := float(torch.linalg.vector_norm(values))) < math.inf:
                    total, scale = total + weighted / norm * math.log1p(norm), scale + 7 * math.log1p(norm)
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


class Probe(NamedTuple):
    """Digests of a data set's samples, which are spread evenly."""

    #: One row for each sample, in the order of `_indices`.
    digests: torch.Tensor
    #: The fields that are in no digest, each with why.
    left_out: dict[str, str]


def probe(dataset: Any, exhaustive: bool) -> Probe:
    """As many samples as time allows."""
    indices, left_out = _indices(len(dataset), _MOST_SAMPLES if exhaustive else 16), dict[str, str]()

    def read(limit: int) -> Iterator[dict[str, Any]]:
        randomness.seed_all(0)
        deadline = time.monotonic() + _SECONDS
        for index in indices[:limit]:
            yield _fields_of(dataset[index])
            if time.monotonic() > deadline:
                return

    with randomness.set_aside():
        try:
            first = [{name: digest(field) for name, field in fields.items()} for fields in read(_READ_TWICE)]
            for earlier, fields in zip(first, read(len(first)), strict=False):
                for name, field in fields.items():
                    if _is_opaque(field):
                        left_out[name] = f"it is a {type(field).__name__}"
                    elif earlier.get(name) != digest(field):
                        left_out[name] = "it differs on each read"
            digests = [digest([v for name, v in row.items() if name not in left_out]) for row in read(len(indices))]
        except Exception:
            # Its keys are not 0, 1, 2..., or it opens its files in a worker. The loader reports any real fault.
            digests, left_out = [], {_WHOLE: "it cannot be read by its number here"}
    return Probe(torch.tensor(digests, dtype=torch.double, device="cpu"), left_out)


def first_difference(main: Probe, other: Probe, size: int) -> int | None:
    """A sample at which they differ."""
    if main.left_out.keys() != other.left_out.keys():
        return None
    rows = zip(_indices(size, len(main.digests)), main.digests.tolist(), other.digests.tolist(), strict=False)
    return next((index for index, one, theirs in rows if not agree(one, theirs)), None)


def _indices(size: int, most: int) -> list[int]:
    stride = next(step for step in range(max(1, int(size * 0.618)), 2 * size + 2) if math.gcd(step, size) == 1)
    return [position * stride % size for position in range(min(size, most))]


def _fields_of(sample: Any) -> dict[str, Any]:
    parts = None if _is_a_row(sample) else tree.children(sample)
    if parts is None and _is_opaque(_as_array(sample)) and hasattr(sample, "__dict__"):
        # Not its text, which may be a path on this machine.
        parts = {name: part for name, part in vars(sample).items() if name[0] != "_" and not isinstance(part, str)}
    if not parts:
        return {_WHOLE: _as_array(sample)}
    return {f"field {key!r} of a sample": _as_array(parts[key]) for key in sorted(parts, key=repr)}


def _is_a_row(sample: Any) -> bool:
    return isinstance(sample, list | tuple) and len(sample) > _MOST_FIELDS


def _as_array(value: Any) -> Any:
    """As for a PIL image."""
    return np.asarray(value) if hasattr(type(value), "__array_interface__") else value


def _is_opaque(value: Any) -> bool:
    known = torch.Tensor, np.ndarray, np.generic, int, float, str, bytes, type(None)
    return not isinstance(value, known) and tree.children(value) is None
