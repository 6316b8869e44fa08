"""A tensor's way from the rank that computed it to others, and its gradient's way back."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from potluck.distributed import p2p
from potluck.distributed.communicator import Communicator
from potluck.distributed.work import Work
from potluck.hardware import transfer
from potluck.parallel.strategies.split import eight_bits
from potluck.utils.errors import PotluckError


@dataclass
class BackwardGate:
    """Open only inside `run.backward`, which counts each loss once."""

    is_open: bool = False


class Outbox(list[Work]):
    """Sends that nobody has waited for, so that a stage can go on to its next piece."""

    def drain(self) -> None:
        works, self[:] = self[:], []
        for work in works:
            work.wait()


@dataclass(frozen=True)
class Route:
    model_parallel_group: Communicator
    home: int
    takers: list[int]
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    gate: BackwardGate
    #: Set for a piece of a batch, whose sender does not wait.
    outbox: Outbox | None = None
    in_eight_bits: bool = False

    def carry(self, value: Tensor | None) -> Tensor:
        if value is None:
            return self._receive(self.home)
        self._send(value, self.takers)
        return value

    def carry_back(self, gradient: Tensor | None) -> Tensor | None:
        group, is_piece = self.model_parallel_group, self.outbox is not None
        if group.rank != self.home:
            # Most ranks' copies of a model's result get no gradient.
            is_some = is_piece or (gradient is not None and bool(gradient.any()))
            if not is_piece:
                p2p.broadcast_bytes(group, bytes([is_some]), group.rank, [self.home])
            if is_some:
                self._send(self._zeros() if gradient is None else gradient.to_dense(), [self.home])
            return None
        for rank in self.takers:
            if is_piece or p2p.broadcast_bytes(group, b"", rank)[0]:
                theirs = self._receive(rank)
                gradient = theirs if gradient is None else theirs.add_(gradient)
        # Zeros, not None, so that a weight whose gradient is exactly zero is still updated, as in plain PyTorch.
        return self._zeros() if gradient is None else gradient

    def _send(self, value: Tensor, ranks: list[int]) -> None:
        value = eight_bits.encode(value) if self.in_eight_bits else value
        if self.outbox is None:
            Outbox(p2p.send(self.model_parallel_group, value, rank) for rank in ranks).drain()
            return
        # Through the CPU: NCCL would deadlock on two ranks that both send before they receive.
        (staged,) = transfer.Download([value]).wait()
        self.outbox.extend(p2p.send(self.model_parallel_group, staged, rank) for rank in ranks)

    def _receive(self, rank: int) -> Tensor:
        shape, dtype = self.shape, self.dtype
        if self.in_eight_bits:
            shape, dtype = torch.Size([eight_bits.encoded_bytes(shape.numel())]), torch.uint8
        copy = torch.empty(shape, dtype=dtype, device=self.device if self.outbox is None else "cpu")
        p2p.receive(self.model_parallel_group, copy, rank).wait()
        copy = transfer.upload(copy, self.device)
        return eight_bits.decode(copy, self.shape, self.dtype) if self.in_eight_bits else copy

    def _zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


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
