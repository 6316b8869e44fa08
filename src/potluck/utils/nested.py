"""The walk over nested values that `wire` and the checkpoint's encoding share.

An *outline* is JSON. A list and a plain value stand for themselves. Anything else is an object with one key, which
names its kind. Each format has its own kinds of container, and encodes all other values itself.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

_PLAIN = frozenset((type(None), bool, int, str))


@dataclass(frozen=True)
class Containers:
    """The kinds of container in a format, by name. The first that fits is used, and any other mapping is a `dict`."""

    sequences: Mapping[str, type]
    mappings: Mapping[str, type]

    def outline(self, value: Any, encode_leaf: Callable[[Any, str], Any], path: str = "") -> Any:
        """`encode_leaf` gets every other value, and the path of keys that leads to it."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, list):
            if _PLAIN.issuperset(map(type, value)):
                return list(value)
            return [self.outline(part, encode_leaf, f"{path}/{number}") for number, part in enumerate(value)]
        if isinstance(value, Mapping):
            kind = next((kind for kind, class_ in self.mappings.items() if isinstance(value, class_)), "dict")
            return {
                kind: [
                    [self.outline(key, encode_leaf), self.outline(part, encode_leaf, f"{path}/{key}")]
                    for key, part in value.items()
                ]
            }
        for kind, class_ in self.sequences.items():
            if isinstance(value, class_):
                return {kind: self.outline(list(value), encode_leaf, path)}  # type: ignore[call-overload]
        return encode_leaf(value, path)

    def rebuild(self, outline: Any, decode_leaf: Callable[[str, Any], Any]) -> Any:
        """`decode_leaf` gets every other kind, and what the outline holds under it."""
        if isinstance(outline, list):
            if _PLAIN.issuperset(map(type, outline)):
                return list(outline)
            return [self.rebuild(part, decode_leaf) for part in outline]
        if not isinstance(outline, dict):
            return outline
        ((kind, detail),) = outline.items()
        detail = self.rebuild(detail, decode_leaf)
        if kind in self.sequences:
            return self.sequences[kind](detail)
        if kind in self.mappings:
            return self.mappings[kind](dict(detail))
        return decode_leaf(kind, detail)
