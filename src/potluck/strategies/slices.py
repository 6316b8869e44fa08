"""A slice of a weight under local sync: what all ranks agree on, and this rank's change since, as bytes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from potluck.errors import PotluckError
from potluck.tensor_bytes import bytes_of, tensor_from

#: Values sent for one slice: few enough to stay in a CPU's cache, and to spread evenly over steps.
_VALUES = 1 << 17
_BLOCK = 128
#: A smaller tensor goes in fp32.
_LEAST_QUANTISED = 4096
#: Of an embedding with many rows, only the part that changed most goes each time.
_MANY_ROWS, _ROWS_TO_ONE_SENT = 2048, 8
_ENERGY_WHEN_THOROUGH = 0.99


def slices_of(parameter: Tensor, is_embedding: bool, is_adaptive: bool) -> list["Slice"]:
    if not parameter.numel():
        return []
    rows = len(parameter) if parameter.dim() else 1
    by_rows = is_embedding and rows >= _MANY_ROWS
    count = min(rows, math.ceil(parameter.numel() / (_VALUES * (_ROWS_TO_ONE_SENT if by_rows else 1))))
    # Interleaved, since an embedding's frequent rows lie together.
    return [Slice(parameter, slice(start, None, count), by_rows, is_adaptive) for start in range(count)]


class Slice:
    """What quantising misses stays in the weights, and so in the next change: that is the error feedback."""

    def __init__(self, parameter: Tensor, rows: slice, by_rows: bool, is_adaptive: bool) -> None:
        #: Its optimizer divides by the gradient's size, as Adam does.
        self.is_adaptive = is_adaptive
        self.is_in_flight = False
        #: Each rank's samples so far, when this was last merged.
        self.samples_then: Sequence[float] | None = None
        self._parameter = parameter
        self._rows = rows
        self._agreed = self._read()
        self._parked: Tensor | None = None
        self._rows_sent = math.ceil(len(self._agreed) / _ROWS_TO_ONE_SENT) if by_rows else 0
        self.size = self._size_of(self._rows_sent)

    def encode(self, thorough: bool) -> tuple[bytes, float, float]:
        """The change, its squared norm, and the agreed values' squared norm."""
        change = self._weights().cpu() - self._agreed if self._parked is None else self._parked
        change, start = change.float(), b""
        energies = torch.linalg.vector_norm(change.reshape(len(change), -1), dim=1).square()
        if self._rows_sent:
            count = self._rows_sent
            if thorough:
                reached = energies.sort(descending=True).values.cumsum(0)
                count = min(len(change), 1 + int((reached < _ENERGY_WHEN_THOROUGH * reached[-1]).sum()))
            rows = energies.topk(count, sorted=False).indices
            change, start = change[rows], count.to_bytes(4, "little") + bytes_of(rows.int())
        return start + _pack(change.reshape(-1)), float(energies.sum()), float(self._agreed.norm()) ** 2

    def merge(self, messages: list[memoryview], factors: Sequence[float], me: int) -> None:
        """Take one change from the front of each rank's message, and keep what this rank has done since it sent."""
        for rank, factor in enumerate(factors):
            rows, change, messages[rank] = self._take(messages[rank])
            # Multiplied and added apart: a fused operation rounds differently on different CPUs.
            weighted = change * factor
            _add(self._agreed, rows, weighted)
            if self._parked is None:
                _add(self._weights(), rows, weighted.sub_(change) if rank == me else weighted)
            elif rank == me:
                _add(self._parked, rows, change.neg_())

    def park(self) -> None:
        """Show the agreed values, and set this rank's change aside."""
        if self._parked is None:
            self._parked = self._weights().cpu() - self._agreed
        self._weights().copy_(self._agreed)

    def unpark(self) -> None:
        if self._parked is not None:
            # The script may have changed the weights meanwhile, alike on all ranks.
            self._agreed = self._read()
            _add(self._weights(), None, self._parked)
            self._parked = None

    def _weights(self) -> Tensor:
        # Through `data`, because a retained graph may hold the parameter.
        data = self._parameter.data
        data = torch.view_as_real(data.unsqueeze(-1)) if data.is_complex() else data
        return (data if data.dim() else data.unsqueeze(0))[self._rows]

    def _read(self) -> Tensor:
        weights = self._weights()
        dtype = torch.promote_types(weights.dtype, torch.float32)
        return weights.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)

    def _size_of(self, rows: int) -> int:
        values = rows * self._agreed[0].numel() if rows else self._agreed.numel()
        return (4 + 4 * rows if rows else 0) + _packed_size(values)

    def _take(self, message: memoryview) -> tuple[Tensor | None, Tensor, memoryview]:
        count = int.from_bytes(message[:4], "little") if self._rows_sent else 0
        end = self._size_of(count)
        if len(message) < end or (self._rows_sent and not 0 < count <= len(self._agreed)):
            raise PotluckError("the ranks train different parameters. Call run.prepare alike on all of them.")
        if not count:
            return None, _unpack(message[:end], self._agreed.shape), message[end:]
        rows = tensor_from(message[4 : 4 + 4 * count], torch.int32, [count]).long()
        return rows, _unpack(message[4 + 4 * count : end], (count, *self._agreed.shape[1:])), message[end:]


def _add(target: Tensor, rows: Tensor | None, values: Tensor) -> None:
    values = values.to(target.device)
    if rows is None:
        target.add_(values)
    else:
        target.index_add_(0, rows.to(target.device), values.to(target.dtype))


def _packed_size(values: int) -> int:
    return 4 * values if values < _LEAST_QUANTISED else math.ceil(values / _BLOCK) * (2 + _BLOCK // 2)


def _pack(values: Tensor) -> bytes:
    """Four bits a value, with a step in bf16 for each block."""
    if len(values) < _LEAST_QUANTISED:
        return bytes(bytes_of(values))
    if spare := -len(values) % _BLOCK:
        values = torch.nn.functional.pad(values, (0, spare))
    blocks = values.view(-1, _BLOCK)
    steps = (blocks.abs().amax(dim=1, keepdim=True) / 7).clamp_min(1e-30).bfloat16()
    # From 1.5 to 15.5, give or take the step's rounding, and then cut to whole numbers.
    codes = (blocks / steps.float()).add_(8.5).view(-1).to(torch.uint8)
    low, high = codes.view(2, -1)
    return b"".join([bytes_of(steps), bytes_of(low.add_(high, alpha=16))])


def _unpack(raw: memoryview, shape: Sequence[int]) -> Tensor:
    count = math.prod(shape)
    if count < _LEAST_QUANTISED:
        return tensor_from(raw, torch.float32, shape)
    blocks = math.ceil(count / _BLOCK)
    steps = tensor_from(raw[: 2 * blocks], torch.bfloat16, (blocks, 1)).float()
    codes = tensor_from(raw[2 * blocks :], torch.uint8, (blocks * _BLOCK // 2,))
    values = torch.cat([codes & 15, codes >> 4]).float().view(blocks, _BLOCK).sub_(8).mul_(steps)
    return values.view(-1)[:count].view(tuple(shape))
