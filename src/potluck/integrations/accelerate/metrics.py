"""Gathers results without those of the samples that only fill up a last batch."""

from typing import Any

from torch import Tensor

from potluck.integrations.accelerate import operations
from potluck.integrations.accelerate.loader import AccelerateLoader
from potluck.utils import tree


def gather_real_samples(input_data: Any, loader: AccelerateLoader | None, use_gather_object: bool) -> Any:
    share = None if loader is None else loader.share
    as_objects = use_gather_object or not operations.holds_only_tensors(input_data)
    gather = operations.gather_objects_from_first if as_objects else operations.gather_from_first
    if loader is None or share is None:
        return gather(input_data, None)
    if loader.is_ready_made:
        return gather(input_data, share.real)
    if share.size == 0:
        input_data = [] if as_objects else tree.map_leaves(_emptied, input_data)
    gathered = gather(input_data, None)
    if share.real == share.total and (not share.is_last or loader.total_batch_size in (None, share.real)):
        return gathered
    if as_objects:
        return gathered[: share.real] if isinstance(gathered, list) else gathered
    return tree.map_leaves(lambda rows: rows[: share.real] if rows.dim() else rows, gathered)


def _emptied(tensor: Tensor) -> Tensor:
    return tensor[:0] if tensor.dim() else tensor.new_empty(0)
