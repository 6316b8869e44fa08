"""How long one device computes a step: from its rates, and on this machine from a few real steps."""

import contextlib
import functools
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from potluck.cli.plan.cards import Card
from potluck.config.settings import Settings
from potluck.hardware import transfer
from potluck.hardware.autocast import Autocast
from potluck.hardware.emulation import ProductsInFp32
from potluck.hardware.speed import flops_of, seconds_of
from potluck.parallel.footprint.peaks import Footprint
from potluck.parallel.footprint.records import Trace, at_batch
from potluck.parallel.memory.apply import apply_savers
from potluck.utils.log import Notes

#: The parts of a data sheet's rates that training reaches. These are guesses.
_FP32_USE, _TENSOR_USE, _BANDWIDTH_USE = 0.7, 0.55, 0.75
#: Python and the launch of a kernel.
_SECONDS_AN_OPERATION = 15e-6
_TIMED_SECONDS, _MOST_TIMED_STEPS = 8.0, 9

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adamw-fused": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": torch.optim.SGD,
    "sgd-momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
    "adafactor": torch.optim.Adafactor,
}


@dataclass(frozen=True)
class Rates:
    flops: float
    bytes: float

    def seconds(self, trace: Trace, samples: int, units: Container[str | None] | None = None) -> float:
        """Each operation takes as long as its slowest need: arithmetic, memory or launching it."""
        return math.fsum(
            max(
                at_batch(operation.flops, samples) / self.flops,
                sum(at_batch(size, samples) for size in operation.traffic) / self.bytes,
                _SECONDS_AN_OPERATION,
            )
            for operation in trace.operations
            if units is None or operation.unit in units
        )


@functools.cache
def rates_of(card: Card, precision: str, threads: int) -> Rates:
    if card.device is None:
        is_tensor = precision != "fp32" and card.tensor > 0
        flops = card.tensor * _TENSOR_USE if is_tensor else card.fp32 * _FP32_USE
        return Rates(flops * 1e12, card.bandwidth * _BANDWIDTH_USE * 1e9)
    device = torch.device(card.device)
    long = torch.ones(1 << 24, device=device)
    with _on_threads(threads):
        return Rates(
            flops_of(device, precision, 0.1), 2 * long.nbytes / min(seconds_of(long.neg_, device) for _ in range(4))
        )


def time_steps(
    footprint: Footprint, optimizer_name: str, card: Card, precision: str, threads: int, samples: int, asked: Settings
) -> tuple[float, float]:
    """Median seconds in forward and backward, and in the update, with random weights."""
    workload, device = footprint.workload, torch.device(card.device or "cpu")
    model = workload.rebuilt(lambda like: _plausible(like, workload.dtype_of(like), device))
    apply_savers(model, asked, False, int, Notes(speaks=False))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = _OPTIMIZERS.get(optimizer_name, _OPTIMIZERS["adamw-fused"])(trained, lr=1e-6)
    autocast, batch = Autocast(device, precision), transfer.to_device(workload.batch(samples), device)

    def compute() -> None:
        with autocast():
            loss = workload.loss(model, batch)
        with ProductsInFp32() if autocast.emulates else contextlib.nullcontext():
            loss.backward()

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    timings: list[tuple[float, float]] = []
    with _on_threads(threads):
        # The first step makes the optimizer's state.
        while len(timings) <= _MOST_TIMED_STEPS and sum(map(sum, timings[1:])) < _TIMED_SECONDS:
            timings.append((seconds_of(compute, device), seconds_of(update, device)))
    return sorted(timings[1:], key=sum)[(len(timings) - 2) // 2]


def _plausible(like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Values that neither vanish nor blow up, since a CPU is slow on both."""
    if not like.is_floating_point():
        return torch.zeros(like.shape, dtype=dtype, device=device) if like.is_meta else like.detach().to(device)
    values = torch.ones(like.shape, dtype=dtype, device=device)
    bound = math.prod(like.shape[1:]) ** -0.5 if like.numel() else 1.0
    return values.uniform_(-bound, bound) if like.dim() > 1 else values


@contextlib.contextmanager
def _on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
