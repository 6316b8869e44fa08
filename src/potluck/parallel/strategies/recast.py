"""Autocast keeps a half-precision copy of each weight for backward, which under `shard` adds up to half a model on
every device. These layers make that copy again in backward instead, when the weight has been gathered again."""

from typing import Any

import torch
from torch import Tensor, nn

from potluck.utils.compat import torch_compat
from potluck.utils.patching import ForwardPatch


def recast_in_backward(model: nn.Module) -> None:
    for module in model.modules():
        # GPT-2's Conv1D is a linear layer.
        is_product = isinstance(module, nn.Linear | torch_compat.Convolution) or type(module).__name__ == "Conv1D"
        if is_product and "weight" in torch_compat.own_parameters(module) and "forward" not in vars(module):
            _Recast(module)


class _Recast(ForwardPatch):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parameters = torch_compat.own_parameters(self.module)
        weight = parameters["weight"]
        if weight.dtype != torch.float32 or not torch.is_autocast_enabled(weight.device.type):
            return self.__wrapped__(*args, **kwargs)
        dtype = torch.get_autocast_dtype(weight.device.type)
        parameters["weight"] = weight.to(dtype)
        address = parameters["weight"].untyped_storage().data_ptr()

        def pack(tensor: Tensor) -> Any:
            is_weight = tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() == address
            return (tensor.shape, tensor.stride(), tensor.storage_offset()) if is_weight else tensor.detach()

        def unpack(packed: Any) -> Tensor:
            return packed if isinstance(packed, Tensor) else weight.detach().to(dtype).as_strided(*packed)

        try:
            # Activation checkpointing has hooks of its own, and keeps nothing.
            if torch_compat.has_saved_tensor_hooks():
                return self.__wrapped__(*args, **kwargs)
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                return self.__wrapped__(*args, **kwargs)
        finally:
            parameters["weight"] = weight
