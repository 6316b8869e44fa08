"""Applies the memory savers that a run was asked for, and says when one cannot help."""

from collections.abc import Callable

from torch import nn

from potluck.config.settings import Settings
from potluck.parallel import batchnorm
from potluck.parallel.memory.logits import LazyHead, find_head
from potluck.parallel.memory.recompute import recompute_blocks
from potluck.parallel.strategies.shard_units import shard_units
from potluck.utils.log import Notes


def apply_savers(model: nn.Module, asked: Settings, is_sharded: bool, updates: Callable[[], int], notes: Notes) -> None:
    name = type(model).__name__
    if asked.activation_checkpointing and not recompute_blocks(model):
        notes.once(
            f"activation_checkpointing is not applied to {name}: it has no blocks. Group its layers into modules, "
            "in an nn.ModuleList or nn.Sequential, or use micro_batches."
        )
    if (asked.micro_batches or 1) > 1 and any(map(batchnorm.is_batch_norm, model.modules())):
        notes.once("with micro_batches, BatchNorm normalises each piece apart, so the result is not the plain one.")
    if not asked.fused_loss:
        return
    head = find_head(model)
    if head is None:
        notes.once(f"fused_loss is not applied to {name}: its output layer is not a plain nn.Linear.")
    elif not LazyHead.is_on(head):
        lazy = LazyHead(head, updates, notes)
        if is_sharded:
            lazy.keep_within(next(part for part in shard_units(model).values() if head in part.modules()))
