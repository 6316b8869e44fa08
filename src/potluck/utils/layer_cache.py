"""Hugging Face's keys and values for generation, to which each block adds its own."""

from typing import Any


def is_layer_cache(value: object) -> bool:
    return any(kind.__name__ == "Cache" and "transformers" in kind.__module__ for kind in type(value).__mro__)


def caches_in(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [value for value in (*args, *kwargs.values()) if is_layer_cache(value)]


def without_caches(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """These models fill a cache even in training, and a block that runs again would add to it.

    None if a cache holds something that the block must read, as under prefix tuning.
    """
    if any(_holds_tokens(cache) for cache in caches_in(args, kwargs)):
        return None
    return (
        tuple(None if is_layer_cache(value) else value for value in args),
        {name: None if is_layer_cache(value) else value for name, value in kwargs.items()},
    )


def _holds_tokens(cache: Any) -> bool:
    try:
        return bool(cache.get_seq_length())
    except ValueError:
        # It has no attention layer.
        return False
