"""Brings a split model's results to the ranks that need them, whole or in pieces."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from potluck.distributed.communicator import Communicator
from potluck.parallel.strategies.split.pipeline import Pipeline
from potluck.parallel.strategies.split.remote_tensor import RemoteTensor
from potluck.parallel.strategies.split.transfer import BackwardGate, Outbox, Route, StageTransfer
from potluck.utils.placeholder import PlaceholderTensor

#: A smaller tensor takes no longer on a link than its delay.
_LEAST_ROUNDED_VALUES = 1024


class Crossings:
    def __init__(
        self,
        group: Communicator,
        device: torch.device,
        halves: Sequence[torch.dtype | None],
        pipeline: Pipeline,
        in_eight_bits: bool,
    ) -> None:
        """`halves`: the dtype that each rank of the group autocasts to."""
        self.gate = BackwardGate()
        self.outbox = Outbox()
        #: During a call from the script: the end of its chain of transfers.
        self.links: list[Tensor] | None = None
        self.halves = halves
        self._group = group
        self._device = device
        self._pipeline = pipeline
        self._in_eight_bits = in_eight_bits

    def join(self, remote: RemoteTensor) -> None:
        """Make it whole on its own rank. A view is taken anew, so that a change in place still reaches its base."""
        if remote.sizes is None:
            return
        if remote.viewed is not None:
            self.join(remote.viewed[0])
        if self._group.rank == remote.home:
            self._pipeline.flush()
            with torch.enable_grad():
                base = remote.viewed and remote.viewed[0].own
                remote.own = torch.cat(remote.pieces) if remote.viewed is None else remote.viewed[1](base)  # type: ignore[arg-type]
        remote.sizes, remote.pieces, remote.viewed, remote.holders = None, [], None, {remote.home}

    def bring(self, remote: RemoteTensor, taker: int) -> None:
        self.join(remote)
        if taker in remote.holders:
            return
        if self._group.rank in (remote.home, taker):
            copy = self._cross(remote, remote.own, remote.shape, [taker])
            remote.own = copy if self._group.rank == taker else remote.own
        # A copy that was made without its graph must not be used later with one.
        if torch.is_grad_enabled() or not remote.trains:
            remote.holders.add(taker)

    def bring_pieces(self, remote: RemoteTensor, taker: int) -> None:
        """The first now, and the others when the pipeline gets to them."""
        assert remote.sizes is not None
        if taker not in remote.holders and self._group.rank in (remote.home, taker):
            carry = functools.partial(self._cross_piece, remote, remote.sizes, remote.pieces, taker)
            carry(0)
            self._pipeline.defer(carry, len(remote.sizes))
        remote.holders.add(taker)

    def to_all(self, remote: RemoteTensor) -> Tensor:
        self._pipeline.flush()
        self.join(remote)
        takers = [rank for rank in range(self._group.size) if rank != remote.home]
        return self._cross(remote, remote.own, remote.shape, takers, keeps=True)

    def _cross_piece(
        self, remote: RemoteTensor, sizes: tuple[int, ...], pieces: list[Tensor], taker: int, number: int
    ) -> None:
        shape, is_taker = torch.Size([sizes[number], *remote.shape[1:]]), self._group.rank == taker
        copy = self._cross(remote, None if is_taker else pieces[number], shape, [taker], outbox=self.outbox)
        if is_taker:
            pieces.append(copy)

    def _cross(
        self,
        remote: RemoteTensor,
        value: Tensor | None,
        shape: torch.Size,
        takers: list[int],
        keeps: bool = False,
        outbox: Outbox | None = None,
    ) -> Tensor:
        assert self.links is not None
        trains = remote.trains and torch.is_grad_enabled()
        # Masks, positions, evaluations and the model's results stay exact.
        is_rounded = self._in_eight_bits and trains and not keeps and remote.is_floating_point()
        is_rounded = is_rounded and shape.numel() >= _LEAST_ROUNDED_VALUES and not remote.is_weight
        route = Route(
            self._group, remote.home, takers, shape, remote.dtype, remote.device, self.gate, outbox, is_rounded
        )
        value = value if self._group.rank == remote.home else None
        if isinstance(value, PlaceholderTensor):
            value = value.clone()
        if trains:
            links = self.links or [torch.empty(0, device=self._device, requires_grad=True)]
            copy, link = StageTransfer.apply(route, keeps, value, *links)
            self.links[:] = [link]
        else:
            copy = route.carry(value).detach()
        # Another kind of device may autocast to a dtype that this one's layers do not take.
        is_foreign = copy.dtype in self.halves and copy.dtype != self.halves[self._group.rank]
        result: Tensor = copy.float() if is_foreign else copy
        return result
