"""Reads `Accelerator`'s arguments, and refuses those that Potluck cannot honour."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from potluck.config import settings
from potluck.integrations.accelerate import absent
from potluck.integrations.accelerate.options import (
    DataLoaderConfiguration,
)


def refuse_all(others: Mapping[str, Any]) -> None:
    for name in (name for name, value in others.items() if value is not None):
        absent.refuse(name)


def loader_configuration(given: DataLoaderConfiguration | None, split_batches: bool | None) -> DataLoaderConfiguration:
    configuration = given or DataLoaderConfiguration()
    if configuration.use_stateful_dataloader:
        absent.refuse("use_stateful_dataloader")
    return configuration if split_batches is None else dataclasses.replace(configuration, split_batches=split_batches)


def steps_from_launcher(in_code: int) -> Any:
    """`accelerate launch` passes its flags in variables."""
    given = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")
    return int(given) if given.isdecimal() else in_code


def as_settings(precision: str | None, steps: int) -> dict[str, Any]:
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION") if precision is None else precision
    return {
        "precision": None if precision is None else settings.mixed_precision("mixed_precision", precision),
        "accumulate": steps if settings.whole_number("gradient_accumulation_steps", steps) > 1 else None,
    }


def shares_buffers(handlers: Sequence[Any]) -> bool:
    """Also refuses the handlers that would change a result."""
    for handler in handlers:
        name = type(handler).__name__
        if name not in ("DistributedDataParallelKwargs", "InitProcessGroupKwargs"):
            absent.refuse(name)
        hook = getattr(handler, "comm_hook", None)
        if getattr(hook, "value", hook) not in (None, "no"):
            absent.refuse("comm_hook")
    return all(getattr(handler, "broadcast_buffers", True) for handler in handlers)
