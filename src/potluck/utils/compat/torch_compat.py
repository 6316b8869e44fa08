"""PyTorch's private names. Most are looked up at the call, so a missing one breaks only one feature."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import _get_current_function_mode as current_function_mode
from torch.overrides import _pop_mode_temporarily as without_function_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import DataLoader, RandomSampler

from potluck.utils.optional import require

__all__ = [
    "FakeTensorMode",
    "TorchDispatchMode",
    "current_function_mode",
    "dispatch_modes",
    "tree_flatten",
    "tree_unflatten",
    "without_function_mode",
]

require("torch", "Potluck", "torch")

BatchNorm = nn.modules.batchnorm._BatchNorm
Convolution = nn.modules.conv._ConvNd
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
#: The lazy form of `torch.compiler.disable`, which would import the compiler at once.
disable_dynamo = torch._disable_dynamo
foreach_add_, foreach_mul_, foreach_div_ = torch._foreach_add_, torch._foreach_mul_, torch._foreach_div_

TO_COPY = torch.ops.aten._to_copy.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
#: Under this name, a compiled module holds the plain one.
COMPILED = "_orig_mod"
#: How the key ends under which `get_extra_state` is stored.
EXTRA_STATE = "_extra_state"
#: What autograd reads of a tensor, without its values.
AUTOGRAD_ATTRIBUTES = "_base", "_version", "_backward_hooks"
GLOO_THREAD = "gloo_tcp_loop"


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_view_of(tensor: Tensor, other: Tensor) -> bool:
    return tensor._base is not None and (tensor._base is other or tensor._base is other._base)


def sparse_indices(tensor: Tensor) -> Tensor:
    """Unlike `indices()`, it does not need a coalesced tensor."""
    return tensor._indices()


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def local_shard(dtensor: Any) -> Tensor:
    """Unlike `to_local()`, it adds nothing to the graph."""
    return dtensor._local_tensor  # type: ignore[no-any-return]


def storage_users(tensor: Tensor) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def can_swap_data(parameter: Tensor, values: Tensor) -> bool:
    """Whether `parameter.data = values` works, which it does not between all devices."""
    return torch._has_compatible_shallow_copy_type(parameter, values)


def tensor_without_storage(cls: type, shape: Any, **options: Any) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, **options)  # type: ignore[arg-type, unused-ignore]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table itself, in which a plain tensor can take a parameter's place."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """The tables themselves: of those before `forward`, and of those after."""
    return [module._forward_pre_hooks, module._forward_hooks]


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_compiled(module: nn.Module) -> bool:
    return COMPILED in module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def check_input_dim(norm: Any, input: Tensor) -> None:
    norm._check_input_dim(input)


def state_metadata(state: Any) -> dict[str, Any]:
    """The modules' versions, which a `state_dict` carries beside its items."""
    return getattr(state, "_metadata", {})


def set_state_metadata(state: Any, metadata: dict[str, Any]) -> None:
    state._metadata = metadata


def next_sequence_number() -> int:
    """Autograd numbers its nodes as it makes them."""
    return int(torch.autograd._get_sequence_nr())


def sequence_number_of(node: Any) -> int:
    return int(node._sequence_nr())


def current_autograd_node() -> Any:
    return torch._C._current_autograd_node()


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def operator_returns(operator: Any) -> Sequence[Any]:
    """The results in its schema; none for a higher-order operator."""
    return getattr(getattr(operator, "_schema", None), "returns", ())


def is_mutable(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def overload_packet(operator: Any) -> Any:
    return operator._overloadpacket


def cpu_has_avx512_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())  # type: ignore[attr-defined, unused-ignore]


def has_persistent_workers(loader: DataLoader[Any]) -> bool:
    """Whether they have been started."""
    return loader._iterator is not None


def keeps_own_iterator(loader: DataLoader[Any]) -> bool:
    """Apart from the one that torch keeps for persistent workers."""
    held = (value for name, value in vars(loader).items() if name != "_iterator")
    return any(isinstance(value, torch.utils.data.dataloader._BaseDataLoaderIter) for value in held)


def forget_workers(loader: DataLoader[Any]) -> None:
    """For a copy of a loader, which must not share the original's."""
    loader._iterator = None


def num_samples_given(sampler: RandomSampler) -> int | None:
    return sampler._num_samples


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def collectives_started() -> int:
    """On the default process group."""
    world: Any = dist.group.WORLD
    return int(world._get_sequence_number_for_group())


def ranks_of_each_group() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_group_ranks.values())


def demote_gloo_threads() -> None:
    """Keep Gloo's socket threads from preempting others.

    One that wakes while a sender holds its lock spins until the sender runs again. On a busy core that is a whole time
    slice, so a small collective takes two to three times as long.
    """
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").glob("*"):
            with contextlib.suppress(OSError):
                if (thread / "comm").read_text().startswith(GLOO_THREAD):
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def reduce_unused_parameters(module: Any) -> None:
    """Have FSDP send zeros for a parameter without a gradient. Left out, it would shift the others in the buffer."""
    if hasattr(module, "set_reduce_scatter_unused_params"):
        module.set_reduce_scatter_unused_params(True, recurse=False)
        return
    # Before torch 2.13.
    group = module._get_fsdp_state()._fsdp_param_group
    post_backward = group.post_backward

    def with_zeros(*args: Any) -> None:
        for whole in (getattr(parameter, "_unsharded_param", None) for parameter in group.fsdp_params):
            if whole is not None and whole.requires_grad and whole.grad is None:
                whole.grad = torch.zeros(whole.shape, dtype=whole.dtype, device=whole.device)
        post_backward(*args)

    group.post_backward = with_zeros
