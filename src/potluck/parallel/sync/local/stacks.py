"""Weights of one shape, stacked so that one kernel codes them all, and the copy of them on which all ranks agree."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from potluck.utils.compat import torch_compat

#: The most values in a stack, which bounds the memory for coding it.
MOST_VALUES = 1 << 23
#: A model is cut into about this many stacks, so that each is merged soon after it has left.
_STACKS = 12
#: A matrix with a shorter side goes with the vectors, which lie end to end in rows of `_ROW` values.
_THINNEST, _ROW = 4, 128
_MANY_ROWS = 1024
_TILE = 1 << 17


class TrainedWeight(NamedTuple):
    parameter: Tensor
    is_embedding: bool
    #: Its optimizer divides by the gradient's size, as Adam does.
    is_adaptive: bool


class _Block(NamedTuple):
    """A parameter, or a part of a large one."""

    parameter: Tensor
    dim: int
    start: int
    length: int

    def view(self) -> Tensor:
        whole = _real(self.parameter)
        return whole if self.length == whole.shape[self.dim] else whole.narrow(self.dim, self.start, self.length)


def _real(parameter: Tensor) -> Tensor:
    # Through `data`, because a retained graph may hold the parameter.
    data = parameter.data
    data = torch.view_as_real(data) if data.is_complex() else data
    return data if data.dim() else data.unsqueeze(0)


def _blocks_of(parameter: Tensor) -> Iterator[_Block]:
    shape = _real(parameter).shape
    dim = int(len(shape) == 2 and shape[1] > shape[0])
    length = math.ceil(shape[dim] / math.ceil(shape.numel() / MOST_VALUES))
    for start in range(0, shape[dim], length):
        yield _Block(parameter, dim, start, min(length, shape[dim] - start))


def scratch_bytes(sizes: Sequence[int]) -> int:
    """For coding the largest stack, given each parameter's number of values."""
    return 3 * 4 * min(max([_most_values(sum(sizes)), *sizes]), sum(sizes), MOST_VALUES)


def _most_values(total: int) -> int:
    return min(max(total // _STACKS, 1 << 18), MOST_VALUES)


def stacks_of(weights: Sequence[TrainedWeight]) -> list["WeightStack"]:
    """Call it while the weights are the same on all ranks."""
    alike = defaultdict[tuple[object, ...], list[_Block]](list)
    for parameter, is_embedding, is_adaptive in [trained for trained in weights if trained.parameter.numel()]:
        for block in _blocks_of(parameter):
            shape = block.view().shape
            if min(shape[0], shape[1:].numel()) < _THINNEST:
                alike["vectors", is_adaptive, parameter.dtype].append(block)
            else:
                kind = "table" if is_embedding and shape[0] >= _MANY_ROWS else "matrices"
                alike[kind, is_adaptive, parameter.dtype, shape].append(block)
    limit, stacks = _most_values(sum(trained.parameter.numel() for trained in weights)), []
    for key, blocks in alike.items():
        parts, filled = list[list[_Block]](), limit
        for block in blocks:
            if (filled := filled + block.view().numel()) > limit:
                parts.append([])
                filled = block.view().numel()
            parts[-1].append(block)
        stacks += [WeightStack(part, str(key[0]), bool(key[1])) for part in parts]
    return stacks


class WeightStack:
    """What has not been sent stays in the weights, and so in the next change: that is the error feedback."""

    def __init__(self, blocks: list[_Block], kind: str, is_adaptive: bool) -> None:
        #: `vectors`, `matrices`, or `table` for an embedding with many rows.
        self.kind = kind
        self.is_adaptive = is_adaptive
        self._blocks = blocks
        #: The agreed values. While the weights show those, it holds this rank's change instead.
        self.agreed = self._read()
        self.shape = self.agreed.shape
        #: Other devices work while Python goes on anyway; and a subclass may not expect another thread.
        self.suits_a_thread = self.agreed.is_cpu and all(type(b.parameter) in (Tensor, nn.Parameter) for b in blocks)
        self._shown: Tensor | None = None

    def layout(self, keys: Mapping[int, int]) -> list[Any]:
        """As plain values, from which another rank can make the same stack. `keys` are by a parameter's id."""
        return [self.kind, self.is_adaptive, [[keys.get(id(block.parameter)), *block[1:]] for block in self._blocks]]

    @classmethod
    def from_layout(cls, layout: Sequence[Any], parameters: Sequence[Tensor]) -> "WeightStack":
        kind, is_adaptive, blocks = layout
        return cls([_Block(parameters[key], *place) for key, *place in blocks], kind, is_adaptive)

    def change(self) -> Tensor:
        """This rank's, as a new tensor, without values that are not finite.

        An update that runs meanwhile does no harm: what is missed is sent later.
        """
        return (
            self._read()
            .to(torch.promote_types(self.agreed.dtype, torch.float32))
            .sub_(self.agreed)
            .nan_to_num_(0, 0, 0)
        )

    def drop_bad_values(self) -> None:
        """Own weights that are not finite go back to the agreed ones. Call it while training."""
        for own, agreed in self._tiles():
            own.copy_(torch.where(own.isfinite(), own, agreed))

    def adopt_own_change(self) -> None:
        """For a rank that is left alone."""
        self.agreed.add_(self.change())

    def add_stashed_change(self) -> None:
        """After `stash`, for a successor that has taken the shown values as its agreed ones."""
        self.add_to_weights(self.agreed.nan_to_num_(0, 0, 0))

    def add_to_weights(self, update: Tensor) -> None:
        views = [block.view() for block in self._blocks]
        torch_compat.foreach_add_(views, self._cut(update.to(self.agreed.dtype), views))

    def stash(self) -> None:
        """Show the agreed values, and set this rank's change aside."""
        if self._shown is None:
            self._shown = _sample(self.agreed).clone()
            for own, agreed in self._tiles():
                change = own - agreed
                own.copy_(agreed)
                agreed.copy_(change)

    def unstash(self, unless_replaced: bool) -> None:
        """The script may have changed the weights meanwhile, alike on all ranks."""
        if self._shown is not None:
            if unless_replaced and not torch.equal(_sample(self._read()), self._shown):
                self.agreed.zero_()
            for shown, change in self._tiles():
                own = shown + change
                change.copy_(shown)
                shown.copy_(own)
            self._shown = None

    def _tiles(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The weights beside their places in `agreed`. On a CPU, in parts that stay in its cache."""
        views = [block.view() for block in self._blocks]
        for own, agreed in zip(views, self._cut(self.agreed, views), strict=True):
            count = math.ceil(own.numel() / _TILE) if own.is_cpu else 1
            yield from zip(own.chunk(count), agreed.chunk(count), strict=True)

    def _read(self) -> Tensor:
        views = [block.view() for block in self._blocks]
        if self.kind != "vectors":
            return torch.stack(views).flatten(2).contiguous()
        flat = torch.cat([view if view.dim() == 1 else view.reshape(-1) for view in views])
        return torch.nn.functional.pad(flat, (0, -len(flat) % _ROW)).view(1, -1, _ROW)

    def _cut(self, stacked: Tensor, views: list[Tensor]) -> list[Tensor]:
        if self.kind != "vectors":
            return list(stacked.view(len(views), *views[0].shape).unbind())
        sizes = [view.numel() for view in views]
        parts = stacked.view(-1)[: sum(sizes)].split(sizes)
        return [part if view.dim() == 1 else part.view(view.shape) for part, view in zip(parts, views, strict=True)]


def _sample(values: Tensor) -> Tensor:
    return values.view(-1)[:: values.numel() // 1000 | 1]
