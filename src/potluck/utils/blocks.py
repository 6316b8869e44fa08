"""Finds a model's blocks: the layers in its `ModuleList`s and `Sequential`s."""

from torch import nn

_LISTS = (nn.ModuleList, nn.Sequential)
_HOLDERS = (*_LISTS, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_holder(module: nn.Module) -> bool:
    """It only holds others, and may never be called."""
    return isinstance(module, _HOLDERS)


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """By name, in order, and each once. A stage that is only a list of blocks gives those blocks."""
    found: dict[nn.Module, str] = {}

    def visit(module: nn.Module, name: str, is_listed: bool) -> None:
        if is_listed and not is_holder(module) and not _is_stage(module):
            found.setdefault(module, name)
            return
        for child_name, child in module.named_children():
            if has_weights(child):
                visit(child, f"{name}.{child_name}".lstrip("."), isinstance(module, _LISTS))

    visit(model, "", False)
    return {name: module for module, name in found.items()}


def _is_stage(module: nn.Module) -> bool:
    """It holds only a list of like parts, which are themselves more than single layers."""
    children = list(module.children())
    if len(children) != 1 or not isinstance(children[0], _LISTS) or len(children[0]) < 2:
        return False
    parts = list(children[0])
    return len(set(map(type, parts))) == 1 and all(next(part.children(), None) is not None for part in parts)
