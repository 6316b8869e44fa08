"""A device's memory: capping it, measuring its peak, and what to say when it runs out."""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor

from potluck.hardware.module import module_of
from potluck.utils import quantized
from potluck.utils.compat import torch_compat
from potluck.utils.compat.torch_compat import TorchDispatchMode, dispatch_modes
from potluck.utils.log import Notes
from potluck.utils.units import as_size


class CpuCap(TorchDispatchMode):
    """Counts the live tensors that operations made, as a GPU's allocator would, and raises above the limit."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.peak = 0
        self.is_paused = False
        self._limit = limit
        self.used = 0
        self._live: dict[int, tuple[int, object]] = {}
        # A DataLoader's workers use the CPU's memory, not the device's.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "is_paused", True))
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
            """FSDP frees and refills gathered weights this way, which is no operation that a mode sees."""
            result = resize(storage, size)
            if id(storage) in self._live:
                self._release(id(storage))
                self._admit(storage)
            return result

        torch.UntypedStorage.resize_ = counted_resize  # type: ignore[method-assign, assignment]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            # It comes back as an operation on this rank's shard.
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if not self.is_paused and makes_tensors(func):
            self.count(result if isinstance(result, list | tuple) else [result])
        return result

    def count(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if id(storage) not in self._live:
                    self._admit(storage)

    def _admit(self, storage: torch.UntypedStorage) -> None:
        size, key = storage.nbytes(), id(storage)
        if self.used + size > self._limit:
            raise torch.OutOfMemoryError(
                f"out of memory on a virtual device: tried to allocate {as_size(size)}, with {as_size(self.used)} "
                f"of its {as_size(self._limit)} (--memory) in use."
            )
        self._live[key] = size, weakref.ref(storage, lambda _: self._release(key))
        self.used += size
        self.peak = max(self.peak, self.used)

    def _release(self, key: int) -> None:
        self.used -= self._live.pop(key)[0]


def makes_tensors(func: Any) -> bool:
    """Views and in-place operations do not. `torch.tensor` shows up as a view of its own new data."""
    returns = torch_compat.operator_returns(func)
    return func is torch.ops.aten.lift_fresh.default or not any(result.alias_info for result in returns)


def _cpu_cap() -> CpuCap | None:
    return next((mode for mode in dispatch_modes() if isinstance(mode, CpuCap)), None)


def cap(device: torch.device, limit: int, notes: Notes) -> None:
    """For the rest of the process."""
    if device.type == "cpu":
        if _cpu_cap() is None:
            CpuCap(limit).__enter__()
        return
    module = module_of(device)
    if not hasattr(module, "set_per_process_memory_fraction"):
        notes.once(f"--memory is not applied: this PyTorch cannot cap {device.type} memory. Rehearse with --cpu.")
        return
    is_apple = device.type == "mps"
    total = torch.mps.recommended_max_memory() if is_apple else module.get_device_properties(device).total_memory
    if limit > total:
        notes.once(f"--memory is {as_size(limit)}, but the device has only {as_size(total)}.")
    module.set_per_process_memory_fraction(min(1.0, limit / total), *([] if is_apple else [device]))


def count_as_on_device(tensors: Iterable[Tensor]) -> None:
    """For weights that were made before the cap."""
    if (mode := _cpu_cap()) is not None:
        for tensor in tensors:
            scales = quantized.scales_of(tensor) if isinstance(tensor, Tensor) else []
            mode.count([tensor.detach(), *scales] if scales else [tensor])


@contextlib.contextmanager
def in_cpu_memory() -> Iterator[None]:
    """What is made inside would not be on a GPU, so a cap on the CPU does not count it."""
    mode = _cpu_cap()
    if mode is None or mode.is_paused:
        yield
        return
    mode.is_paused = True
    try:
        yield
    finally:
        mode.is_paused = False


def used_bytes(device: torch.device) -> int:
    """Now, counted as in `peak_bytes`."""
    if (mode := _cpu_cap()) is not None:
        return mode.used
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    module = module_of(device)
    if device.type != "cpu" and hasattr(module, "memory_allocated"):
        return int(module.memory_allocated(device))
    return int(psutil.Process().memory_info().rss)


def peak_bytes(device: torch.device) -> int:
    """Of tensors on a GPU or under a cap; else of the whole process."""
    if (mode := _cpu_cap()) is not None:
        return mode.peak
    if device.type == "mps":
        # It keeps no peak, but holds on to what it has once needed.
        return torch.mps.driver_allocated_memory()
    module = module_of(device)
    if device.type != "cpu" and hasattr(module, "max_memory_allocated"):
        return int(module.max_memory_allocated(device))
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
