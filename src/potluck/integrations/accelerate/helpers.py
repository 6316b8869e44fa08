"""Accelerate's free functions for seeds, logs and notebooks."""

import logging
import os
import random
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from potluck.config import settings
from potluck.config.process_info import find_process_info
from potluck.hardware.count import count_accelerators
from potluck.integrations import process
from potluck.integrations.accelerate import absent
from potluck.integrations.accelerate.accelerator import Accelerator
from potluck.integrations.accelerate.loader import AccelerateLoader, LoaderOptions
from potluck.integrations.accelerate.options import DataLoaderConfiguration
from potluck.integrations.accelerate.state import PartialState
from potluck.integrations.runtime import IntegrationRuntime
from potluck.utils.errors import SettingError
from potluck.utils.log import say


def set_seed(seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch. With `device_specific`, each rank adds its number to `seed`."""
    seed += find_process_info().rank if device_specific else 0
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)


def wait_for_everyone() -> None:
    """Wait until all ranks are here."""
    PartialState().wait_for_everyone()


def prepare_data_loader(
    dataloader: DataLoader[Any],
    device: torch.device | None = None,
    num_processes: int | None = None,
    process_index: int | None = None,
    split_batches: bool = False,
    put_on_device: bool = False,
    rng_types: Sequence[Any] | None = None,
    **options: Any,
) -> DataLoader[Any]:
    """`options` are the other fields of `DataLoaderConfiguration`."""
    existing = process.current().runtime
    runtime = existing if isinstance(existing, IntegrationRuntime) else Accelerator()._runtime
    if num_processes not in (None, runtime.comm.data_parallel_size) or process_index not in (
        None,
        runtime.comm.data_parallel_rank,
    ):
        raise SettingError("prepare_data_loader deals to this run's own ranks. For others, use a DistributedSampler.")
    for name in options.keys() - DataLoaderConfiguration.__dataclass_fields__.keys():
        absent.refuse(name, "prepare_data_loader")
    loader_options = LoaderOptions(
        runtime, DataLoaderConfiguration(split_batches, **options), [], list(rng_types or ["generator"])
    )
    return AccelerateLoader(dataloader, loader_options, put_on_device)


def notebook_launcher(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str = "no",
    use_port: Any = None,
    master_addr: Any = None,
    node_rank: int = 0,
    num_nodes: int = 1,
    max_restarts: int = 0,
    **rendezvous: Any,
) -> None:
    """`potluck.launch` under Accelerate's name. Ranks meet through a file, so no port or address is needed."""
    from potluck.integrations.notebook import launch

    if num_nodes > 1:
        raise absent.UnsupportedError("notebook_launcher runs on one machine. For more, use potluck.host and join.")
    options: dict[str, Any] = {"devices": num_processes}
    if num_processes is not None and 0 < (found := count_accelerators()) < num_processes:
        say(f"PyTorch sees {found} accelerator(s), so the {num_processes} processes are virtual devices on the first.")
        options = {"virtual": num_processes}
    precision = settings.mixed_precision("mixed_precision", mixed_precision)
    options["precision"] = None if precision == "fp32" else precision
    launch(_without_result, (function, args), max_restarts=max_restarts, **options)


def _without_result(function: Callable[..., Any], args: Sequence[Any]) -> None:
    function(*args)


class _RankedLogger(logging.LoggerAdapter[logging.Logger]):
    def log(self, level: int, msg: Any, *args: Any, **kwargs: Any) -> None:
        in_order, on_main = kwargs.pop("in_order", False), kwargs.pop("main_process_only", True)
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        info = find_process_info()
        for rank in range(info.world_size) if in_order else [0 if on_main else info.rank]:
            if rank == info.rank:
                super().log(level, msg, *args, **kwargs)
            if in_order:
                process.current().comm.all_gather_bytes("a log line in order")

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        return msg, kwargs


def get_logger(name: str, log_level: str | None = None) -> logging.LoggerAdapter[logging.Logger]:
    """Logs on the main process alone, unless a call passes `main_process_only=False` or `in_order=True`."""
    logger = logging.getLogger(name)
    if level := log_level or os.environ.get("ACCELERATE_LOG_LEVEL"):
        logger.setLevel(level.upper())
        logger.root.setLevel(level.upper())
    return _RankedLogger(logger)
