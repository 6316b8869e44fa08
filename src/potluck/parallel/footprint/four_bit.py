"""Linear layers with 4-bit weights, as far as their memory and arithmetic go. It needs no bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn

from potluck.parallel.memory.logits import find_head
from potluck.parallel.memory.loss import product_dtype
from potluck.utils.patching import ForwardPatch
from potluck.utils.quantized import is_quantized


def shrink_to_four_bits(model: nn.Module) -> None:
    """The frozen linear layers but the last, as transformers loads them with nf4 and double quantisation."""
    head = find_head(model)
    for module in model.modules():
        # GPT-2's Conv1D is a linear layer.
        is_conv1d = type(module).__name__ == "Conv1D"
        if module is not head and (is_conv1d or isinstance(module, nn.Linear)):
            layer: Any = module
            if not layer.weight.requires_grad:
                layer.out_features, layer.in_features = layer.weight.shape[:: -1 if is_conv1d else 1]
                count = layer.weight.numel()
                # A byte of scale for each 64 weights, and a float for each 256 of those.
                packed = torch.empty(count // 2 + count // 64 + count // 4096, 1, dtype=torch.uint8, device="meta")
                layer.weight = nn.Parameter(packed, requires_grad=False)


def is_four_bit(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None) if next(module.children(), None) is None else None
    is_packed = isinstance(weight, Tensor) and (weight.dtype == torch.uint8 or is_quantized(weight))
    return is_packed and hasattr(module, "out_features")


class FourBitStandIn(ForwardPatch):
    def __call__(self, x: Tensor) -> Tensor:
        layer: Any = self.module
        inner = x.to(getattr(layer, "compute_dtype", None) or product_dtype(x))
        product: Tensor = _Product.apply(inner, layer.out_features)
        return product.to(x.dtype)


class _Product(torch.autograd.Function):
    """The weight is unpacked for each product, and nothing is kept for backward."""

    @staticmethod
    def forward(context: Any, x: Tensor, outputs: int) -> Tensor:
        context.inputs = x.shape[-1]
        return x @ x.new_zeros(x.shape[-1], outputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ gradient.new_zeros(gradient.shape[-1], context.inputs), None
