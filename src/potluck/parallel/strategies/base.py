"""A strategy places one replica of a model on its devices, and converts between its parts and whole tensors."""

import contextlib
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from potluck.data.loader_pass import LoaderPass
from potluck.distributed.communicator import Communicator
from potluck.hardware import memory, placement, transfer
from potluck.parallel.sync.base import SyncContext, SyncMethod
from potluck.utils.log import Notes
from potluck.utils.plain_model import load_weights, weights_of

#: Gives the values of a checkpoint's tensor, which may still be on rank 0. All ranks call it alike.
Fetch = Callable[[Any], Any]


@dataclass(frozen=True)
class PrepareOptions:
    """What `run.prepare` knows about a model, beyond the model."""

    dtype: torch.dtype | None = None
    placement: Mapping[str, int] | None = None
    #: If not, the script has put the model where it wants it.
    moves: bool = True
    #: For each module by name, without its children: the bytes that it keeps for backward, and the work of its step.
    #: Only rank 0 calls it.
    demands: Callable[[], tuple[Mapping[str, int], Mapping[str, float]]] = lambda: ({}, {})
    #: The ids of the parameters that stay in the CPU's memory.
    streamed: frozenset[int] = frozenset()


class Strategy:
    """The base of all strategies, and itself `replicate`. Code outside a strategy asks these flags, never its name."""

    name = "replicate"
    #: No rank holds the whole model.
    is_model_parallel = False
    #: Each rank holds some rows of every weight.
    shards_weights = False
    #: Each layer runs on one rank, uncompiled, and `placement` may say on which.
    places_layers = False
    #: Other ranks' gradients arrive during backward, so a rank of weight zero must keep what it gets.
    sums_in_backward = False
    #: Of the ranks that compute one loss, only one counts it.
    loss_factor = 1.0

    def __init__(self, comm: Communicator, device: torch.device, notes: Notes) -> None:
        self.comm = comm
        self.notes = notes
        self.device = device
        #: The ranks that run this rank's layers on the other shares.
        self.data_parallel_group = comm

    def setup_module(self, model: nn.Module, options: PrepareOptions) -> dict[int, Tensor]:
        """Put the model on the devices. Gives the parameters that were replaced, by the old one's id."""
        if options.streamed:
            self.place(model.parameters(), options)
            placement.move_buffers(model, self.device, options.dtype)
        elif options.moves:
            placement.move_model(model, self.device, options.dtype)
        memory.count_as_on_device(t for t in (*model.parameters(), *model.buffers()) if id(t) not in options.streamed)
        return {}

    def place(self, parameters: Iterable[Tensor], options: PrepareOptions) -> None:
        """Whole parameters that this rank holds."""
        for parameter in parameters:
            if id(parameter) in options.streamed:
                with memory.in_cpu_memory():
                    placement.move_parameters([parameter], torch.device("cpu"), options.dtype)
            else:
                placement.move_parameters([parameter], self.device, options.dtype)
                memory.count_as_on_device([parameter])

    def sync_method(self, context: SyncContext) -> SyncMethod | None:
        """The strategy's own way to finish a step's gradients, if `--sync` does not apply to it."""
        return None

    def divides(self, tensor: Tensor) -> bool:
        """Whether this parameter or buffer is one that each rank has only a part of, or none."""
        return False

    def has_copies(self, tensor: Tensor) -> bool:
        """Whether this rank holds values of it that some other rank should hold too."""
        return True

    def part_number(self, tensor: Tensor) -> int:
        """Ranks for which this is equal hold the same part of the tensor."""
        return 0

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        """Have an optimizer follow its parameters to where they are now."""
        placement.move_state(optimizer)

    def batch_to_device(self, batch: Any, loop: LoaderPass) -> Any:
        return transfer.to_device(batch, self.device, self.notes)

    def prepare_loss(self, loss: Tensor, count: Any) -> Tensor:
        """What to run backward on, given the script's loss."""
        return loss

    def backward(self, run_backward: Callable[[], object], contributes: bool) -> None:
        run_backward()

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's part of a parameter or a gradient, as a plain tensor."""
        return tensor

    def on_all_ranks(self, holds: bool) -> bool:
        """Whether something holds for the whole gradient, given that it `holds` for this rank's part."""
        return holds

    def clip_grad_norm(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float) -> Tensor:
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def reading_parts(self) -> AbstractContextManager[None]:
        """Inside, a `state_dict` is as this rank has it: all keys and whole shapes, but maybe not all values."""
        return contextlib.nullcontext()

    def raw_state(self, model: nn.Module) -> dict[str, Any]:
        with self.reading_parts():
            return model.state_dict(keep_vars=True)

    def weights(self, model: nn.Module, copy: bool, left_out: Container[str] = ()) -> dict[str, Any]:
        """Whole, under the plain model's keys. Unless it is a `copy`, only rank 0's need hold values."""
        return weights_of(model, copy, left_out)

    def load_weights(
        self, model: nn.Module, weights: dict[str, Any], fetch: Fetch, left_out: Container[str] = ()
    ) -> None:
        load_weights(model, weights, left_out)

    def gathering_into(self, folder: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Inside, what rank 0 gathers for a save waits on that folder's disk."""
        return contextlib.nullcontext()

    def show_trained_weights(self, model: nn.Module) -> None:
        """Collective. Let every rank read them until the next backward, if they are few."""

    def current(self, parameter: Tensor) -> Tensor:
        """What stands for a parameter that the script took hold of before `prepare`."""
        return parameter

    def holds(self, tensor: Tensor) -> bool:
        """Whether this rank has any of its values."""
        return True

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """As the plain optimizer's `state_dict`. Only rank 0's need hold values."""
        return optimizer.state_dict()

    def local_state(self, parameter: Tensor, whole: dict[str, Any], on_cpu: bool) -> dict[str, Any] | None:
        """This rank's part of the optimizer's state for one parameter."""
        return whole

    def sum_copies(self, parameters: Sequence[Tensor], gradients: dict[int, Tensor], key: int) -> Tensor:
        """One parameter's unfinished gradient, summed over the ranks, on the CPU."""
        total = torch.zeros(parameters[key].shape, dtype=parameters[key].dtype)
        if key in gradients:
            total.add_(gradients[key].cpu())
        self.comm.all_reduce(total).wait()
        return total

    def whole_gradient(self, parameter: Tensor) -> Tensor:
        """Its final gradient, which some rank has. Call it on all ranks."""
        assert parameter.grad is not None
        return parameter.grad

    def own_gradient(self, parameter: Tensor, whole: Tensor) -> Tensor | None:
        """The reverse: this rank's part of a final gradient."""
        return whole.to(parameter, copy=True)

    def local_gradient(self, parameter: Tensor, whole: Tensor) -> Tensor | None:
        """The reverse: what this rank must hold for the ranks' sum to be `whole`."""
        return whole.to(parameter) if self.comm.rank == 0 else None
