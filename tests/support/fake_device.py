"""An accelerator for machines that have none. It holds real values and, like a GPU, rejects misplaced tensors."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "fake"
aten = torch.ops.aten
# As on CUDA: copies cross devices, and indices may be on the CPU.
MAY_MIX = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}
_libraries = []
#: Copies to and from the device, each of which would make a GPU's host wait.
copies = [0]


class OnFake(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=f"{NAME}:0", **layout)
        self.values_on_cpu = values
        return self

    def __repr__(self):
        return f"OnFake({self.values_on_cpu})"

    def tolist(self):
        return self.values_on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for arg in tree_leaves((args, kwargs)):
            if isinstance(arg, torch.Tensor) and not isinstance(arg, cls) and arg.dim() and func not in MAY_MIX:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got fake and cpu")
        leaves_device = kwargs.get("device") == torch.device("cpu")
        plain_args, plain_kwargs = tree_map(_on_cpu, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        crosses = func is aten.copy_.default and isinstance(args[0], cls) != isinstance(args[1], cls)
        copies[0] += leaves_device or crosses or func is aten._local_scalar_dense.default
        if leaves_device:
            return result
        if func is aten.copy_.default:
            return args[0]
        if result is None:
            return None
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, cls, result))


def _on_cpu(arg):
    if isinstance(arg, torch.device):
        return torch.device("cpu")
    return arg.values_on_cpu if isinstance(arg, OnFake) else arg


class Module:
    """What `torch.fake` offers, as `torch.cuda` does."""

    def is_available(self):
        return True

    is_initialized = is_available

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, index):
        return torch.device(NAME, index)

    def get_amp_supported_dtype(self):
        return [torch.float16]


def install():
    """For the rest of this process, torch sees one accelerator."""
    _setup_privateuseone_for_python_backend(NAME, backend_module=Module())
    library = torch.library.Library("aten", "IMPL")
    for factory in (aten.empty.memory_format, aten.empty_strided.default):

        def make(*args, factory=factory, **kwargs):
            return OnFake(factory(*args, **{**kwargs, "device": torch.device("cpu")}))

        library.impl(factory, make, "PrivateUse1")
    library.impl(aten.linear.default, _autocast_linear, "AutocastPrivateUse1")
    library.impl(aten.mm.default, _autocast_mm, "AutocastPrivateUse1")
    other_operators = torch.library.Library("_", "IMPL")
    other_operators.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _libraries.extend([library, other_operators])


def _autocast_mm(left, right):
    with torch.autocast(NAME, enabled=False):
        return aten.mm(*(tensor if tensor.dtype == torch.float64 else tensor.half() for tensor in (left, right)))


def _autocast_linear(*tensors):
    with torch.autocast(NAME, enabled=False):
        return aten.linear(*(None if tensor is None else tensor.half() for tensor in tensors))
