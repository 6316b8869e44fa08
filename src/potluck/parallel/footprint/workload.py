"""A model and its batches, as they are traced and timed."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from potluck.hardware.placement import dtype_under
from potluck.parallel.footprint.four_bit import FourBitStandIn, is_four_bit
from potluck.utils.quantized import is_quantized, scales_of


@dataclass(frozen=True)
class Workload:
    """A model, and how to get a loss from it."""

    model: nn.Module
    #: Makes a batch of that many samples, on the current default device.
    batch: Callable[[int], Any]
    loss: Callable[[nn.Module, Any], Tensor]
    #: What the weights will be converted to, if anything.
    dtype: torch.dtype | None = None
    #: A fused loss is TRL's, and not Potluck's.
    has_trls_loss: bool = False

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        return dtype_under(self.dtype, tensor)

    def bytes_of(self, tensor: Tensor) -> int:
        return tensor.numel() * self.dtype_of(tensor).itemsize + sum(scale.nbytes for scale in scales_of(tensor))

    def rebuilt(self, make: Callable[[Tensor], Tensor], left_out: Iterable[nn.Module] = ()) -> nn.Module:
        """A copy of the model with other tensors. Running the model itself could leave fake ones in its caches."""
        memo: dict[int, Any] = {id(module): None for module in left_out}
        modules = list(_modules_of(self.model, memo))
        for module in modules:
            memo |= {id(b): make(b) for b in module.buffers(recurse=False) if id(b) not in memo}
            for parameter in [p for p in module.parameters(recurse=False) if id(p) not in memo]:
                memo[id(parameter)] = nn.Parameter(make(parameter), parameter.requires_grad)
                if is_quantized(parameter):
                    memo[id(vars(parameter)["quant_state"])] = None
        clone = copy.deepcopy(self.model, memo)
        for module in modules:
            # A replaced `forward` may hold the real module, which would then get fake gradients.
            vars(memo[id(module)]).pop("forward", None)
            if is_four_bit(module):
                FourBitStandIn(memo[id(module)])
        return clone.train()


def _modules_of(module: nn.Module, left_out: dict[int, Any]) -> Iterable[nn.Module]:
    if id(module) not in left_out:
        yield module
        for child in module.children():
            yield from _modules_of(child, left_out)
