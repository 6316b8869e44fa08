"""BatchNorm over the global batch, on any device. torch's own SyncBatchNorm refuses CPU tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from potluck.data.loop_tracker import LoopTracker
from potluck.distributed.communicator import Communicator
from potluck.hardware.transfer import upload
from potluck.utils import wire
from potluck.utils.compat import torch_compat
from potluck.utils.log import Notes
from potluck.utils.patching import ForwardPatch

_LABEL = "BatchNorm in training mode"
_STOCK_FORWARDS = (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, torch_compat.BatchNorm)


def is_stock(module: nn.Module) -> bool:
    return type(module).forward in _STOCK_FORWARDS


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, comm: Communicator) -> Tensor:
        context.comm = comm
        if comm.size == 1 or (comm.device_group is not None and not table.is_cpu):
            comm.announce(f"{_LABEL} ({table.shape[-1]} channels)")
            comm.all_reduce(total := table.clone(memory_format=torch.contiguous_format)).wait()
            return total
        tables = [wire.decode(raw) for raw in comm.all_gather_bytes(_LABEL, wire.encode(table))]
        return upload(torch.stack(tables).sum(0), table.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, context.comm), None


class _Moments(torch.autograd.Function):
    """Each channel's variance and mean. It and `_Affine` keep only the input for backward, as torch's kernel does.

    Their gradients nearly cancel, so both go to `wide`, the input in fp32, and are summed before fp16 could overflow.
    """

    @staticmethod
    def forward(context: Any, wide: Tensor, input: Tensor) -> tuple[Tensor, Tensor]:
        variance, mean = torch.var_mean(wide, across(input), correction=0)
        context.save_for_backward(input, mean)
        return variance, mean

    @staticmethod
    def backward(context: Any, of_variance: Tensor, of_mean: Tensor) -> tuple[Tensor, None]:
        input, mean = context.saved_tensors
        count = input.numel() // len(mean)
        slope, level = _along(input, 2 * of_variance / count), _along(input, of_mean / count)
        return torch.addcmul(level, input - _along(input, mean), slope), None


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, wide: Tensor, input: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        context.save_for_backward(input, mean, scale)
        return (wide - _along(input, mean)).mul_(_along(input, scale)).add_(_along(input, shift)).to(input.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, mean, scale = context.saved_tensors
        of_scale = ((input - _along(input, mean)) * gradient).sum(across(input))
        of_shift = gradient.sum(across(input), dtype=scale.dtype)
        return gradient * _along(input, scale), None, -of_shift * scale, of_scale, of_shift


def across(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _along(input: Tensor, per_channel: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (input.dim() - 2))


class SharedBatchNorm(ForwardPatch):
    """Joins the shares' statistics. With a group of one it keeps them per share, and allows a share of one sample."""

    def __init__(self, module: nn.Module, comm: Communicator, loop_tracker: LoopTracker) -> None:
        super().__init__(module)
        self.comm = comm
        self.loop_tracker = loop_tracker

    @torch_compat.disable_dynamo
    def __call__(self, input: Tensor) -> Tensor:
        norm: Any = self.module
        share = self.loop_tracker.share
        uses_batch = norm.training or norm.running_mean is None
        if not uses_batch or (share is None and not torch.is_grad_enabled()):
            return nn.BatchNorm1d.forward(norm, input)
        is_filler = share is not None and share.size == 0
        count = 0 if is_filler else input.numel() // input.shape[1]
        if self.comm.size == 1 and count > 1:
            return nn.BatchNorm1d.forward(norm, input)
        torch_compat.check_input_dim(norm, input)
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        total, mean, variance = self._statistics(wide, input, count)
        if norm.training and norm.track_running_stats:
            _update_running(norm, total, mean.detach(), variance.detach())
        scale = torch.rsqrt(variance + norm.eps)
        scale = scale if norm.weight is None else scale * norm.weight
        shift = torch.zeros_like(mean) if norm.bias is None else norm.bias
        output: Tensor = _Affine.apply(wide, input, mean, scale, shift)
        return output

    def _statistics(self, wide: Tensor, input: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        if count:
            variance, mean = _Moments.apply(wide, input)
        else:
            # Still part of the graph, so that this rank joins the exchange in backward.
            variance = mean = wide[:0].sum(across(input))
        row = torch.stack([torch.full_like(mean, count), mean, variance])
        rows = [row if rank == self.comm.rank else torch.zeros_like(row) for rank in range(self.comm.size)]
        counts, means, variances = _SumOverRanks.apply(torch.stack(rows), self.comm).unbind(1)
        # It stays on the device, since reading it would make the host wait at every layer.
        total = counts[:, 0].detach().sum()
        weights = counts.detach() / total.clamp_min(1)
        mean = (weights * means).sum(0)
        return total, mean, (weights * (variances + (means - mean) ** 2)).sum(0)


def _update_running(norm: Any, total: Tensor, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked.add_(1)
    momentum = norm.num_batches_tracked.to(mean.dtype).reciprocal() if norm.momentum is None else norm.momentum
    # A single value has no variance, and changes nothing.
    momentum = (total > 1).to(mean.dtype) * momentum
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance * total / (total - 1).clamp_min(1))):
        # Through `data`, because an earlier forward's graph may hold these buffers.
        running.data.lerp_(value.to(running.dtype), momentum.to(running.dtype))


def stop_nan_in_backward(loss: Tensor) -> None:
    """A share of weight zero still passes gradients on through the joint statistics, and its loss may be NaN."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            node.register_hook(_without_nan)
            pending.extend(following for following, _ in node.next_functions)


def _without_nan(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(g if g is None or g.is_sparse else g.nan_to_num(0.0, 0.0, 0.0) for g in gradients)


class BatchNormRegistry:
    """The prepared models' BatchNorm layers, and whether they normalise over the global batch."""

    def __init__(self, loop_tracker: LoopTracker, notes: Notes) -> None:
        #: A backward exchanges statistics, so even a rank of weight zero has gradients to give.
        self.is_global = False
        self._loop_tracker = loop_tracker
        self._notes = notes
        self._layers: list[nn.Module] = []
        self._patches: list[SharedBatchNorm] = []

    def add(self, model: nn.Module, only_sync_layers: bool) -> None:
        """With `only_sync_layers`, as under DistributedDataParallel, only SyncBatchNorm can see the global batch."""
        for layer in model.modules():
            if not is_batch_norm(layer) or layer in self._layers:
                continue
            self._layers.append(layer)
            if only_sync_layers and not isinstance(layer, nn.SyncBatchNorm):
                continue
            if not is_stock(layer):
                self._notes.warn(
                    f"{type(layer).__name__} has a forward of its own, so it normalises each share apart. "
                    "For the global batch's statistics, use torch's BatchNorm layers."
                )
                continue
            patch = SharedBatchNorm.find(layer) or SharedBatchNorm(layer, Communicator(), self._loop_tracker)
            # An earlier run may have prepared it.
            patch.loop_tracker = self._loop_tracker
            self._patches.append(patch)

    def has(self, layer: nn.Module) -> bool:
        return layer in self._layers

    def normalise_over(self, comm: Communicator | None, sync: str) -> None:
        """Over the shares of `comm`'s ranks; or with None, over each share apart. `sync` is for the note."""
        if not self._patches:
            return
        self.is_global = comm is not None
        for patch in self._patches:
            patch.comm = comm or Communicator()
        if not self.is_global:
            self._notes.once(
                f"BatchNorm normalises each share apart under {sync} sync, and its running statistics are "
                "averaged. For the global batch's statistics, use --sync exact."
            )

    def running_statistics(self, only_training: bool) -> list[Tensor]:
        layers = [layer for layer in self._layers if layer.training or not only_training]
        return [buffer for layer in layers for buffer in layer.buffers(recurse=False) if buffer.is_floating_point()]


def average_statistics(own: list[Tensor], weights: Sequence[float], all_values: Sequence[list[Tensor]]) -> None:
    if total := sum(weights):
        for mine, *theirs in zip(own, *all_values, strict=True):
            mean = sum(weight / total * values for weight, values in zip(weights, theirs, strict=True))
            mine.data.copy_(torch.as_tensor(mean))
