"""A tensor's way from the rank that computed it to others, and its gradient's way back."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from potluck.distributed import p2p
from potluck.distributed.communicator import Communicator
from potluck.utils.errors import PotluckError


@dataclass
class BackwardGate:
    """Open only inside `run.backward`, which counts each loss once."""

    is_open: bool = False


@dataclass(frozen=True)
class Route:
    model_parallel_group: Communicator
    home: int
    takers: list[int]
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    gate: BackwardGate

    def carry(self, value: Tensor | None) -> Tensor:
        if value is not None:
            for work in [p2p.send(self.model_parallel_group, value, rank) for rank in self.takers]:
                work.wait()
            return value
        copy = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        p2p.receive(self.model_parallel_group, copy, self.home).wait()
        return copy

    def carry_back(self, gradient: Tensor | None) -> Tensor | None:
        if self.model_parallel_group.rank != self.home:
            is_some = gradient is not None and bool(gradient.any())
            p2p.broadcast_bytes(
                self.model_parallel_group, bytes([is_some]), self.model_parallel_group.rank, [self.home]
            )
            if gradient is not None and is_some:
                p2p.send(self.model_parallel_group, gradient.to_dense(), self.home).wait()
            return None
        for rank in self.takers:
            if p2p.broadcast_bytes(self.model_parallel_group, b"", rank)[0]:
                theirs = torch.empty(self.shape, dtype=self.dtype, device=self.device)
                p2p.receive(self.model_parallel_group, theirs, rank).wait()
                gradient = theirs if gradient is None else theirs.add_(gradient)
        # Zeros, not None, so that a weight whose gradient is exactly zero is still updated, as in plain PyTorch.
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device) if gradient is None else gradient


class StageTransfer(torch.autograd.Function):
    """Gives this rank's copy, and a link. `links` are earlier ones.

    Each rank's graph holds only its own layers, so links chain the crossings together. Backward then reaches all of
    them on every rank, in the same order.
    """

    @staticmethod
    def forward(context: Any, route: Route, keeps: bool, value: Tensor | None, *links: Tensor) -> tuple[Tensor, Tensor]:
        """`keeps`: the home rank wants a copy too."""
        context.route, context.keeps, context.links = route, keeps or value is None, len(links)
        context.set_materialize_grads(False)
        copy = route.carry(value)
        if value is not None:
            copy = value.clone() if keeps else value.new_empty(0)
        return copy, torch.empty(0, device=route.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        if not context.route.gate.is_open:
            raise PotluckError(
                "a split model's gradients come only from run.backward(loss): not from loss.backward() or "
                "torch.autograd.grad. If the script needs those, use --strategy replicate."
            )
        return None, None, context.route.carry_back(gradient if context.keeps else None), *[None] * context.links
