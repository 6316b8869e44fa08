"""Finds out by trial whether a layer gives the same result on pieces of a batch as on the whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from potluck.parallel.strategies.split.pipeline import Cut
from potluck.parallel.strategies.split.remote_tensor import leaves, map_leaves, own_values
from potluck.utils.placeholder import PlaceholderTensor

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
#: Other kernels serve other shapes, and round otherwise.
_TOLERANCE_IN_HALF, _TOLERANCE = 3e-2, 1e-4


def kind_of_call(layer: Any, cut: Cut) -> tuple[Any, ...]:
    """One trial holds for all calls of a kind. A mask whose length happens to be the batch's makes another kind."""
    operands = tuple(leaf.dim() if isinstance(leaf, Tensor) else type(leaf) for leaf in leaves((cut.args, cut.kwargs)))
    return id(layer), bool(getattr(layer, "training", True)), tuple(cut.kwargs), operands, cut.is_cut


def treats_samples_apart(layer: Any, function: Callable[..., Any], cut: Cut) -> bool:
    """On the rank that holds the layer, with whole operands. It leaves the layer as it was."""
    modules = list(layer.modules()) if isinstance(layer, nn.Module) else []
    attributes = [dict(vars(module)) for module in modules]
    buffers = [(buffer, buffer.clone()) for buffer in layer.buffers()] if modules else []
    try:
        with torch.no_grad(), _WithoutDropout():
            return _compare(function, cut, modules) and all(torch.equal(*pair) for pair in buffers)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        # It needs the whole batch's shape, or finite values.
        return False
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
        for module, earlier in zip(modules, attributes, strict=True):
            vars(module).clear()
            vars(module).update(earlier)


def _compare(function: Callable[..., Any], cut: Cut, modules: list[nn.Module]) -> bool:
    """One sample is NaN in the whole, and so reaches whatever depends on it, even through weights that are zero."""
    spoilt, flags = (sum(cut.sizes) - 1) // 2, iter(cut.is_cut)

    def with_nan(leaf: Any) -> Any:
        value = own_values(leaf)
        if not next(flags) or not value.is_floating_point():
            return value
        value = value.clone()
        value[spoilt] = torch.nan
        return value

    args, kwargs = map_leaves(with_nan, (cut.args, cut.kwargs))
    whole, state, operands, start = leaves(function(*args, **kwargs)), _state_of(modules), cut.operands(), 0
    if not all(leaf.shape[:1] == (sum(cut.sizes),) for leaf in whole if isinstance(leaf, Tensor)):
        return False
    for number, size in enumerate(cut.sizes):
        originals, flags = operands(number), iter(cut.is_cut)
        args, kwargs = map_leaves(lambda leaf: leaf.clone() if next(flags) else leaf, originals)  # noqa: B023
        given, part = leaves((args, kwargs)), leaves(function(*args, **kwargs))
        pairs = zip(given, leaves(originals), cut.is_cut, strict=True)
        if any(is_cut and not torch.equal(now, before) for now, before, is_cut in pairs) or _is_view(part, given):
            return False
        sound = [row for row in range(size) if start + row != spoilt]
        if not all(_agree(*pair, slice(start, start + size), sound) for pair in zip(whole, part, strict=True)):
            return False
        start += size
    # A layer that counts its calls, or keeps a value on itself.
    return all(now is before for now, before in zip(_state_of(modules), state, strict=True))


def _state_of(modules: list[nn.Module]) -> list[Any]:
    values = [value for module in modules for value in vars(module).values()]
    return values + [item for value in values if isinstance(value, list) for item in value]


def _is_view(results: list[Any], given: list[Any]) -> bool:
    def address(tensor: Tensor) -> int:
        return -id(tensor) if isinstance(tensor, PlaceholderTensor) else tensor.data_ptr()

    inputs = {address(leaf): leaf for leaf in given if isinstance(leaf, Tensor)}
    return any(inputs.get(address(leaf), leaf) is not leaf for leaf in results if isinstance(leaf, Tensor))


def _agree(whole: Any, part: Any, rows: slice, sound: list[int]) -> bool:
    if not isinstance(whole, Tensor):
        return bool(whole == part)
    if whole[rows].shape != part.shape:
        return False
    expected, found = whole[rows][sound], part[sound]
    if not expected.is_floating_point():
        # Rounding may tip a comparison, such as which class is the likeliest.
        return int((expected != found).sum()) <= 0.25 * expected.numel()
    is_half = expected.itemsize < 4 or torch.is_autocast_enabled(expected.device.type)
    error, size = (expected - found).float().norm(), expected.float().norm()
    return bool(error <= (_TOLERANCE_IN_HALF if is_half else _TOLERANCE) * size)


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if func is functional.scaled_dot_product_attention:
            args, kwargs = attention_without_dropout(args, kwargs)
        elif func is functional.multi_head_attention_forward:
            kwargs = kwargs | {"training": False}
        return func(*args, **kwargs)


def attention_without_dropout(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:] else (args, kwargs | {"dropout_p": 0.0})
