"""Lets a split model's stages work at the same time, on pieces of one batch.

A layer computes only the first piece when `forward` calls it, which tells all ranks the shapes of its result. Its rank
computes the other pieces once the model has moved on to another rank, and sends each as soon as it is ready.
"""

import contextlib
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from potluck.data import randomness, shares
from potluck.parallel.batchnorm import is_batch_norm
from potluck.parallel.strategies.split import caches
from potluck.parallel.strategies.split.remote_tensor import RemoteTensor, leaves, map_leaves, sizes_of
from potluck.utils import wire
from potluck.utils.compat import torch_compat

#: Values in a piece of a layer's input. With fewer, a device loses more speed than the pipeline gains.
_LEAST_ON_A_CPU, _LEAST_ON_A_GPU = 1 << 16, 1 << 19
#: The stages stand idle for a part (stages - 1) / (pieces + stages - 1) of the time.
_PIECES_A_STAGE = 4
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


def count_pieces(samples: int, values: int, stages: int, has_gpu: bool) -> int:
    """`values` are those in a layer's input."""
    return max(1, min(samples, _PIECES_A_STAGE * stages, values // (_LEAST_ON_A_GPU if has_gpu else _LEAST_ON_A_CPU)))


@dataclass(frozen=True)
class Cut:
    """A call, and how its operands are cut into pieces along their first dimension."""

    args: Any
    kwargs: dict[str, Any]
    sizes: tuple[int, ...]
    #: For each leaf of the operands.
    is_cut: tuple[bool, ...]

    @classmethod
    def of(cls, args: Any, kwargs: dict[str, Any], sizes: tuple[int, ...]) -> "Cut":
        rows = (sum(sizes),)
        flags = (isinstance(leaf, Tensor) and leaf.shape[:1] == rows for leaf in leaves((args, kwargs)))
        weights = (isinstance(leaf, RemoteTensor) and leaf.is_weight for leaf in leaves((args, kwargs)))
        return cls(args, kwargs, sizes, tuple(flag and not weight for flag, weight in zip(flags, weights, strict=True)))

    def operands(self) -> Callable[[int], tuple[Any, dict[str, Any]]]:
        """On the rank that computes: each piece's arguments, by its number."""
        columns = [self._column(*pair) for pair in zip(leaves((self.args, self.kwargs)), self.is_cut, strict=True)]
        # Without the remote tensors, so that a piece's memory is not held for them.
        skeleton = map_leaves(lambda _: None, (self.args, self.kwargs))

        def of_piece(number: int) -> tuple[Any, dict[str, Any]]:
            supply = iter(columns)
            return map_leaves(lambda _: next(supply)[number], skeleton)  # type: ignore[no-any-return]

        return of_piece

    def _column(self, leaf: Any, is_cut: bool) -> Any:
        if isinstance(leaf, RemoteTensor) and leaf.sizes is not None:
            return leaf.pieces
        whole = leaf.own if isinstance(leaf, RemoteTensor) else leaf
        return whole.split(self.sizes) if is_cut and whole is not None else [whole] * len(self.sizes)


class Pipeline:
    def __init__(self, device: torch.device, stages: int, asked: int | None, has_gpu: bool) -> None:
        #: For each kind of call that has been tried: whether it treats its samples apart.
        self.verdicts: dict[Hashable, bool] = {}
        self._device = device
        self._stages = stages
        self._asked = asked
        self._has_gpu = has_gpu
        self._deferred: list[tuple[Callable[[int], None], int, tuple[bool, torch.dtype]]] = []
        self._flushes = 0

    @property
    def may_cut(self) -> bool:
        """Hooks on saved tensors, as around a checkpoint, would be gone when the later pieces run."""
        return self._asked != 1 and torch.is_grad_enabled() and not torch_compat.has_saved_tensor_hooks()

    def cut(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> Cut | None:
        """`layer` is a module, or an autograd function. All ranks get the same answer."""
        is_module = isinstance(layer, nn.Module)
        if not self.may_cut or (is_module and not _may_run_in_pieces(layer)):
            return None
        given = leaves((args, kwargs))
        sizes = next(filter(None, map(sizes_of, given)), None) or (self._first_sizes(given) if is_module else None)
        # A layer may change a list or a dict that it is given.
        if sizes is None or any(isinstance(value, list | dict) for value in (*args, *kwargs.values())):
            return None
        if not all(isinstance(leaf, (Tensor, *_PLAIN)) or caches.is_mirrored(leaf) for leaf in given):
            return None
        call = caches.left_out(args, kwargs, trains=is_module and layer.training)
        return None if call is None else Cut.of(*call, sizes)

    def defer(self, work: Callable[[int], None], pieces: int) -> None:
        """Have it called for each piece but the first."""
        kind = self._device.type
        self._deferred.append((work, pieces, (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))))

    def flush(self) -> None:
        """Piece by piece, so that the next stage can start on one while this rank computes the next."""
        deferred, self._deferred = self._deferred, []
        if not deferred:
            return
        kind = self._device.type
        now = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        with self.own_random_numbers(), torch.enable_grad():
            for number in range(1, max(pieces for _, pieces, _ in deferred)):
                for work, pieces, then in deferred:
                    with contextlib.nullcontext() if then == now else torch.autocast(kind, then[1], then[0]):
                        if number < pieces:
                            work(number)

    def reset(self) -> None:
        """At the end of a call from the script."""
        self._deferred, self._flushes = [], 0

    @contextlib.contextmanager
    def own_random_numbers(self) -> Iterator[None]:
        """They follow from the run's generators, and leave those as the other ranks have them."""
        before, self._flushes = randomness.capture_rank(self._device), self._flushes + 1
        torch.manual_seed(zlib.crc32(wire.encode([torch.get_rng_state(), before["on_device"]]), self._flushes))
        try:
            yield
        finally:
            randomness.restore_rank(before, self._device)

    def _first_sizes(self, given: list[Any]) -> tuple[int, ...] | None:
        first = next((leaf for leaf in given if isinstance(leaf, Tensor)), None)
        if first is None or not first.is_floating_point() or first.dim() < 2:
            return None
        count = min(self._asked or count_pieces(len(first), first.numel(), self._stages, self._has_gpu), len(first))
        return shares.cut(len(first), (1.0,) * count) if count > 1 else None


def _may_run_in_pieces(layer: nn.Module) -> bool:
    """A hook inside it would see each piece, and late."""
    return not any(
        is_batch_norm(part) or (part is not layer and torch_compat.has_hooks(part)) for part in layer.modules()
    )
