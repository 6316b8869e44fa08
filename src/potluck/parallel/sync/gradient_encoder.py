"""Chooses a codec for each of one rank's gradients, and keeps what the codec loses.

A large matrix travels as two thin int8 factors, a thin one and an embedding's used rows as int8, and the rest as bf16.
What the factors miss is kept, and added to the next gradient (error feedback).
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from potluck.parallel.sync.codec import GradientCodec
from potluck.parallel.sync.gradient_codecs import CODECS, RANK, Bfloat16, Int8Factors, Int8Rows, SparseBfloat16

#: A thinner matrix, such as a classifier's head, saves too little to be worth approximating.
_THINNEST = 4 * RANK
#: A guess at how many of an embedding's rows a share uses.
_ROWS_USED = 200
#: A shorter row is not worth its index and its scale.
_SHORTEST_ROW = 16

#: A codec's name and its payload, which stay on the gradient's device.
Piece = list[Any]


def piece_bytes(parameter: Tensor, is_embedding: bool) -> int:
    """About what a gradient of this shape shrinks to."""
    if parameter.dim() < 2 or not parameter.numel():
        return int(Bfloat16().encoded_bits(parameter.shape)) // 8
    rows, columns = len(parameter), parameter.numel() // len(parameter)
    if is_embedding:
        return min(rows, _ROWS_USED) * columns
    codec: GradientCodec = Int8Rows() if min(rows, columns) < _THINNEST else Int8Factors()
    return int(codec.encoded_bits(parameter.shape)) // 8


def residual_bytes(parameter: Tensor) -> int:
    """What the encoder keeps on the device for a dense gradient: the residual, and the last right factor."""
    rows = len(parameter) if parameter.dim() > 1 else 0
    columns = parameter.numel() // max(rows, 1)
    return 4 * (rows + RANK) * columns if min(rows, columns) >= _THINNEST else 0


def compressed_bytes(parameters: Sequence[Tensor], embeddings: Collection[int]) -> int:
    return sum(piece_bytes(p, key in embeddings) for key, p in enumerate(parameters) if p.requires_grad)


class GradientEncoder:
    def __init__(self) -> None:
        self._residuals: dict[int, Tensor] = {}
        self._factors: dict[int, Int8Factors] = {}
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
        codec = self._codec_for(key, gradient, is_embedding)
        if not isinstance(codec, Int8Factors):
            return [type(codec).__name__, *codec.encode(gradient)]
        gradient = gradient.flatten(1)
        if (matrix := self._residuals.get(key)) is not None:
            torch.add(gradient, matrix, alpha=self._carry, out=matrix)
        else:
            matrix = self._residuals[key] = gradient.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        payload = codec.encode(matrix)
        codec.add_decoded(payload, matrix, scale=-1)
        return [Int8Factors.__name__, *payload]

    def _codec_for(self, key: int, gradient: Tensor, is_embedding: bool) -> GradientCodec:
        if gradient.is_complex():
            return Bfloat16()
        if gradient.is_sparse:
            return SparseBfloat16()
        if is_embedding:
            # Two passes that are much faster than `any`.
            rows = ((gradient.amax(dim=1) != 0) | (gradient.amin(dim=1) != 0)).nonzero().squeeze(1)
            if 2 * len(rows) <= len(gradient):
                return Int8Rows(rows)
        columns = math.prod(gradient.shape[1:])
        if gradient.dim() < 2 or columns < _SHORTEST_ROW or not len(gradient):
            return Bfloat16()
        if min(len(gradient), columns) < _THINNEST:
            return Int8Rows()
        return self._factors.setdefault(key, Int8Factors(self._generator))


def decode(pieces: list[Piece], like: Tensor, spent: Tensor | None = None) -> Tensor:
    """The sum of the ranks' pieces for one parameter. It may be written over `spent`, which spares page faults."""
    if all(CODECS[piece[0]] is SparseBfloat16 for piece in pieces):
        indices, values = torch.cat([piece[1] for piece in pieces], 1), torch.cat([piece[2] for piece in pieces])
        total = torch.sparse_coo_tensor(indices, values.to(like.dtype), like.shape, check_invariants=True)
        return total.coalesce().to(like.device)
    dtype = torch.promote_types(like.dtype, torch.float32)
    if spent is not None and spent.dtype == dtype and not spent.is_sparse and spent.is_contiguous():
        total = spent
    else:
        total = torch.empty(like.shape, dtype=dtype, device=like.device)
    if factors := [payload for name, *payload in pieces if CODECS[name] is Int8Factors]:
        Int8Factors.write_sum(factors, total)
    else:
        total.zero_()
    for name, *payload in pieces:
        if CODECS[name] is not Int8Factors:
            CODECS[name].add_decoded([part.to(total.device) for part in payload], total)
    # Fused optimizers need a gradient with its parameter's strides, as in channels-last.
    return total.to(like.dtype) if like.is_contiguous() else torch.empty_like(like).copy_(total)
