"""Which parts of a sharded model are gathered at a time."""

from collections import Counter

from torch import nn

from potluck.utils.blocks import find_blocks

#: A smaller part of the model is not worth exchanges of its own.
_SMALLEST = 1 / 1000


def shard_units(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks, and last the model, which stands for all the rest.

    A block that shares a weight with another part goes with the rest. So does a lone one, which is called repeatedly.
    """
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    least = _SMALLEST * sum(parameter.numel() for parameter in model.parameters())
    blocks, chosen = find_blocks(model), {}
    for name, block in blocks.items() if len(blocks) > 1 else ():
        own = Counter(id(parameter) for _, parameter in block.named_parameters(remove_duplicate=False))
        if (
            all(uses[key] == count for key, count in own.items())
            and sum(p.numel() for p in block.parameters()) >= least
        ):
            chosen[name] = block
    return {**chosen, "": model}
