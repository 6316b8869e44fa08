"""A result of a split model, as every rank sees it: a shape, and where its values are."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from potluck.utils import tree
from potluck.utils.placeholder import PlaceholderTensor

leaves = functools.partial(tree.leaves, whole=(Tensor,))
map_leaves = functools.partial(tree.map_leaves, whole=(Tensor,))


class RemoteTensor(PlaceholderTensor):
    #: Computes a function of it, for a call from the script.
    route: Callable[[Callable[..., Any], Any, dict[str, Any]], Any]
    home: int
    #: The ranks that have its values, whole or in pieces; and the whole, if this is one of them.
    holders: set[int]
    own: Tensor | None
    #: While it is in pieces: each one's rows, and those pieces that this rank has so far.
    sizes: tuple[int, ...] | None
    pieces: list[Tensor]
    #: If its pieces are views: what of, and how to take the same view of the whole.
    viewed: tuple["RemoteTensor", Callable[[Tensor], Tensor]] | None
    #: It may have joined a graph since it was made, through an in-place operation.
    trains: bool
    #: It stands for a parameter.
    is_weight = False
    #: The links of the call of the model that made it.
    links: list[Tensor]

    @classmethod
    def compute(cls, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        first = next(leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, RemoteTensor))
        return first.route(function, args, kwargs)


def sizes_of(leaf: Any) -> tuple[int, ...] | None:
    """None unless it is in pieces. A view's are out of date once its base is whole, and may have been changed."""
    if not isinstance(leaf, RemoteTensor) or (leaf.viewed is not None and sizes_of(leaf.viewed[0]) is None):
        return None
    return leaf.sizes


def own_values(leaf: Any) -> Any:
    return leaf.own if isinstance(leaf, RemoteTensor) else leaf
