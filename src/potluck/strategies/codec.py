"""Shrinks one rank's gradients for a slow link.

A large matrix travels as two thin int8 factors, an embedding as the rows that were used, and the rest as bf16.
What the factors miss is kept, and added to the next gradient (error feedback).
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

RANK = 32
_POWER_ITERATIONS = 2
#: A thinner matrix, such as a classifier's head, saves too little to be worth approximating.
_THINNEST = 4 * RANK

#: A kind and its tensors, all on the CPU.
Piece = list[Any]


class Encoder:
    def __init__(self) -> None:
        self._residuals: dict[int, Tensor] = {}
        self._bases: dict[int, Tensor] = {}
        self._norm = 0.0
        self._generator = torch.Generator().manual_seed(0)

    def encode(self, gradients: Mapping[int, Tensor], embeddings: set[int]) -> dict[int, Piece] | None:
        """A piece for each gradient, or None if any is not finite."""
        if not gradients:
            return {}
        gradients = {key: g.coalesce() if g.is_sparse else g for key, g in gradients.items()}
        values = [g.values() if g.is_sparse else g for g in gradients.values()]
        norms = [torch.linalg.vector_norm(_widened(value)).float() for value in values]
        norm = float(torch.linalg.vector_norm(torch.stack(norms)))
        if not norm < float("inf"):
            return None
        # The residual follows the gradient's size. Left alone, it would keep a spike that clipping was about to
        # remove, and replay it for many steps. This also carries it across changes of loss scale and share.
        carry = norm / self._norm if self._norm else 0.0
        self._norm = norm
        return {key: self._piece(key, gradient, key in embeddings, carry) for key, gradient in gradients.items()}

    def _piece(self, key: int, gradient: Tensor, is_embedding: bool, carry: float) -> Piece:
        if gradient.is_complex():
            return ["dense", gradient.cpu()]
        if gradient.is_sparse:
            return ["sparse", gradient.indices().cpu(), gradient.values().bfloat16().cpu()]
        if is_embedding:
            rows = gradient.any(dim=1).nonzero().squeeze(1)
            if 2 * len(rows) <= len(gradient):
                return ["rows", rows.int().cpu(), gradient[rows].bfloat16().cpu()]
        if gradient.dim() < 2 or min(len(gradient), gradient[0].numel()) < _THINNEST:
            return ["dense", gradient.bfloat16().cpu()]
        return self._factors(key, gradient.flatten(1).to(torch.float32, copy=True), carry)

    def _factors(self, key: int, matrix: Tensor, carry: float) -> Piece:
        if key in self._residuals:
            matrix.add_(self._residuals[key], alpha=carry)
        right = self._bases.get(key)
        if right is None:
            right = torch.randn(matrix.shape[1], RANK, generator=self._generator, dtype=torch.float32, device="cpu")
        for _ in range(_POWER_ITERATIONS):
            right = _unit_columns(right).to(matrix.device)
            # On the CPU, because not every device has QR, and a thin one is no faster elsewhere.
            left = torch.linalg.qr((matrix @ right).cpu()).Q
            right = (matrix.T @ left.to(matrix.device)).cpu()
        if right.any():
            self._bases[key] = right
        (left, left_steps), (right, right_steps) = _quantised(left), _quantised(right)
        piece = ["factors", left, right, left_steps * right_steps]
        add_piece(matrix, piece, -1.0)
        self._residuals[key] = matrix
        return piece


def decode(pieces: list[Piece], like: Tensor) -> Tensor:
    """The sum of the ranks' pieces for one parameter."""
    if all(piece[0] == "sparse" for piece in pieces):
        indices, values = torch.cat([piece[1] for piece in pieces], 1), torch.cat([piece[2] for piece in pieces])
        total = torch.sparse_coo_tensor(indices, values.to(like.dtype), like.shape, check_invariants=True)
        return total.coalesce().to(like.device)
    total = torch.zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)
    for piece in pieces:
        add_piece(total, piece)
    # Fused optimizers need a gradient with its parameter's strides, as in channels-last.
    return total.to(like.dtype) if like.is_contiguous() else torch.empty_like(like).copy_(total)


def add_piece(total: Tensor, piece: Piece, sign: float = 1.0) -> None:
    kind, *parts = piece
    parts = [part.to(total.device) for part in parts]
    if kind == "factors":
        left, right, steps = parts
        total.view(len(total), -1).addmm_((left * steps).to(total.dtype), right.T.to(total.dtype), alpha=sign)
    elif kind == "dense":
        total.add_(parts[0], alpha=sign)
    else:
        indices = (parts[0].long(),) if kind == "rows" else tuple(parts[0])
        total.index_put_(indices, parts[1].to(total.dtype) * sign, accumulate=True)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _unit_columns(matrix: Tensor) -> Tensor:
    return matrix / matrix.abs().amax(dim=0).clamp_min(1e-30)


def _quantised(matrix: Tensor) -> tuple[Tensor, Tensor]:
    steps = matrix.abs().amax(dim=0).clamp_min(1e-30) / 127
    return (matrix / steps).round().to(torch.int8), steps
