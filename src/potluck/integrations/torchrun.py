"""Puts a script that opens its own process group, as for torchrun, on a pool."""

import functools
import inspect
import os
from types import ModuleType
from typing import Any

from potluck.distributed import launcher_client

_CANNOT_RESUME = "its own process group cannot go on with other machines. Write the loop with potluck.Run, which can."


def patch_torch(torch: ModuleType) -> None:
    from potluck.distributed.pool.backend import NAME
    from potluck.integrations import process

    dist = torch.distributed
    plain_init, plain_group = dist.init_process_group, dist.new_group

    @functools.wraps(plain_init)
    def init_process_group(backend: Any = None, *args: Any, **options: Any) -> None:
        if backend == NAME or dist.is_initialized():
            plain_init(backend, *args, **options)
            return
        here = process.current()
        here.notes.once("the script's own process group runs over the pool, and sends all that the script sends.")
        if here.info.machine and here.info.rank == 0:
            launcher_client.report(launcher_client.TRAINING, _CANNOT_RESUME)
        if not dist.is_initialized():
            plain_init("gloo", store=dist.HashStore(), rank=0, world_size=1)

    @functools.wraps(plain_group)
    def new_group(*args: Any, **options: Any) -> Any:
        call = inspect.signature(plain_group).bind(*args, **options)
        # Gloo and NCCL would dial the other machines directly.
        if dist.is_initialized() and dist.get_backend() == NAME:
            call.arguments["backend"] = NAME
        return plain_group(*call.args, **call.kwargs)

    dist.init_process_group, dist.new_group = init_process_group, new_group
    # Scripts read these, and nothing connects there.
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
