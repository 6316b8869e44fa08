"""Cross-entropy of a linear layer's output, a few rows at a time."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils.checkpoint import checkpoint

from potluck.utils.errors import SettingError

#: Logits held at a time: 48 MiB in fp32.
_VALUES_AT_A_TIME = 12 << 20


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute `cross_entropy(linear(hidden, weight, bias), target)`, without ever holding all the logits.

    It follows autocast.

    Args:
        hidden: `[..., features]`.
        weight: the output layer's, `[classes, features]`.
        target: a class number for each row of `hidden`.
        bias: the output layer's, if it has one.
        ignore_index: a target that does not count.
        reduction: `mean` or `sum`.
        label_smoothing: as for `cross_entropy`.

    Raises:
        PotluckError: the shapes do not fit, the target is not whole numbers, or the reduction is another.
    """
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    if has_torch_function(operands := (hidden, weight, target, bias)):
        result: Tensor = handle_torch_function(linear_cross_entropy, operands, *operands, **options)
        return result
    if reduction not in ("mean", "sum"):
        raise SettingError(f"reduction is {reduction!r}; use 'mean' or 'sum'.")
    if weight.dim() != 2 or hidden.shape != (*target.shape, weight.shape[1]) or target.is_floating_point():
        raise SettingError(
            f"linear_cross_entropy got hidden {list(hidden.shape)}, weight {list(weight.shape)} and a {target.dtype} "
            f"target {list(target.shape)}; use [..., features], [classes, features] and whole numbers of shape [...]."
        )
    dtype, target = product_dtype(hidden), target.reshape(-1).long()
    arguments = hidden.reshape(-1, weight.shape[1]).to(dtype), weight, target, bias, ignore_index, label_smoothing
    with torch.autocast(hidden.device.type, enabled=False):
        # The libraries make the gradients in forward, where fp16's loss scale cannot protect them yet.
        if hidden.is_cuda and dtype in (torch.float32, torch.bfloat16) and len(target) and _has_liger():
            total = with_triton(*arguments)
        elif dtype.itemsize >= 4 and not label_smoothing and len(target) and _torch_can():
            total = _with_torch(*arguments)
        else:
            total = by_recomputing(*arguments)
    return total / (target != ignore_index).sum() if reduction == "mean" else total


def product_dtype(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def with_triton(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignored: int, smoothing: float
) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    total: Tensor = liger_fused_linear_cross_entropy(
        hidden.contiguous(),
        weight.to(hidden.dtype),
        target,
        None if bias is None else bias.to(hidden.dtype),
        ignore_index=ignored,
        label_smoothing=smoothing,
        reduction="sum",
        accum_dtype=torch.float32,
    )
    return total.float()


def by_recomputing(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignored: int, smoothing: float
) -> Tensor:
    def loss_of(rows: Tensor, labels: Tensor) -> Tensor:
        # Cast for each chunk, so that the chunks' gradients add up in the weight's own precision.
        logits = functional.linear(rows, weight.to(rows.dtype), None if bias is None else bias.to(rows.dtype))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return functional.cross_entropy(
            logits, labels, ignore_index=ignored, reduction="sum", label_smoothing=smoothing
        )

    chunks = zip(hidden.split(rows_at_a_time(weight)), target.split(rows_at_a_time(weight)), strict=True)
    return torch.stack([checkpoint(loss_of, *c, use_reentrant=False, preserve_rng_state=False) for c in chunks]).sum()


def _with_torch(hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignored: int, _: float) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions(
        batch_chunk_size=min(rows_at_a_time(weight), len(target)), chunking_method=None, allow_retain_graph=True
    )
    return functional.linear_cross_entropy(
        hidden, weight, target, linear_bias=bias, reduction="sum", ignore_index=ignored, options=options
    )


def rows_at_a_time(weight: Tensor) -> int:
    return max(64, _VALUES_AT_A_TIME // len(weight))


def _torch_can() -> bool:
    return hasattr(torch.nn, "LinearCrossEntropyOptions")


@functools.cache
def _has_liger() -> bool:
    return all(map(importlib.util.find_spec, ("liger_kernel", "triton")))
