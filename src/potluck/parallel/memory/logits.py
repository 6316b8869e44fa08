"""`fused_loss`: the output layer returns logits that are not computed yet, and `cross_entropy` of those is fused."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from potluck.parallel.memory.loss import linear_cross_entropy, product_dtype
from potluck.utils import tree
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes
from potluck.utils.patching import ForwardPatch
from potluck.utils.placeholder import PlaceholderTensor, name_of

_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)
_RESHAPES = ("view", "reshape", "flatten", "contiguous", "__getitem__")


def find_head(model: nn.Module) -> nn.Linear | None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    head = head or next((m for m in reversed(list(model.modules())) if isinstance(m, nn.Linear)), None)
    return head if isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward else None


class LazyHead(ForwardPatch):
    def __init__(self, head: nn.Linear, updates: Callable[[], int], notes: Notes) -> None:
        """`updates` counts the optimizers' steps."""
        super().__init__(head)
        self.updates = updates
        self.notes = notes
        self.has_fused = False

    @torch_compat.disable_dynamo
    def __call__(self, input: Tensor) -> Tensor:
        self.has_fused = False
        return self.__wrapped__(input) if input.dim() < 2 else Logits.of(_DeferredHead(self, input), input)

    def keep_within(self, module: nn.Module) -> None:
        """The weight is whole only during this module's forward, so logits that are wanted later are made before."""

        def settle(_: nn.Module, inputs: Any, output: Any) -> Any:
            return None if self.has_fused else tree.map_leaves(_computed, output)

        module.register_forward_hook(settle)


class _DeferredHead:
    def __init__(self, head: LazyHead, hidden: Tensor) -> None:
        self.head = head
        self.weight: Any = head.module.weight
        self.bias: Any = head.module.bias
        self.dtype = product_dtype(hidden)
        self.trains = torch.is_grad_enabled() and bool(hidden.requires_grad or self.weight.requires_grad)
        self._updates = head.updates()

    def as_when_made(self, hidden: Tensor) -> torch.autocast:
        if self.head.updates() != self._updates or not self.weight.untyped_storage().nbytes():
            raise PotluckError(
                "under fused_loss these logits were never computed, and their weights have moved on. Read them before "
                "optimizer.step(); under shard, call the model without labels to get them. Or turn fused_loss off."
            )
        is_cast = self.dtype in (torch.float16, torch.bfloat16)
        return torch.autocast(hidden.device.type, self.dtype if is_cast else None, enabled=is_cast)


class Logits(PlaceholderTensor):
    promise: _DeferredHead
    hidden: Tensor
    trains: bool
    #: Once computed they are kept, since the script may change them in place.
    known: Tensor | None

    @classmethod
    def of(cls, promise: _DeferredHead, hidden: Tensor, dtype: torch.dtype | None = None) -> "Logits":
        logits = cls.shaped((*hidden.shape[:-1], len(promise.weight)), dtype or promise.dtype, hidden.device)
        logits.promise, logits.hidden, logits.known = promise, hidden, None
        logits.trains = promise.trains and torch.is_grad_enabled()
        return logits

    @classmethod
    def compute(cls, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        logits = args[0] if args else kwargs.get("input")
        if isinstance(logits, Logits) and logits.known is None:
            is_loss = function is functional.cross_entropy
            result = logits._loss(args, kwargs) if is_loss else logits._rearranged(function, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = tree.map_leaves(lambda leaf: _computed(leaf, name_of(function)), (args, kwargs))
        return function(*args, **kwargs)

    def _loss(self, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        given = _CROSS_ENTROPY.bind(*args, **kwargs).arguments
        target, promise = given["target"], self.promise
        options = {key: given[key] for key in ("ignore_index", "reduction", "label_smoothing") if key in given}
        has_more = any(given.get(key) is not None for key in ("weight", "size_average", "reduce"))
        if self.dim() != 2 or target.is_floating_point() or has_more or options.get("reduction") == "none":
            return None
        promise.head.has_fused = True
        with promise.as_when_made(self.hidden):
            return linear_cross_entropy(self.hidden, promise.weight, target, promise.bias, **options)

    def _rearranged(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> "Logits | None":
        """If the call leaves each row whole, it can be made on the hidden states."""
        name = name_of(function)
        if name == "float" or (name == "to" and not kwargs and args in ((torch.float32,), (self.device,))):
            if self.dtype != torch.float64:
                return Logits.of(self.promise, self.hidden, self.dtype if args == (self.device,) else torch.float32)
        elif name == "__getitem__":
            index = args[0] if isinstance(args[0], tuple) else (args[0],)
            masked = sum(part.dim() - 1 for part in index if isinstance(part, Tensor) and part.dtype == torch.bool)
            reaches_rows = len(index) + masked >= self.dim() or any(part is Ellipsis for part in index)
            if not reaches_rows or (isinstance(index[-1], slice) and index[-1] == slice(None)):
                return Logits.of(self.promise, self.hidden[index], self.dtype)
        elif name in _RESHAPES and not any(isinstance(arg, torch.dtype) for arg in args):
            shape = function(torch.empty(self.shape, device="meta"), *args, **kwargs).shape
            if shape[-1:] == self.shape[-1:]:
                return Logits.of(self.promise, self.hidden.reshape(*shape[:-1], self.hidden.shape[-1]), self.dtype)
        return None


def _computed(leaf: Any, use: str = "a use outside the sharded model") -> Any:
    if not isinstance(leaf, Logits):
        return leaf
    if leaf.known is None:
        promise = leaf.promise
        if leaf.trains and not promise.head.has_fused:
            promise.head.notes.once(
                f"fused_loss saves nothing here: {use} needs all the logits. It covers cross_entropy without class "
                "weights, on logits that were only sliced or reshaped; under shard, inside the model's forward."
            )
        with promise.as_when_made(leaf.hidden), torch.set_grad_enabled(leaf.trains):
            leaf.known = functional.linear(leaf.hidden, promise.weight, promise.bias).to(leaf.dtype)
    return leaf.known
