"""Brings the ranks' results together: `run.gather` and `run.mean`."""

import math
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from potluck.data.shares import Share
from potluck.distributed.communicator import Communicator
from potluck.hardware import transfer
from potluck.utils import tree, wire
from potluck.utils.errors import PotluckError, SettingError

#: Takes this rank's tensor, the joined one, and this rank's rows in it.
Attach = Callable[[Tensor, Tensor, slice], Tensor]
#: Called after the exchange. It gives the ranks whose values do not count, because a machine has been lost.
LeftOut = Callable[[], Container[int]]


def weight_of(share: Share | None, count: Any) -> float:
    """How much this rank's mean counts towards the global one."""
    if count is None:
        # Not `share.size`, whose call shows in a tiny model's step.
        return 1.0 if share is None else float(share.sizes[share.rank])
    try:
        weight = float(count.detach() if isinstance(count, Tensor) else count)
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise SettingError(f"count is {count!r}; use one number, 0 or more: what this share's mean was divided by.")
    return 0.0 if share is not None and share.size == 0 else weight


def mean(value: Any, weight: float, comm: Communicator, left_out: LeftOut = tuple) -> Any:
    """All of a nested value's numbers travel together. One rank alone leaves its tensors where they are."""
    given = tree.leaves(value)
    means = [_as_tensor(leaf) for leaf in given]
    if comm.size > 1:
        mine = [part.double() for part in transfer.Download(means).wait()]
        messages = comm.one_per_share(comm.all_gather_bytes("run.mean", wire.encode([weight, mine])))
        skipped = left_out()
        reports = [wire.decode(raw) for rank, raw in enumerate(messages) if rank not in skipped]
        if len({tuple(part.shape for part in theirs) for _, theirs in reports}) > 1:
            raise PotluckError("run.mean got values of different shapes. Pass a mean, or use run.gather for samples.")
        # Left out, not multiplied by zero: the mean of nothing is NaN.
        counted = [report for report in reports if report[0]] or [(1.0, [part * math.nan for part in mine])]
        weights, columns = zip(*counted, strict=True)
        means = [
            torch.stack([w * part for w, part in zip(weights, parts, strict=True)]).sum(0) / sum(weights)
            for parts in zip(*columns, strict=True)
        ]
    results = map(_in_the_form_of, given, means)
    return tree.map_leaves(lambda _: next(results), value)


def _as_tensor(value: Any) -> Tensor:
    try:
        if isinstance(value, Tensor):
            return value.detach().clone()
        return torch.tensor(value, dtype=torch.double, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise SettingError(f"run.mean takes numbers or tensors, not a {type(value).__name__}.") from None


def _in_the_form_of(value: Any, mean: Tensor) -> Any:
    if isinstance(value, Tensor):
        dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
        return transfer.upload(mean.to(dtype), value.device)
    return mean.numpy() if mean.dim() else float(mean)


def gather(
    results: Any,
    share: Share | None,
    comm: Communicator,
    pad: float | None,
    attach: Attach | None = None,
    left_out: LeftOut = tuple,
) -> Any:
    """With `attach`, tensors that have a gradient keep it."""
    if share is not None and share.padding:
        results = tree.slice_samples(results, share.size + share.padding, slice(share.size))
    if comm.size == 1:
        parts = [results]
    else:
        parts = [
            wire.decode(raw) for raw in comm.one_per_share(comm.all_gather_bytes("run.gather", wire.encode(results)))
        ]
    sizes: list[int | None] = [None] * len(parts) if share is None else list(share.sizes)
    skipped = left_out()
    real = [rank for rank, size in enumerate(sizes) if size != 0 and rank not in skipped] or [0]
    mine = real.index(comm.data_parallel_rank) if comm.data_parallel_rank in real else None
    return _Joiner([sizes[rank] for rank in real], mine, pad, attach).join(results, [parts[rank] for rank in real])


class _Joiner(NamedTuple):
    """For the shares that are no fillers. `mine` is this rank's place among them."""

    sizes: list[int | None]
    mine: int | None
    pad: float | None
    attach: Attach | None

    def join(self, like: Any, parts: list[Any]) -> Any:
        if like is None:
            return None
        if isinstance(like, tree.ARRAYS):
            return self._join_arrays(like, parts)
        if isinstance(like, list | tuple) and not _are_fields(like, parts, self.sizes):
            device = next((item.device for item in like if isinstance(item, Tensor)), None)
            joined = type(like)(item for part in parts for item in part)
            return joined if device is None else transfer.to_device(joined, device)
        fields = tree.children(like)
        if fields is None:
            raise SettingError(
                f"run.gather needs one result for each sample, and got a {type(like).__name__}. Use run.mean."
            )
        theirs = [tree.children(part) or {} for part in parts]
        if any(other.keys() != fields.keys() for other in theirs):
            raise PotluckError("run.gather got different fields on different ranks. Pass the same ones on all of them.")
        return tree.rebuilt(like, {key: self.join(fields[key], [other[key] for other in theirs]) for key in fields})

    def _join_arrays(self, like: Any, parts: list[Any]) -> Any:
        if any(part.ndim == 0 and size not in (1, None) for part, size in zip(parts, self.sizes, strict=True)):
            raise SettingError("run.gather needs one result for each sample, and got a single value. Use run.mean.")
        parts = _padded([part[None] if part.ndim == 0 else part for part in parts], self.pad)
        if isinstance(like, np.ndarray):
            return np.concatenate(parts)
        joined = transfer.upload(torch.cat([part.detach() for part in parts]), like.device)
        if self.attach is None or not (like.requires_grad and torch.is_grad_enabled()):
            return joined
        start = sum(map(len, parts[: self.mine or 0]))
        return self.attach(like, joined, slice(start, start if self.mine is None else start + len(parts[self.mine])))


def _are_fields(like: Any, parts: list[Any], sizes: list[int | None]) -> bool:
    """`[logits, labels]` holds fields, and `["cat", "dog"]` samples. All ranks decide from the same evidence."""
    if hasattr(like, "_fields"):
        return True
    if len({len(part) for part in parts}) > 1 or not len(parts[0]):
        return False
    if isinstance(like, tuple):
        return any(isinstance(item, tree.ARRAYS) or tree.children(item) is not None for item in parts[0])
    return all(
        all(isinstance(item, tree.ARRAYS) for item in part) if size is None else tree.all_have_rows(part, size)
        for part, size in zip(parts, sizes, strict=True)
    )


def _padded(parts: list[Any], pad: float | None) -> list[Any]:
    shapes = [tuple(part.shape[1:]) for part in parts]
    if len(set(shapes)) == 1:
        return parts
    if pad is None or len({len(shape) for shape in shapes}) > 1:
        raise PotluckError(
            f"run.gather got samples of different shapes on different ranks: {', '.join(map(str, map(list, shapes)))}. "
            "Pass pad=VALUE to fill the shorter ones, or gather a list."
        )
    largest = [max(lengths) for lengths in zip(*shapes, strict=True)]
    filled = []
    for part in parts:
        shape = (len(part), *largest)
        room = part.new_full(shape, pad) if isinstance(part, Tensor) else np.full(shape, pad, part.dtype)
        room[tuple(slice(length) for length in part.shape)] = part
        filled.append(room)
    return filled
