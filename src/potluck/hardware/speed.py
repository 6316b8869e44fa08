"""How fast a device multiplies matrices."""

import time
from collections.abc import Callable

import torch

from potluck.hardware.autocast import Autocast
from potluck.hardware.memory import in_cpu_memory


def flops_of(device: torch.device, precision: str, seconds: float) -> float:
    """The best of the products that it makes in that time, in operations a second."""
    side = 768 if device.type == "cpu" else 4096
    with in_cpu_memory(), Autocast(device, precision)():
        square = torch.randn(side, side, generator=torch.Generator(), device="cpu").to(device)
        times = [seconds_of(lambda: square @ square, device)]
        # The first may include starting the device's libraries.
        while sum(times[1:]) < seconds:
            times.append(seconds_of(lambda: square @ square, device))
    return 2 * side**3 / min(times)


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started
