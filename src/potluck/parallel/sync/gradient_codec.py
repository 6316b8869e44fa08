"""Shrinks one rank's gradients for a slow link.

A large matrix travels as two thin int8 factors, a thin one and an embedding's used rows as int8, and the rest as bf16.
What the factors miss is kept, and added to the next gradient (error feedback).
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

RANK = 32
#: A thinner matrix, such as a classifier's head, saves too little to be worth approximating.
_THINNEST = 4 * RANK
#: A guess at how many of an embedding's rows a share uses.
_ROWS_USED = 200
#: A shorter row is not worth its index and its scale.
_SHORTEST_ROW = 16

#: A kind and its tensors, which stay on the gradient's device.
Piece = list[Any]


def piece_bytes(parameter: Tensor, is_embedding: bool) -> int:
    """About what a gradient of this shape shrinks to."""
    if parameter.dim() < 2 or not parameter.numel():
        return 2 * parameter.numel()
    rows, columns = len(parameter), parameter.numel() // len(parameter)
    if is_embedding:
        return min(rows, _ROWS_USED) * columns
    return rows * columns if min(rows, columns) < _THINNEST else RANK * (rows + columns)


def residual_bytes(parameter: Tensor) -> int:
    """What the encoder keeps on the device for a dense gradient: the residual, and the last right factor."""
    rows = len(parameter) if parameter.dim() > 1 else 0
    columns = parameter.numel() // max(rows, 1)
    return 4 * (rows + RANK) * columns if min(rows, columns) >= _THINNEST else 0


def compressed_bytes(parameters: Sequence[Tensor], embeddings: set[int]) -> int:
    return sum(piece_bytes(p, key in embeddings) for key, p in enumerate(parameters) if p.requires_grad)


class GradientEncoder:
    def __init__(self) -> None:
        self._residuals: dict[int, Tensor] = {}
        self._bases: dict[int, Tensor] = {}
        self._norm = self._carry = 0.0
        self._generator = torch.Generator().manual_seed(0)

    def begin(self, gradients: Iterable[Tensor]) -> bool:
        """Call it with all of a step's gradients. If any is not finite it says False, and none may be encoded."""
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        norms = [torch.linalg.vector_norm(v.to(torch.promote_types(v.dtype, torch.float32))).float() for v in values]
        if not norms:
            return True
        norm = float(torch.linalg.vector_norm(torch.stack(norms)))
        if not norm < math.inf:
            return False
        # The residual follows the gradient's size. Left alone, it would keep a spike that clipping was about to
        # remove, and replay it for many steps. This also carries it across changes of loss scale and share.
        self._carry, self._norm = norm / self._norm if self._norm else 0.0, norm
        return True

    def encode(self, key: int, gradient: Tensor, is_embedding: bool) -> Piece:
        if gradient.is_complex():
            return ["dense", gradient]
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            return ["sparse", gradient.indices(), gradient.values().bfloat16()]
        if is_embedding:
            # Two passes that are much faster than `any`.
            rows = ((gradient.amax(dim=1) != 0) | (gradient.amin(dim=1) != 0)).nonzero().squeeze(1)
            if 2 * len(rows) <= len(gradient):
                return _rows(rows, gradient[rows])
        columns = math.prod(gradient.shape[1:])
        if gradient.dim() < 2 or columns < _SHORTEST_ROW or not len(gradient):
            return ["dense", gradient.bfloat16()]
        if min(len(gradient), columns) < _THINNEST:
            return _rows(torch.arange(len(gradient), device=gradient.device), gradient)
        return self._factors(key, gradient.flatten(1))

    def _factors(self, key: int, gradient: Tensor) -> Piece:
        if (matrix := self._residuals.get(key)) is not None:
            torch.add(gradient, matrix, alpha=self._carry, out=matrix)
        else:
            matrix = self._residuals[key] = gradient.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if key not in self._bases:
            start = torch.randn(matrix.shape[1], RANK, generator=self._generator, dtype=torch.float32, device="cpu")
            self._bases[key] = start.to(matrix.device)
        right = self._bases[key]
        for _ in range(2):
            left = _orthonormal(matrix @ _unit_columns(right))
            right = (left.T @ matrix).T
        self._bases[key] = torch.where(right.any(), right, self._bases[key])
        (left, left_steps), (right, right_steps) = _quantised(left), _quantised(right)
        piece = ["factors", left, right, left_steps * right_steps]
        matrix.addmm_(*_multipliers([piece], matrix), alpha=-1)
        return piece


def decode(pieces: list[Piece], like: Tensor, spent: Tensor | None = None) -> Tensor:
    """The sum of the ranks' pieces for one parameter. It may be written over `spent`, which spares page faults."""
    if all(piece[0] == "sparse" for piece in pieces):
        indices, values = torch.cat([piece[1] for piece in pieces], 1), torch.cat([piece[2] for piece in pieces])
        total = torch.sparse_coo_tensor(indices, values.to(like.dtype), like.shape, check_invariants=True)
        return total.coalesce().to(like.device)
    dtype = torch.promote_types(like.dtype, torch.float32)
    if spent is not None and spent.dtype == dtype and not spent.is_sparse and spent.is_contiguous():
        total = spent
    else:
        total = torch.empty(like.shape, dtype=dtype, device=like.device)
    if factors := [piece for piece in pieces if piece[0] == "factors"]:
        # Side by side, so that one product makes the sum.
        torch.mm(*_multipliers(factors, total), out=total.view(len(total), -1))
    else:
        total.zero_()
    for kind, *parts in pieces:
        if kind != "factors":
            _add_piece(total, kind, [part.to(total.device) for part in parts])
    # Fused optimizers need a gradient with its parameter's strides, as in channels-last.
    return total.to(like.dtype) if like.is_contiguous() else torch.empty_like(like).copy_(total)


def _multipliers(pieces: list[Piece], like: Tensor) -> tuple[Tensor, Tensor]:
    left = torch.cat([left * steps for _, left, _, steps in pieces], dim=1)
    return left.to(like), torch.cat([right for _, _, right, _ in pieces], dim=1).to(like).T


def _add_piece(total: Tensor, kind: str, parts: list[Tensor]) -> None:
    if kind == "dense":
        total.add_(parts[0])
    elif kind == "rows":
        indices, values, steps = parts
        total.view(len(total), -1).index_add_(0, indices, (values * steps[:, None]).to(total.dtype))
    else:
        total.index_put_(tuple(parts[0]), parts[1].to(total.dtype), accumulate=True)


def _rows(indices: Tensor, values: Tensor) -> Piece:
    """Each row has its own scale, since Adam makes a rare word's or label's small gradient count in full."""
    levels, steps = _quantised(values.flatten(1).float().T)
    return ["rows", indices.int(), levels.T, steps]


def _orthonormal(matrix: Tensor) -> Tensor:
    has_qr = matrix.device.type not in ("mps", "xla")
    left: Tensor = torch.linalg.qr(matrix if has_qr else matrix.cpu()).Q
    return left.to(matrix.device)


def _unit_columns(matrix: Tensor) -> Tensor:
    return matrix / matrix.abs().amax(dim=0).clamp_min(1e-30)


def _quantised(matrix: Tensor) -> tuple[Tensor, Tensor]:
    steps = matrix.abs().amax(dim=0).clamp_min(1e-30) / 127
    return (matrix / steps).round().to(torch.int8), steps
