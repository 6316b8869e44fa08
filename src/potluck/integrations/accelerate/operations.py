"""Accelerate's collectives. Each opens with a header exchange, so ranks that differ get an error and never hang."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from potluck.hardware import transfer
from potluck.hardware.module import module_of
from potluck.integrations import process
from potluck.utils import tree, wire
from potluck.utils.errors import PotluckError, SettingError

_T = TypeVar("_T")
_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("sum", "mean", "none"), torch.add),
    "max": torch.maximum,
    "min": torch.minimum,
}


class DistributedOperationException(PotluckError):
    """The ranks passed tensors that do not fit together."""


def holds_only_tensors(value: Any) -> bool:
    return all(isinstance(leaf, Tensor) for leaf in tree.leaves(value))


def gather(tensor: _T) -> _T:
    """Every rank's tensors, joined along the first dimension."""
    return gather_from_first(tensor, None)


def gather_from_first(value: _T, ranks: int | None) -> _T:
    if process.current().comm.size == 1:
        return value

    def join(mine: Tensor, parts: Sequence[Tensor]) -> Tensor:
        parts = [torch.atleast_1d(part) for part in parts]
        _require_alike("gather", [part.shape[1:] for part in parts], parts, "Call pad_across_processes first.")
        return torch.cat(parts[:ranks]).to(mine.device)

    return _combine("gather", value, lambda leaf: leaf, join)


def gather_object(object: Any) -> Any:
    """Every rank's list, joined into one."""
    return gather_objects_from_first(object, None)


def gather_objects_from_first(items: Any, ranks: int | None) -> Any:
    here = process.current()
    if here.comm.size == 1:
        return items
    return [
        item for theirs in here.comm.one_per_share(here.all_values("gather_object", items))[:ranks] for item in theirs
    ]


def reduce(tensor: _T, reduction: str = "mean", scale: float = 1.0) -> _T:
    """`scale` is for TPUs alone, as in Accelerate."""
    if reduction not in _REDUCTIONS:
        raise SettingError(f"reduction is {reduction!r}; use one of {', '.join(_REDUCTIONS)}.")

    def fold(mine: Tensor, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return mine.clone()
        _require_alike("reduce", [part.shape for part in parts], parts, "Pass the same shape on each.")
        total = functools.reduce(_REDUCTIONS[reduction], parts)
        return (total / len(parts) if reduction == "mean" else total).to(mine.device)

    return _combine("reduce", tensor, lambda leaf: leaf, fold)


def pad_across_processes(tensor: _T, dim: int = 0, pad_index: Any = 0, pad_first: bool = False) -> _T:
    """Each tensor, filled out along `dim` to the longest rank's."""

    def pad(mine: Tensor, shapes: Sequence[list[int]]) -> Tensor:
        if len({len(shape) for shape in shapes}) > 1:
            raise _mismatch("pad_across_processes", shapes, "Pass the same number of dimensions on each.")
        if not -mine.dim() <= dim < mine.dim() or not (missing := max(s[dim] for s in shapes) - mine.shape[dim]):
            return mine
        shape = list(mine.shape)
        shape[dim] = missing
        filling = (mine.new_zeros(shape) + pad_index).to(mine.dtype)
        return torch.cat([filling, mine] if pad_first else [mine, filling], dim)

    return _combine("pad_across_processes", tensor, lambda leaf: list(leaf.shape), pad)


def broadcast(tensor: _T, from_process: int = 0) -> _T:
    """Overwrite each tensor with that rank's."""
    comm = process.current().comm

    def overwrite(mine: Tensor, outlines: Sequence[Any]) -> Tensor:
        if any(outline != outlines[0] for outline in outlines):
            raise _mismatch("broadcast", outlines, "Pass the same shape and dtype on each.")
        flat = mine.detach().cpu().contiguous().view(-1)
        comm.broadcast(flat.view(torch.uint8), from_process * comm.ranks_per_share).wait()
        mine.data.copy_(flat.view(mine.shape))
        return mine

    return _combine("broadcast", tensor, lambda leaf: [list(leaf.shape), str(leaf.dtype)], overwrite)


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    """Fill `object_list` in place with the items of rank `from_process`, and return it."""
    here = process.current()
    object_list[:] = here.from_rank("broadcast_object_list", object_list, from_process * here.comm.ranks_per_share)
    return object_list


def send_to_device(
    tensor: _T, device: torch.device | str | int, non_blocking: bool = False, skip_keys: Any = None
) -> _T:
    """Move the tensors in a nested value to `device`, except those under `skip_keys`."""
    skipped = [skip_keys] if isinstance(skip_keys, str) else skip_keys or []
    if not skipped or (parts := tree.children(tensor)) is None:
        return transfer.to_device(tensor, torch.device(device))  # type: ignore[no-any-return]
    moved = {
        key: part if key in skipped else send_to_device(part, device, False, skipped) for key, part in parts.items()
    }
    return tree.rebuilt(tensor, moved)  # type: ignore[no-any-return]


def synchronize_rng_states(rng_types: Iterable[Any], generator: torch.Generator | None = None) -> None:
    """Give all ranks rank 0's `torch`, `generator` or device generator."""
    here = process.current()
    for kind in (getattr(kind, "value", kind) for kind in rng_types):
        if kind in ("torch", "generator"):
            own = torch.default_generator if kind == "torch" else generator
            if own is None:
                raise SettingError("synchronize_rng_states got 'generator' and no generator. Pass generator=.")
            own.set_state(here.from_rank("synchronize_rng_states", own.get_state()))
        elif kind == here.device.type:
            module = module_of(here.device)
            state = here.from_rank("synchronize_rng_states", module.get_rng_state(here.device))
            module.set_rng_state(state, here.device)
        else:
            raise SettingError(f"rng_types has {kind!r}; on {here.device.type}, use torch, generator or that name.")


def _combine(name: str, value: _T, to_send: Callable[[Tensor], Any], join: Callable[[Tensor, Any], Tensor]) -> _T:
    """`join` gets each of this rank's tensors, and what every rank sent for it."""
    leaves, comm = tree.leaves(value), process.current().comm
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"{name} takes tensors, in lists, tuples or dicts, and got a {type(leaf).__name__}. "
                "For other values, use gather_object or gather_for_metrics."
            )
    mine = [to_send(leaf) for leaf in leaves]
    all_values = (
        [mine] if comm.size == 1 else [wire.decode(raw) for raw in comm.all_gather_bytes(name, wire.encode(mine))]
    )
    if len(counts := {len(theirs) for theirs in all_values}) > 1:
        raise DistributedOperationException(
            f"{name} got {min(counts)} tensor(s) on one rank and {max(counts)} on another. Pass the same on each."
        )
    columns = zip(*comm.one_per_share(all_values), strict=True)
    return tree.map_leaves(lambda leaf: join(leaf, next(columns)), value)  # type: ignore[no-any-return]


def _require_alike(name: str, shapes: Sequence[torch.Size], parts: Sequence[Tensor], fix: str) -> None:
    if len(set(shapes)) > 1:
        raise _mismatch(name, [list(part.shape) for part in parts], fix)


def _mismatch(name: str, shapes: Sequence[Any], fix: str) -> DistributedOperationException:
    each = ", ".join(f"{shape} on rank {rank}" for rank, shape in enumerate(shapes))
    return DistributedOperationException(f"{name} got tensors that do not fit together: {each}. {fix}")
