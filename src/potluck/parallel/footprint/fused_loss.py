"""The memory and arithmetic of a fused loss, whose chunks would be too many to trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from potluck.parallel.memory.loss import rows_at_a_time

_TRLS_CLASSES_AT_A_TIME = 32768


def own_chunk(rows: Tensor, weight: Tensor, on_gpu: bool) -> list[Tensor]:
    """What `linear_cross_entropy` holds at once. Half-precision logits have three tensors in fp32 beside them."""
    shape = rows_at_a_time(len(weight), on_gpu), len(weight), 7 if rows.itemsize == 2 else 1
    return [weight.to(rows.dtype), weight.new_empty(shape, dtype=rows.dtype)]


def trls_chunk(rows: Tensor, weight: Tensor, on_gpu: bool) -> list[Tensor]:
    """TRL takes some classes at a time. Off CUDA, it widens their logits and weights to fp32."""
    part = weight[:_TRLS_CLASSES_AT_A_TIME].to(rows.dtype)
    logits = part.new_empty(len(rows), len(part))
    return [part, logits] if on_gpu else [part, logits, part.float(), logits.float()]


class FusedLossStandIn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, chunk: Callable[..., list[Tensor]]) -> Tensor:
        rows, trains = hidden.reshape(-1, weight.shape[1]), context.needs_input_grad[1]
        held = chunk(rows, weight)
        # As many multiplications as the logits and their gradients take, with no large result.
        for _ in range(2 + trains):
            weight.new_empty(len(rows), 1).expand(-1, len(weight)) @ weight
        context.save_for_backward(torch.empty_like(hidden), torch.empty_like(weight) if trains else None)
        return held[-1].sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else part * gradient.to(part.dtype) for part in context.saved_tensors), None
