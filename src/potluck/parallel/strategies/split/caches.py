"""A generation cache under `split`. Each rank keeps its own layers' keys and values, and one zero a token for the
others. So all ranks see the same lengths, and build the same masks and positions."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from potluck.utils.errors import PotluckError
from potluck.utils.layer_cache import caches_in, is_layer_cache, without_caches

_KINDS = ("DynamicCache", "StaticCache")
_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
_LEFT_OUT = "potluck_left_out"
#: Which of the call's caches, the layer's number, and the samples and tokens that it added.
Update = tuple[int, int, int, int]


def is_mirrored(value: Any) -> bool:
    """It is a cache that only `update` changes."""
    is_known = type(value).__name__ in _KINDS and is_layer_cache(value)
    return is_known and all(type(layer).__name__ in _LAYERS for layer in value.layers)


def left_out(args: Any, kwargs: dict[str, Any], trains: bool) -> tuple[Any, dict[str, Any]] | None:
    """A call without its empty caches, which a training step does not read. None if it needs them."""
    found = caches_in(args, kwargs)
    if found and not trains:
        return None
    if (call := without_caches(args, kwargs)) is not None:
        for cache in found:
            vars(cache)[_LEFT_OUT] = True
    return call


def refuse_unusable(args: Any, kwargs: dict[str, Any]) -> None:
    """For a call from the script."""
    for cache in caches_in(args, kwargs):
        if not is_mirrored(cache):
            raise PotluckError(
                f"a split model cannot keep this {type(cache).__name__}, only a decoder's keys and values. Generate "
                "with use_cache=False, or load run.state_dict(model) into a plain model."
            )
        if _LEFT_OUT in vars(cache):
            raise PotluckError("this cache is from a pipelined training step, which does not fill it. Set pipeline=1.")


@contextlib.contextmanager
def recording(args: Any, kwargs: dict[str, Any]) -> Iterator[list[Update]]:
    """Around a call, on the rank that computes it."""
    updates: list[Update] = []
    found = list(filter(is_mirrored, caches_in(args, kwargs)))

    def watch(number: int, cache: Any) -> None:
        def update(key_states: Any, value_states: Any, layer_idx: int, *others: Any, **options: Any) -> Any:
            updates.append((number, layer_idx, len(key_states), key_states.shape[-2]))
            return type(cache).update(cache, key_states, value_states, layer_idx, *others, **options)

        vars(cache)["update"] = update

    for number, cache in enumerate(found):
        watch(number, cache)
    try:
        yield updates
    finally:
        for cache in found:
            vars(cache).pop("update", None)


def mirror(args: Any, kwargs: dict[str, Any], updates: list[Update], device: torch.device) -> None:
    """On the other ranks."""
    found = list(filter(is_mirrored, caches_in(args, kwargs)))
    for number, layer, samples, tokens in updates:
        zeros = torch.zeros(samples, 1, tokens, 1, device=device)
        found[number].update(zeros, zeros, layer)
