"""Uses of a sharded model's weights that torch would get wrong in silence, or refuse with no fix."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from potluck.parallel.strategies.model_parallel import COPY_BEFORE_PREPARE, PARTIAL_GRADIENT
from potluck.utils import tree
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes

#: Those of the newest sharded run.
_notes: Callable[[], Notes | None] = type(None)


class _RefusesPickling:
    """On a shard in a `state_dict`. It can still be copied, loaded back, or given to a distributed checkpoint."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise PotluckError(
            "model.state_dict() holds only this device's part of each weight, so the file would not hold the model. "
            "Call weights = run.state_dict(model) on all ranks, and save those on one."
        )


def guard(model: nn.Module, notes: Notes) -> None:
    global _notes
    _notes = weakref.ref(notes)
    _note_reads_of_partial_values()
    model.register_forward_hook(_refuse_double_backward)
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_state_dict_post_hook(_mark_shards)
            _watch_first_forward(module, notes)
    # FSDP gives each module that it shards a class of its own.
    for kind in {type(module) for module in model.modules() if hasattr(module, "unshard")}:
        kind.__deepcopy__ = _refuse_a_copy  # type: ignore[attr-defined]


def _watch_first_forward(layer: nn.Module, notes: Notes) -> None:
    """A forward sees a copy of the whole weight, so what it changes there is lost."""
    before: list[int] = []

    def versions() -> list[int]:
        return [torch_compat.version_of(weight) for weight in layer.parameters(recurse=False)]

    def start(*_: Any) -> None:
        if not torch.compiler.is_compiling() and not torch.is_inference_mode_enabled():
            before[:] = versions()

    def end(*_: Any) -> None:
        if torch.compiler.is_compiling() or not before:
            return
        for hook in hooks:
            hook.remove()
        if versions() != before:
            notes.warn(
                f"a {type(layer).__name__} changes its weight in its forward, as max_norm does, and under shard that "
                "change is lost. Leave it out, or use --strategy split."
            )

    # Inside FSDP's own hooks.
    hooks = layer.register_forward_pre_hook(start), layer.register_forward_hook(end, prepend=True)


def _mark_shards(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in module.named_parameters(prefix.removesuffix("."), recurse=False, remove_duplicate=False):
        shard = state.get(name)
        if shard is not parameter and isinstance(shard, DTensor):
            vars(shard)["potluck"] = _RefusesPickling()


def _refuse_a_copy(*_: Any) -> NoReturn:
    raise PotluckError(f"a sharded model cannot be copied. {COPY_BEFORE_PREPARE}")


def _refuse_double_backward(module: nn.Module, inputs: Any, output: Any) -> None:
    def refuse(gradient: Tensor) -> None:
        if torch.is_grad_enabled():
            raise PotluckError(
                "a gradient penalty, or any use of create_graph=True, needs weights that a sharded model has already "
                "let go of. Use --strategy replicate."
            )

    for leaf in tree.leaves(output):
        if type(leaf) is Tensor and leaf.requires_grad:
            leaf.register_hook(refuse)


@functools.cache
def _note_reads_of_partial_values() -> None:
    """A sum or norm over shards is known only in parts, and these methods return this rank's."""

    def noting(read: Callable[..., Any]) -> Callable[..., Any]:
        def noted(tensor: DTensor, *args: Any) -> Any:
            if any(placement.is_partial() for placement in tensor.placements) and (notes := _notes()) is not None:
                notes.warn(PARTIAL_GRADIENT)
            return read(tensor, *args)

        return noted

    for name in ("item", "__float__", "__int__", "__bool__"):
        setattr(DTensor, name, noting(getattr(DTensor, name)))
