"""Exact sync: gradients are summed in buckets, while backward still runs.

Nobody declares which parameters a loss uses. The buckets hold those that the previous backward used; the ranks then
compare what this one used, and a second round sums whatever the buckets missed.
"""

from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from potluck.distributed.communicator import Communicator, HeaderExchange
from potluck.distributed.work import Work
from potluck.hardware.transfer import Download
from potluck.parallel.sync.base import Gradients, StepInfo, SyncContext, SyncMethod
from potluck.utils import wire
from potluck.utils.compat import torch_compat

_BUCKET_BYTES = 25 << 20


def in_buckets(keys: Iterable[int], tensors: Sequence[Tensor]) -> list[list[int]]:
    """Runs of keys whose tensors can share one flat buffer."""
    buckets: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for key in keys:
        tensor = tensors[key]
        bucket, size = filling.get(tensor.dtype, ([], 0))
        if not bucket or size + tensor.nbytes > _BUCKET_BYTES:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(key)
        filling[tensor.dtype] = bucket, size + tensor.nbytes
    return buckets


class ExactSync(SyncMethod):
    name = "exact"
    is_exact = True
    global_batch_norm = True

    def __init__(self, context: SyncContext) -> None:
        super().__init__(context)
        self._slots: dict[int, _BucketedSum] = {}

    def before_backward(self, step: StepInfo) -> None:
        assert step.exchange is not None
        if step.slot not in self._slots:
            self._slots[step.slot] = _BucketedSum(self.context.comm, self.context.registry.parameters)
        self._current = self._slots[step.slot]
        self._current.begin(step.exchange, step.overlap)

    def on_gradient(self, key: int) -> None:
        self._current.on_gradient(key)

    def after_backward(self, step: StepInfo) -> Gradients:
        return self._current.finish()


class _BucketedSum:
    """Sums the gradients of one `run.backward` in the loop, step after step."""

    def __init__(self, comm: Communicator, parameters: list[Tensor]) -> None:
        self._comm = comm
        self._parameters = parameters
        self._expected: list[int] = []
        self._plan: list[list[int]] = []
        self._buffers: dict[int, Tensor] = {}
        self._exchange: HeaderExchange | None = None
        self._overlaps = False
        self._used: set[int] = set()
        #: Buckets that are on their way to the CPU, and those that are being summed.
        self._staged: deque[tuple[list[int], Tensor, Download | None]] = deque()
        self._sent: list[tuple[list[int], Tensor, Work]] = []

    def begin(self, exchange: HeaderExchange, overlap: bool) -> None:
        self._exchange, self._overlaps = exchange, overlap
        self._used, self._staged, self._sent = set(), deque(), []

    def on_gradient(self, key: int) -> None:
        self._used.add(key)
        self._send_staged(waits=False)
        while self._overlaps and self._packed < len(self._plan):
            bucket = self._plan[self._packed]
            assert self._exchange is not None
            # No bucket may be sent until the ranks are known to be in the same call.
            if bucket[-1] not in self._used or not self._used.issuperset(bucket) or not self._exchange.done():
                return
            self._exchange.wait()
            self._pack(bucket)

    @property
    def _packed(self) -> int:
        return len(self._staged) + len(self._sent)

    def finish(self) -> Gradients:
        """The summed gradients. Each rank's own are taken out of `p.grad`."""
        parameters = self._parameters
        held = [key for key, parameter in enumerate(parameters) if parameter.grad is not None]
        used = self._used.union(held) if self._overlaps else set(held)
        for bucket in self._plan[self._packed :]:
            self._pack(bucket)
        self._send_staged(waits=True)
        flags = torch.zeros(3, len(parameters), dtype=torch.int32, device="cpu")
        flags[0, list(used)] = 1
        for key in held:
            if (gradient := parameters[key].grad) is not None:
                flags[2 if gradient.is_sparse else 1, key] = 1
        self._comm.all_reduce(flags).wait()
        anywhere, missed, sparse = (row.nonzero().flatten().tolist()[::-1] for row in flags)

        only_sparse = [key for key in sparse if key not in missed]
        for bucket in in_buckets(missed, parameters):
            self._pack(bucket, densify=True)
        self._send_staged(waits=True)
        totals = self._sum_sparse(only_sparse) if only_sparse else {}
        wanted = set(anywhere)
        for bucket, flat, work in self._sent:
            work.wait()
            for key, part in zip(bucket, flat.split([parameters[key].numel() for key in bucket]), strict=True):
                if key in wanted:
                    part = _laid_out_like(part, parameters[key])
                    totals[key] = part.add_(totals[key]) if key in totals else part
        self._sent = []
        expected = [key for key in anywhere if key not in only_sparse]
        if expected != self._expected:
            self._expected, self._plan, self._buffers = expected, in_buckets(expected, parameters), {}
        return totals

    def _pack(self, bucket: list[int], densify: bool = False) -> None:
        parts = []
        for key in bucket:
            parameter = self._parameters[key]
            gradient = parameter.grad
            if gradient is None or (gradient.is_sparse and not densify):
                parts.append(parameter.new_zeros(parameter.numel()))
            else:
                parts.append((gradient.to_dense() if gradient.is_sparse else gradient).detach().reshape(-1))
                # Anything that arrives later, as under reentrant checkpointing, then shows as missed.
                parameter.grad = None
        flat = torch.cat(parts, out=self._buffer_for(bucket, parts)) if len(parts) > 1 else parts[0].contiguous()
        self._staged.append((bucket, flat, self._comm.stage(flat)))
        self._send_staged(waits=False)

    def _send_staged(self, waits: bool) -> None:
        """In order, as their copies arrive. So backward is never held up by the device."""
        while self._staged:
            bucket, flat, download = self._staged[0]
            if not (waits or download is None or download.done()):
                return
            self._sent.append((bucket, flat, self._comm.all_reduce(flat, download)))
            self._staged.popleft()

    def _buffer_for(self, bucket: list[int], parts: list[Tensor]) -> Tensor | None:
        """The last step's, if no gradient still views it. On a CPU, fresh memory costs a page fault every 4 KiB."""
        if not parts[0].is_cpu or bucket not in self._plan:
            return None
        buffer = self._buffers.get(bucket[0])
        if (
            buffer is None
            or buffer.dtype != parts[0].dtype
            or torch_compat.storage_users(buffer) > torch_compat.storage_users(torch.empty(1))
        ):
            buffer = self._buffers[bucket[0]] = parts[0].new_empty(sum(map(len, parts)))
        # An alias, so that a collective or a gradient that holds it counts as a user.
        return buffer.detach()

    def _sum_sparse(self, keys: list[int]) -> dict[int, Tensor]:
        mine = {}
        for key in keys:
            if (gradient := self._parameters[key].grad) is not None:
                gradient, self._parameters[key].grad = gradient.coalesce(), None
                mine[key] = gradient.indices(), gradient.values()
        everyone = [
            wire.decode(raw) for raw in self._comm.all_gather_bytes("run.backward's sparse rows", wire.encode(mine))
        ]
        totals = {}
        for key in keys:
            indices, values = zip(*(theirs[key] for theirs in everyone if key in theirs), strict=True)
            like = self._parameters[key]
            total = torch.sparse_coo_tensor(torch.cat(indices, 1), torch.cat(values), like.shape, check_invariants=True)
            totals[key] = total.coalesce().to(like.device)
        return totals


def _laid_out_like(flat: Tensor, parameter: Tensor) -> Tensor:
    """Fused optimizers need a gradient with its parameter's strides, as in channels-last."""
    gradient = flat.view(parameter.shape)
    return gradient if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient)
