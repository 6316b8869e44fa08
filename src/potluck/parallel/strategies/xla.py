"""TPUs: one process, the weights whole on every chip, and each batch cut among the chips by XLA's SPMD.

XLA compiles a step for each new shape. So a short batch is filled out with copies whose gradient is multiplied by zero,
once a step has shown that this is exact. Otherwise it runs as it is, which costs one more compilation.
"""

from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as spmd
import torch_xla.runtime
from torch import Tensor, nn
from torch.optim import Optimizer

from potluck.data.callback import Callback
from potluck.data.loader_pass import LoaderPass
from potluck.data.loop_tracker import LoopTracker
from potluck.distributed.communicator import Communicator
from potluck.hardware import transfer
from potluck.parallel import batchnorm
from potluck.parallel.strategies.base import PrepareOptions, Strategy
from potluck.utils import tree
from potluck.utils.log import Notes
from potluck.utils.patching import ForwardPatch


class XlaStrategy(Strategy, Callback):
    def __init__(self, comm: Communicator, device: torch.device, loop_tracker: LoopTracker, notes: Notes) -> None:
        super().__init__(comm, device, notes)
        chips = torch_xla.runtime.global_runtime_device_count()
        notes.once(f"XLA: {chips} {torch_xla.runtime.device_type()} device(s) share each batch, from this one process.")
        self._mesh = spmd.Mesh(np.arange(chips), (chips,), ("batch",))
        self._loop_tracker = loop_tracker
        self._models: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        #: By loader: the size of its first batch, and why its batches may not be padded, or "" if they may.
        self._sizes: dict[str, int] = {}
        self._obstacles: dict[str, str] = {}
        #: For the batch in hand: 1 for each real sample, and 0 for each copy.
        self._mask: Tensor | None = None
        self._masked: set[Any] = set()

    def setup_module(self, model: nn.Module, options: PrepareOptions) -> dict[int, Tensor]:
        if not self._models:
            # torch.manual_seed does not reach XLA's dropout.
            torch_xla.manual_seed(torch.initial_seed() % 2**63)
        self._models.append(model)
        model.register_forward_hook(self._mask_outputs)
        for module in model.modules():
            if batchnorm.is_stock(module) and not _UnbiasedVariance.is_on(module):
                _UnbiasedVariance(module)
        return super().setup_module(model, options)

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        super().setup_optimizer(optimizer)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            # Nothing else would end the graph of a loop that has no prepared loader.
            optimizer.register_step_post_hook(lambda *_: None if self._loop_tracker.open else torch_xla.sync())

    def batch_to_device(self, batch: Any, loop: LoaderPass) -> Any:
        assert loop.share is not None
        size, self._mask = loop.share.size, None
        trains = torch.is_grad_enabled() and any(model.training for model in self._models)
        if trains and tree.count_samples(batch) == size:
            full = self._sizes.setdefault(loop.name, size)
            has_only_tensors = all(isinstance(leaf, Tensor) for leaf in tree.leaves(batch))
            if size < full and self._obstacles.get(loop.name) == "" and has_only_tensors:
                rows = torch.arange(full) % size
                batch = tree.map_leaves(lambda leaf: leaf[rows] if _has_rows(leaf, size) else leaf, batch)
                loop.share.padding, size = full - size, full
            elif size < full and loop.name in self._obstacles:
                reason = self._obstacles[loop.name] or "it holds more than tensors"
                self.notes.once(f"a short batch is not padded, so XLA compiles once more: {reason}.")
            self._mask = self._spread((torch.arange(size) < loop.share.size).float(), size)
        return tree.map_leaves(lambda leaf: self._spread(leaf, size), batch)

    def prepare_loss(self, loss: Tensor, count: Any) -> Tensor:
        """A mean over the padded batch becomes one over its real samples, as far as the gradient goes."""
        loop = self._loop_tracker.latest()
        if self._mask is None or loop is None:
            return loss
        if not self._obstacles.get(loop.name):
            self._obstacles[loop.name] = self._obstacle(loss, count)
        return loss * (len(self._mask) / self._mask.sum()).to(loss.dtype)

    def on_batch_end(self, loop: LoaderPass) -> None:
        self._mask, self._masked = None, set()
        torch_xla.sync()

    on_pass_end = on_batch_end

    def _spread(self, leaf: Any, size: int) -> Any:
        moved = transfer.to_device(leaf, self.device)
        if _has_rows(moved, size):
            spmd.mark_sharding(moved, self._mesh, ("batch", *[None] * (moved.dim() - 1)))
        return moved

    def _mask_outputs(self, model: nn.Module, inputs: Any, output: Any) -> None:
        mask = self._mask
        for leaf in tree.leaves(output) if mask is not None else ():
            if mask is not None and _has_rows(leaf, len(mask)) and leaf.grad_fn is not None:
                leaf.register_hook(
                    lambda gradient: gradient * mask.to(gradient.dtype).view(-1, *[1] * (gradient.dim() - 1))
                )
                self._masked.add(leaf.grad_fn)

    def _obstacle(self, loss: Tensor, count: Any) -> str:
        if count is not None:
            return "the loss has a count of its own"
        if any(batchnorm.is_batch_norm(part) and part.training for model in self._models for part in model.modules()):
            return "BatchNorm would count the copies"
        pending, seen = [loss.grad_fn], set(self._masked)
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                if hasattr(node, "variable"):
                    return "part of the loss does not pass through the model's per-sample outputs"
                seen.add(node)
                pending += [following for following, _ in node.next_functions]
        return ""


class _UnbiasedVariance(ForwardPatch):
    """XLA's BatchNorm keeps the biased variance as its running one, and PyTorch's the unbiased."""

    def __call__(self, input: Tensor) -> Any:
        norm: Any = self.module
        if not norm.training or norm.running_var is None:
            return self.__wrapped__(input)
        before, output = norm.running_var.clone(), self.__wrapped__(input)
        variance = input.detach().to(before.dtype).var(batchnorm.across(input))
        momentum = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
        norm.running_var = before + momentum * (variance - before)
        return output


def _has_rows(leaf: Any, size: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.shape[:1] == (size,)
