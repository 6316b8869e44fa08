"""What `run.gather` returns for a tensor that has a gradient: the global batch's rows, as part of the graph."""

import copy
from typing import Any

import torch
from torch import Tensor

from potluck.distributed.communicator import Communicator
from potluck.utils.compat import torch_compat
from potluck.utils.placeholder import PlaceholderTensor


class GatheredTensor(Tensor):
    """Scripts may take it for a detached tensor, so whatever needs one detaches it."""

    def _detached(self) -> Tensor:
        with torch_compat.DisableTorchFunctionSubclass():
            return self.detach()

    def numpy(self, **options: Any) -> Any:
        return self._detached().numpy(**options)

    def __array__(self, *args: Any, **options: Any) -> Any:
        return self._detached().__array__(*args, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._detached().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._detached(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._detached())

    def __format__(self, specification: str) -> str:
        return format(self._detached(), specification)


class _Attach(torch.autograd.Function):
    """Every rank's loss may use this rank's rows, so their gradient is the sum over the ranks."""

    @staticmethod
    def forward(context: Any, own: Tensor, joined: Tensor, rows: slice, comm: Communicator) -> Tensor:
        context.rows, context.comm, context.shape = rows, comm, own.shape
        return joined.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wide = torch.promote_types(gradient.dtype, torch.float32)
        total = gradient.as_subclass(Tensor).to(wide, copy=True, memory_format=torch.contiguous_format)
        context.comm.all_gather_bytes(f"the gradient of run.gather ({total.numel()})")
        context.comm.all_reduce(total).wait()
        mine = total[context.rows]
        if not len(mine):
            return gradient.new_zeros(context.shape), None, None, None
        # Without what `pad` added.
        unpadded = mine[tuple(map(slice, context.shape))].view(context.shape)
        return unpadded.to(gradient.dtype), None, None, None


def attach(own: Tensor, joined: Tensor, rows: slice, comm: Communicator) -> Tensor:
    """`joined` holds `own` in these `rows`; a filler has none. `comm` has a rank for each share."""
    if isinstance(own, PlaceholderTensor):
        # A split model's wide result has no graph until it has come to this rank.
        own = torch.zeros(own.shape, dtype=own.dtype, device=own.device).add_(own)
    attached: Tensor = _Attach.apply(own, joined, rows, comm)
    return attached.as_subclass(GatheredTensor)
