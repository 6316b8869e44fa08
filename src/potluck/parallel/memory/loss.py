"""Cross-entropy of a linear layer's output, a few rows at a time."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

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

    def total_of(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        options = {"ignore_index": ignored, "label_smoothing": smoothing, "accum_dtype": torch.float32}
        total: Tensor = liger_fused_linear_cross_entropy(hidden, weight, target, bias, reduction="sum", **options)
        return total.float()

    operands = hidden.contiguous(), weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    if not torch.is_grad_enabled() or not any(part is not None and part.requires_grad for part in operands):
        return total_of(*operands)
    total: Tensor = _GradientsAtOnce.apply(total_of, *operands)
    return total


class _GradientsAtOnce(torch.autograd.Function):
    """Runs a loss's own backward just once, with every input wanting a gradient.

    liger makes the head's gradients only if `hidden` wants one too, and its backward scales what it saved in place.
    """

    @staticmethod
    def forward(context: Any, total_of: Callable[..., Tensor], hidden: Tensor, *head: Tensor | None) -> Tensor:
        wanted = True, *context.needs_input_grad[2:]
        leaves = [
            p if p is None else p.detach().requires_grad_(w) for p, w in zip((hidden, *head), wanted, strict=True)
        ]
        # Activation checkpointing's hooks must not reach this inner graph.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda part: part, lambda part: part):
            total = total_of(*leaves)
            total.backward()
        context.save_for_backward(*(None if leaf is None else leaf.grad for leaf in leaves))
        return total.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if part is None else part * gradient for part in context.saved_tensors)


def by_recomputing(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignored: int, smoothing: float
) -> Tensor:
    def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return functional.cross_entropy(
            logits, labels, ignore_index=ignored, reduction="sum", label_smoothing=smoothing
        )

    total: Tensor = _Recomputed.apply(hidden, weight, bias, target, loss_of)
    return total


class _Recomputed(torch.autograd.Function):
    """Backward makes each chunk's logits again. The head is cast once each way, and its gradient summed in fp32."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, loss_of: Any
    ) -> Tensor:
        context.save_for_backward(hidden, weight, bias, target)
        context.loss_of, head = loss_of, _cast(weight, bias, hidden.dtype)
        chunks = _chunks(hidden, target, weight)
        return torch.stack([loss_of(functional.linear(rows, *head), labels) for rows, labels in chunks]).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target = context.saved_tensors
        head, wide = _cast(weight, bias, hidden.dtype), torch.promote_types(hidden.dtype, torch.float32)
        of_weight, of_bias = (
            torch.zeros_like(part, dtype=wide) if wanted else None
            for part, wanted in zip((weight, bias), context.needs_input_grad[1:3], strict=True)
        )
        of_hidden, is_differentiated = [], torch.is_grad_enabled()
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, labels in _chunks(hidden, target, weight):
                logits = functional.linear(rows, *head).requires_grad_()
                with torch.enable_grad():
                    loss = context.loss_of(logits, labels)
                (of_logits,) = torch.autograd.grad(loss, logits, gradient, create_graph=is_differentiated)
                if context.needs_input_grad[0]:
                    of_hidden.append(of_logits @ head[0])
                if of_weight is not None:
                    of_weight.add_(of_logits.T @ rows)
                if of_bias is not None:
                    of_bias.add_(of_logits.sum(0, dtype=wide))
        return torch.cat(of_hidden) if of_hidden else None, of_weight, of_bias, None, None


def _cast(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    return weight.to(dtype), None if bias is None else bias.to(dtype)


def _chunks(hidden: Tensor, target: Tensor, weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    rows = rows_at_a_time(len(weight), on_gpu=not weight.is_cpu)
    return zip(hidden.split(rows), target.split(rows), strict=True)


def _with_torch(hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignored: int, _: float) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions(
        batch_chunk_size=min(rows_at_a_time(len(weight), not weight.is_cpu), len(target)),
        chunking_method=None,
        allow_retain_graph=True,
    )
    return functional.linear_cross_entropy(
        hidden, weight, target, linear_bias=bias, reduction="sum", ignore_index=ignored, options=options
    )


def rows_at_a_time(classes: int, on_gpu: bool) -> int:
    """Each chunk reads the whole head, and a GPU needs more rows to hide that."""
    return max(256 if on_gpu else 64, _VALUES_AT_A_TIME // classes)


def _torch_can() -> bool:
    return hasattr(torch.nn, "LinearCrossEntropyOptions")


@functools.cache
def _has_liger() -> bool:
    return all(map(importlib.util.find_spec, ("liger_kernel", "triton")))
