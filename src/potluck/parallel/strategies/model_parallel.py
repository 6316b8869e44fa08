"""What `shard` and `split` have in common: a model-parallel group holds one replica, each rank a part of it.

Parameters that are not divided, such as those outside any model, stay whole on every rank.
"""

import contextlib
import math
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from potluck.distributed.communicator import Communicator
from potluck.distributed.process_group import subgroup
from potluck.hardware import memory
from potluck.parallel.strategies.base import Fetch, Strategy
from potluck.parallel.sync.base import Gradients, StepInfo, SyncContext, SyncMethod
from potluck.parallel.sync.exact import in_buckets
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes
from potluck.utils.plain_model import is_among, plain_key, plain_state
from potluck.utils.spill import Spill

COPY_BEFORE_PREPARE = "For an average of the weights, copy the model before run.prepare, and prepare both."
PARTIAL_GRADIENT = (
    "the script reads a gradient or a weight that is partial: each device holds only its part of the model. For the "
    "whole gradient's norm use run.clip_grad_norm_, with a max_norm of inf if need be; for weights, run.state_dict."
)


class ModelParallelStrategy(Strategy):
    is_model_parallel = True

    def __init__(self, comm: Communicator, device: torch.device, notes: Notes, replicas: int) -> None:
        super().__init__(comm, device, notes)
        width = comm.size // replicas
        self.model_parallel_group = subgroup(
            comm, [list(range(start, start + width)) for start in range(0, comm.size, width)]
        )
        #: The ranks that hold the same part in the other replicas.
        self.replica_group = subgroup(comm, [list(range(start, comm.size, width)) for start in range(width)])
        self._keep: Callable[[Tensor], Tensor] = lambda tensor: tensor

    def sync_method(self, context: SyncContext) -> SyncMethod:
        return ModelParallelSync(context, self)

    def local_part(self, like: Tensor, whole: Tensor) -> Tensor | None:
        """This rank's part of `whole`, which is divided as the parameter or buffer `like` is."""
        raise NotImplementedError

    def as_parameter_like(self, like: Tensor, piece: Tensor) -> Tensor:
        """A piece, on the device, in the form of the parameter `like`."""
        raise NotImplementedError

    def gather_full(self, like: Tensor, piece: Tensor | None) -> Tensor:
        """The reverse of `local_part`, on the CPU. Call it on all ranks."""
        raise NotImplementedError

    def gather_on_main(self, like: Tensor, piece: Tensor) -> Tensor:
        """Likewise, but only rank 0 need get values."""
        return self.gather_full(like, piece)

    def gather_full_state(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def used(self, parameter: Tensor) -> bool:
        """Whether this rank's losses reached the parameter since this was last asked."""
        return parameter.grad is not None

    def has_copies(self, tensor: Tensor) -> bool:
        return not self.divides(tensor) or (self.replica_group.size > 1 and self.holds(tensor))

    def holds(self, tensor: Tensor) -> bool:
        return not self.divides(tensor) or self.local_part(tensor, _shape_of(tensor)) is not None

    def part_number(self, tensor: Tensor) -> int:
        return self.model_parallel_group.rank if self.divides(tensor) else 0

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise PotluckError(f"LBFGS needs all weights on one device, so it cannot {self.name}. Use replicate.")

    def on_all_ranks(self, holds: bool) -> bool:
        return all(self.comm.all_gather_json("run.backward's look for overflow", holds))

    def clip_grad_norm(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float) -> Tensor:
        listed = [self.current(p) for p in ([parameters] if isinstance(parameters, Tensor) else parameters)]
        held = [(p, self.local(p.grad)) for p in listed if p.grad is not None]
        counted = [g for p, g in held if g.numel() and (self.divides(p) or self.model_parallel_group.rank == 0)]
        mine = float(nn.utils.get_total_norm(counted, norm_type))
        norms = self.comm.all_gather_json("run.clip_grad_norm_", mine)[: self.model_parallel_group.size]
        norm: Tensor = torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.double), norm_type)
        if held:
            torch_compat.foreach_mul_([g for _, g in held], float((max_norm / (norm + 1e-6)).clamp(max=1.0)))
        return norm.to(listed[0].dtype if listed else torch.get_default_dtype()).to(self.device)

    @contextlib.contextmanager
    def gathering_into(self, folder: str | os.PathLike[str]) -> Iterator[None]:
        with contextlib.closing(Spill(folder)) as spill, memory.in_cpu_memory():
            earlier, self._keep = self._keep, spill.keep
            try:
                yield
            finally:
                self._keep = earlier

    def weights(self, model: nn.Module, copy: bool, left_out: Container[str] = ()) -> dict[str, Any]:
        self.comm.all_gather_bytes("run.state_dict" if copy else "saving a model")

        def whole(tensor: Tensor) -> Tensor:
            if not self.divides(tensor):
                return tensor.detach().to("cpu", copy=True)
            if copy:
                return self.gather_full(tensor, self.local(tensor))
            joined = self.gather_on_main(tensor, self.local(tensor))
            return joined.to("meta") if self.comm.rank else self._keep(joined)

        return plain_state(self.raw_state(model), whole, left_out)

    def load_weights(
        self, model: nn.Module, weights: dict[str, Any], fetch: Fetch, left_out: Container[str] = ()
    ) -> None:
        done, extras = set(), {}
        for key, own in self.raw_state(model).items():
            if is_among(plain_key(key), left_out):
                continue
            if key.endswith(torch_compat.EXTRA_STATE):
                extras[key] = fetch(weights[plain_key(key)])
            elif id(own) not in done:
                done.add(id(own))
                whole = fetch(weights[plain_key(key)])
                if (piece := self.local_part(own, whole) if self.divides(own) else whole) is not None:
                    self.local(own).detach().copy_(piece)
        for key, extra in extras.items():
            model.get_submodule(key.rpartition(".")[0]).set_extra_state(extra)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        packed, states = optimizer.state_dict(), {}
        for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
            state = packed["state"].get(number, {})
            state = self.gather_full_state(parameter, state) if self.divides(parameter) else state
            if state and self.comm.rank == 0:
                states[number] = {key: self._keep(v) if isinstance(v, Tensor) else v for key, v in state.items()}
        return {**packed, "state": states}

    def sum_copies(self, parameters: Sequence[Tensor], gradients: dict[int, Tensor], key: int) -> Tensor:
        if not self.divides(parameter := parameters[key]):
            return super().sum_copies(parameters, gradients, key)
        mine = self.local(gradients[key]).to_dense() if key in gradients else None
        if mine is None and (like := self.local_part(parameter, _shape_of(parameter))) is not None:
            mine = torch.zeros(like.shape, dtype=parameter.dtype)
        total = self.gather_full(parameter, mine)
        self.replica_group.all_reduce(total).wait()
        return total

    def whole_gradient(self, parameter: Tensor) -> Tensor:
        if not self.divides(parameter):
            return super().whole_gradient(parameter)
        return self.gather_full(parameter, None if parameter.grad is None else self.local(parameter.grad).to_dense())

    def own_gradient(self, parameter: Tensor, whole: Tensor) -> Tensor | None:
        if not self.divides(parameter):
            return super().own_gradient(parameter, whole)
        piece = self.local_part(parameter, whole.to_dense())
        return None if piece is None else self.as_parameter_like(parameter, piece.to(parameter.dtype, copy=True))

    def local_gradient(self, parameter: Tensor, whole: Tensor) -> Tensor | None:
        if not self.divides(parameter):
            return super().local_gradient(parameter, whole)
        return None if self.replica_group.rank else self.own_gradient(parameter, whole)


class ModelParallelSync(SyncMethod):
    """Finishes a step's gradients: each part is summed over the replicas, and whole parameters over all ranks."""

    name = "exact"
    is_exact = True
    global_batch_norm = True

    def __init__(self, context: SyncContext, strategy: ModelParallelStrategy) -> None:
        super().__init__(context)
        self._strategy = strategy

    def after_backward(self, step: StepInfo) -> Gradients:
        strategy, parameters = self._strategy, self.context.registry.parameters
        with memory.in_cpu_memory():
            flags = torch.tensor([strategy.used(p) for p in parameters], dtype=torch.int32, device="cpu")
        strategy.comm.all_reduce(flags).wait()
        totals, parts, wholes = {}, list[Tensor](), list[Tensor]()
        for key, (parameter, is_used) in enumerate(zip(parameters, flags.tolist(), strict=True)):
            gradient, parameter.grad = parameter.grad, None
            is_part = strategy.divides(parameter)
            if is_used and strategy.holds(parameter):
                is_summed = not is_part or strategy.replica_group.size > 1
                gradient = torch.zeros_like(parameter) if gradient is None else gradient
                totals[key] = gradient.to_dense() if is_summed and gradient.is_sparse else gradient
                (parts if is_part else wholes).append(totals[key])
        _sum_in_place([strategy.local(total) for total in parts], strategy.replica_group)
        _sum_in_place(wholes, strategy.comm)
        return totals


def _shape_of(parameter: Tensor) -> Tensor:
    return torch.empty(parameter.shape, device="meta")


def _sum_in_place(tensors: list[Tensor], comm: Communicator) -> None:
    for bucket in in_buckets(range(len(tensors)), tensors) if comm.size > 1 else []:
        members = [tensors[key].detach() for key in bucket]
        if len(members) == 1 and members[0].is_contiguous():
            comm.all_reduce(members[0]).wait()
            continue
        flat = torch.cat([member.reshape(-1) for member in members])
        comm.all_reduce(flat).wait()
        for member, part in zip(members, flat.split([math.prod(member.shape) for member in members]), strict=True):
            member.copy_(part.view(member.shape))
