"""Autocast for the fake device, with CUDA's rules for the common operators."""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
IN_HALF = "linear", "mm", "addmm", "bmm", "baddbmm", "matmul", "conv1d", "conv2d", "scaled_dot_product_attention"
IN_FP32 = "layer_norm", "group_norm", "mse_loss", "cross_entropy_loss", "nll_loss", "exp", "log", "rsqrt"


def install(device):
    """The libraries, which must be kept."""
    library, other_operators = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for operator in (getattr(aten, name).default for name in IN_HALF):
        library.impl(operator, _casting(operator, device, None), "AutocastPrivateUse1")
    for operator in (aten.softmax.int, aten.log_softmax.int, *(getattr(aten, name).default for name in IN_FP32)):
        library.impl(operator, _casting(operator, device, torch.float32), "AutocastPrivateUse1")
    other_operators.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library, other_operators


def _casting(operator, device, dtype):
    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(device)) if is_eligible else tensor

    def kernel(*args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        with torch.autocast(device, enabled=False):
            return operator(*args, **kwargs)

    return kernel
