"""An accelerator for machines that have none. It holds real values, and is as strict as a GPU.

It rejects misplaced tensors, has its own generator and autocast, and takes foreach kernels by default. A copy that does
not block arrives only when the host waits, or on a second stream when the first waits for it. `waits` and `copies` list
where the host waited and what crossed the bus.
"""

import collections
import contextlib
import copy
import os
import sys
import threading
import types
import weakref

import torch
from torch.utils import _foreach_utils, backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from support import fake_autocast, fake_collectives

NAME = "fake"
#: Not in torch 2.9.
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
aten = torch.ops.aten
# As on CUDA: copies cross devices, and indices may be on the CPU.
MAY_MIX = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}
#: The host needs their values, or the shape of their result.
READS = {"_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "_unique2", "allclose", "bincount"}

#: The place of each wait for the device, and of each copy to or from it, as `package/file.py:function`.
waits, copies = [], []
_settings = types.SimpleNamespace(float64=True, stream=None)
_generator = torch.Generator()
#: What the device still has to do, in order.
_queue = collections.deque()
_lock = threading.RLock()
_libraries = []


class OnFake(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype in (torch.float64, torch.complex128) and not _settings.float64:
            raise TypeError("Cannot convert a fake Tensor to float64 dtype, as the device doesn't support float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=f"{NAME}:0", **layout)
        self.values_on_cpu = values
        return self

    def __repr__(self):
        return f"OnFake({self.values_on_cpu})"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.values_on_cpu.data_ptr()

    def __deepcopy__(self, memo):
        """torch's own would take that pointer for the wrapper's."""
        clone = memo[id(self)] = OnFake(self.values_on_cpu.clone()).requires_grad_(self.requires_grad)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            target = torch.empty_like(
                args[0].values_on_cpu, dtype=kwargs.get("dtype"), pin_memory=kwargs.get("non_blocking")
            )
            return _cross(target, args[0], kwargs.get("non_blocking"))
        if func is aten.copy_.default and isinstance(args[0], cls) != isinstance(args[1], cls):
            return _cross(*args, **kwargs)
        for arg in tree_leaves((args, kwargs)):
            if isinstance(arg, torch.Tensor) and not isinstance(arg, cls) and arg.dim():
                if func not in MAY_MIX:
                    raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got fake and cpu")
                _wait(is_copy=True)
        masks = (index for index in args[1] if index is not None) if func in MAY_MIX - {aten.copy_.default} else ()
        if func.overloadpacket.__name__ in READS or any(index.dtype == torch.bool for index in masks):
            _wait(is_copy=func is aten._local_scalar_dense.default)
        leaves_device = kwargs.get("device") == torch.device("cpu")
        plain_args, plain_kwargs = tree_map(_on_cpu, (args, kwargs))
        with _own_generator() if torch.Tag.nondeterministic_seeded in func.tags else contextlib.nullcontext():
            result = func(*plain_args, **plain_kwargs)
        if leaves_device or result is None:
            return result
        if func is aten.copy_.default:
            return args[0]
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, cls, result))


def _on_cpu(arg):
    if isinstance(arg, torch.device):
        return torch.device("cpu")
    return arg.values_on_cpu if isinstance(arg, OnFake) else arg


def _cross(target, source, non_blocking=False):
    """Only a copy with pinned memory can go on without the host."""
    is_download = isinstance(source, OnFake)
    if not non_blocking or not (target if is_download else source).is_pinned():
        _wait(is_copy=True)
        _on_cpu(target).copy_(_on_cpu(source))
        return target
    copies.append(_place())
    values = _on_cpu(source).detach().clone()
    if is_download:
        target.data.fill_(torch.nan if target.is_floating_point() else 113)
        _queue.append(lambda: target.data.copy_(values))
    else:
        if _settings.stream is None:
            target.values_on_cpu.copy_(values)
        else:
            _settings.stream.start_upload(target, values)
        message = "pinned memory was changed before the device had read it"
        _queue.append(lambda: torch.testing.assert_close(source, values, atol=0, rtol=0, equal_nan=True, msg=message))
    return target


def _wait(is_copy=False, until=None):
    waits.append(_place())
    copies.extend(waits[-1:] * is_copy)
    _catch_up(until)


def _catch_up(until=None):
    with _lock, torch.inference_mode():
        while until in _queue if until else _queue:
            _queue.popleft()()


def _place():
    """The innermost call that is neither torch's nor this file's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals["__name__"].startswith(("torch.", __name__)):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_code.co_name}"


@contextlib.contextmanager
def _own_generator():
    with _lock, torch.random.fork_rng([], device_type=NAME):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


class Event:
    def record(self, stream=None):
        self._was_asked = False
        _queue.append(self)

    def __call__(self):
        pass

    def query(self):
        """The device gets there just after the host has first asked."""
        if self._was_asked:
            _catch_up(self)
        self._was_asked = True
        return self not in _queue

    def synchronize(self):
        if self in _queue:
            _wait(until=self)


class Stream:
    """A second stream, for uploads. An event of its own is the uploads that came before it."""

    def __init__(self, device):
        self._uploads, self._has_waited = [], False

    def wait_stream(self, stream):
        self._has_waited = True

    def start_upload(self, target, values):
        assert self._has_waited, "the first stream may still use this memory"
        target.values_on_cpu.fill_(torch.nan if target.is_floating_point() else 113)
        upload = [target.values_on_cpu, values]
        self._uploads.append(upload)

        def check():
            assert not upload, "memory was freed while a second stream wrote to it"

        weakref.finalize(target, _queue.append, check)

    def record_event(self):
        uploads, self._uploads, self._has_waited = self._uploads, [], False
        return uploads


class Module:
    """What `torch.fake` offers, as `torch.cuda` does. It stands for its first stream too."""

    Event, Stream = Event, Stream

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
        # Not the CPU's numbers, as on a GPU.
        _generator.manual_seed((seed + 0x9E3779B9) % 2**64)

    manual_seed = manual_seed_all

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def device(self, index):
        return torch.device(NAME, index)

    def get_device_properties(self, device=None):
        """Each rank has a card of its own."""
        return types.SimpleNamespace(uuid=os.environ.get("RANK"))

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def current_stream(self, device=None):
        return self

    @contextlib.contextmanager
    def stream(self, stream):
        _settings.stream = stream
        try:
            yield
        finally:
            _settings.stream = None

    def wait_event(self, uploads):
        for upload in uploads:
            torch.Tensor.copy_(*upload)
            upload.clear()

    def synchronize(self, device=None):
        _wait()


def install(float64=True, direct=None):
    """For the rest of this process, torch sees one accelerator. `direct` is a mode of `fake_collectives`."""
    _settings.float64 = float64
    _generator.seed()
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend_module=Module())
    library = torch.library.Library("aten", "IMPL")
    for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):

        def make(*args, factory=factory, **kwargs):
            return OnFake(factory(*args, **{**kwargs, "device": torch.device("cpu")}))

        library.impl(factory, make, "PrivateUse1")
    # `torch.tensor` copies with tensor subclasses switched off.
    library.impl(aten._copy_from.default, lambda source, target, *late: _cross(target, source, *late), "PrivateUse1")
    _libraries.extend([library, *fake_autocast.install(NAME)])
    for kinds in (
        _foreach_utils._foreach_supported_types,
        sys.modules["torch.optim.optimizer"]._foreach_supported_types,
    ):
        kinds.append(OnFake)
    _install_pinned_memory()
    torch.accelerator.empty_cache = lambda: None
    if direct is not None:
        fake_collectives.install(NAME, direct)


def _install_pinned_memory():
    def pinning(make):
        def make_pinned(*args, pin_memory=False, **options):
            tensor = make(*args, **options)
            if pin_memory:
                tensor.untyped_storage().is_pinned_for_fake = True
            return tensor

        return make_pinned

    torch.empty, torch.empty_like = pinning(torch.empty), pinning(torch.empty_like)
    torch.Tensor.is_pinned = lambda self: self.is_cpu and hasattr(self.untyped_storage(), "is_pinned_for_fake")
    torch.Tensor.pin_memory = lambda self: torch.empty_like(self, pin_memory=True).copy_(self)
