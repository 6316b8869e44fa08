"""One rank's backward on its weighted loss. `StepEngine` and `DDPStyleBackward` differ only in how they accumulate."""

from collections.abc import Callable

import torch
from torch import Tensor

from potluck.data.shares import Share
from potluck.parallel.batchnorm import stop_nan_in_backward
from potluck.parallel.reducer import GradientReducer


def has_gradients_to_give(reducer: GradientReducer, weight: float, share: Share | None) -> bool:
    """Other ranks' gradients may pass through this rank's samples, even at a weight of zero."""
    is_filler = share is not None and share.size == 0
    return weight > 0 or (reducer.exchanges_in_backward and not is_filler)


def weighted_backward(
    reducer: GradientReducer,
    loss: Tensor,
    weight: float,
    factor: float,
    contributes: bool,
    backward: Callable[[Tensor], object],
) -> None:
    """Call `backward` on `loss * factor`.

    Args:
        weight: what the loss counts for. At zero the loss may be NaN, as the mean of nothing is.
        contributes: if not, the rank only takes part in the collectives, and `p.grad` stays as it was.
    """
    strategy, registry = reducer.strategy, reducer.registry
    # Dropped afterwards, since multiplying by zero would keep a NaN.
    earlier = None if contributes or strategy.sums_in_backward else registry.take_gradients()
    if not weight and reducer.exchanges_in_backward:
        stop_nan_in_backward(loss)
    if weight or loss.requires_grad:
        # Through fp32, because a large loss scale is not an fp16 number.
        weighted = loss.to(torch.promote_types(loss.dtype, torch.float32)) * (factor * strategy.loss_factor)
        strategy.backward(lambda: backward(weighted), contributes)
    if earlier is not None:
        registry.take_gradients()
        registry.add_gradients(earlier)
