"""Copies between the CPU and a device.

A plain copy makes the host wait until the device has done all its queued work. One with pinned memory does not.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from potluck.hardware import float64
from potluck.utils import tree
from potluck.utils.compat.torch_compat import tree_flatten, tree_unflatten
from potluck.utils.log import Notes
from potluck.utils.placeholder import PlaceholderTensor

_T = TypeVar("_T")
_WITHOUT_PINNING = ("cpu", "meta", "mps", "xla")


def staging_like(tensor: Tensor, device: torch.device) -> Tensor:
    """An empty CPU tensor for copies to or from `device`."""
    if device.type not in _WITHOUT_PINNING:
        try:
            return torch.empty_like(tensor, device="cpu", pin_memory=True)
        except RuntimeError:
            # Windows and WSL limit pinned memory. Copies then block, and are still right.
            pass
    return torch.empty_like(tensor, device="cpu")


def copy_to_device(target: Tensor, source: Tensor) -> None:
    """`source` must not change afterwards, since the device may read it later."""
    target.copy_(source, non_blocking=target.device.type not in _WITHOUT_PINNING and source.is_pinned())


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without a wait."""
    if device.type in _WITHOUT_PINNING or not tensor.is_cpu or type(tensor) is not Tensor or not _is_dense(tensor):
        return tensor.to(device)
    pinned = tensor if tensor.is_pinned() else staging_like(tensor, device).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor's values, in memory that `device` can read by itself, if it has such."""
    if device.type in _WITHOUT_PINNING or not tensor.is_cpu or tensor.is_pinned():
        return tensor
    staged = staging_like(tensor, device)
    return staged.copy_(tensor) if staged.is_pinned() else tensor


class Upload:
    """Copies of CPU tensors, on their way to a device. On a GPU they travel while it does the work queued after them.

    Their memory belongs to the stream that computes. With `record_stream` instead, it could be used again only once
    the device had caught up, and a host that runs ahead would fill the device with copies.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._copies = [torch.empty_like(tensor, device=device) for tensor in tensors]
        self._join: Callable[[], object] = lambda: None
        if device.type in _WITHOUT_PINNING:
            self._start(tensors)
            return
        module, side = torch.get_device_module(device), _upload_stream(device)
        current = module.current_stream(device)
        # Queued work may still use that memory.
        side.wait_stream(current)
        with module.stream(side):
            self._start(tensors)
        # Also if nobody waits, since the memory is then free for other tensors.
        self._join = join = weakref.finalize(self, current.wait_event, side.record_event())
        join.atexit = False

    def wait(self) -> list[Tensor]:
        """It is the device that waits, not the host."""
        self._join()
        return self._copies

    def _start(self, tensors: Sequence[Tensor]) -> None:
        for copy, tensor in zip(self._copies, tensors, strict=True):
            copy_to_device(copy, tensor)


@functools.cache
def _upload_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


class Download:
    """Copies of one device's tensors, on their way to the CPU. Those that are there already are not copied."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._event: Any = None
        self._copies = [self._start(tensor.detach()) for tensor in tensors]
        if self._event is not None:
            self._event.record()

    def done(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> list[Tensor]:
        if self._event is not None:
            self._event.synchronize()
        return self._copies

    def _start(self, tensor: Tensor) -> Tensor:
        # A split model's placeholders fetch their values only for `cpu()`.
        if tensor.device.type in _WITHOUT_PINNING or isinstance(tensor, PlaceholderTensor) or not _is_dense(tensor):
            return tensor.cpu()
        module = torch.get_device_module(tensor.device)
        # An event is recorded on the current device.
        is_current = tensor.device.index == module.current_device()
        self._event = self._event or module.Event()
        return staging_like(tensor, tensor.device).copy_(tensor, non_blocking=is_current)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def move_together(nested: _T, device: torch.device | str) -> _T:
    """One copy for each dtype, and one wait at most. `nested` holds any values, in lists, tuples and dicts."""
    leaves, structure = tree_flatten(nested)
    target, alike = torch.device(device), defaultdict[object, list[int]](list)
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.device != target:
            alike[leaf.device, leaf.dtype].append(number)
    if not alike:
        return nested
    flats = [torch.cat([leaves[number].reshape(-1) for number in numbers]) for numbers in alike.values()]
    flats = Download(flats).wait() if target.type == "cpu" else [upload(flat, target) for flat in flats]
    for numbers, flat in zip(alike.values(), flats, strict=True):
        for number, part in zip(numbers, flat.split([leaves[number].numel() for number in numbers]), strict=True):
            leaves[number] = part.view(leaves[number].shape)
    moved: _T = tree_unflatten(leaves, structure)
    return moved


def to_device(batch: Any, device: torch.device, notes: Notes | None = None) -> Any:
    """A batch of any shape. With `notes`, float64 is narrowed for a device that has none."""

    def move(leaf: Any, look_inside: bool = True) -> Any:
        if isinstance(leaf, Tensor):
            return upload(leaf if notes is None else float64.narrowed_for(device, leaf, "a batch", notes), device)
        if isinstance(leaf, type):
            return leaf
        if callable(getattr(leaf, "to", None)):
            moved = leaf.to(device)
            return leaf if moved is None else moved
        if look_inside and hasattr(leaf, "__dict__"):
            fields = vars(leaf)
            moved = tree.map_leaves(lambda part: move(part, look_inside=False), fields)
            return leaf if moved is fields else tree.rebuilt(leaf, moved)
        return leaf

    return tree.map_leaves(move, batch)
