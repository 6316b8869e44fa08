"""Puts a model's units on their devices, and gathers them again for a checkpoint."""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from potluck.distributed import p2p
from potluck.distributed.communicator import Communicator
from potluck.hardware import memory, placement
from potluck.parallel.strategies.base import PrepareOptions
from potluck.parallel.strategies.model_parallel import COPY_BEFORE_PREPARE, ModelParallelStrategy
from potluck.parallel.strategies.split import stages
from potluck.parallel.strategies.split.remote_parameter import make_remote
from potluck.parallel.strategies.split.router import Router
from potluck.utils import wire
from potluck.utils.blocks import is_layer_cache
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes
from potluck.utils.patching import ForwardPatch


class SplitStrategy(ModelParallelStrategy):
    name = "split"
    places_layers = True

    def __init__(
        self,
        comm: Communicator,
        device: torch.device,
        replicas: int,
        capacities: Sequence[float],
        halves: Sequence[torch.dtype | None],
        notes: Notes,
    ) -> None:
        """`capacities` and `halves`: each rank's memory, and the dtype that it autocasts to."""
        super().__init__(comm, device, notes, replicas)
        width = comm.ranks_per_share = self.model_parallel_group.size
        self.data_parallel_group, self.loss_factor = self.replica_group, float(self.model_parallel_group.rank == 0)
        self._capacities = [min(capacities[stage::width]) for stage in range(width)]
        self._router = Router(
            comm, self.model_parallel_group, device, list(halves[comm.data_parallel_rank * width :][:width])
        )
        #: Every rank has each buffer, but only its unit's rank keeps it up to date.
        self._buffer_homes = WeakIdKeyDictionary()
        self._is_reading = False
        #: For each model so far: its weights' shapes, and their homes.
        self._layouts: list[tuple[list[torch.Size], list[int]]] = []

    def setup_module(self, model: nn.Module, options: PrepareOptions) -> dict[int, Tensor]:
        cut, shapes = stages.partition_model(model, options.placement or ()), [p.shape for p in model.parameters()]
        twin = next((homes for theirs, homes in self._layouts if theirs == shapes), None)
        devices = self._choose_devices(model, options, says=twin is None or options.placement is not None)
        if twin is not None and options.placement is None:
            # A copy lies where its original does, so that an average of the two needs no other rank.
            homes = dict(zip(map(id, model.parameters()), twin, strict=True))
            devices |= {name: homes[id(p)] for name, unit in cut.units.items() for p in stages.parameters_of(unit)}
        placement.move_buffers(model, self.device, options.dtype)
        memory.count_as_on_device(model.buffers())
        for name, unit in cut.units.items():
            home = devices[name]
            for parameter in [p for p in stages.parameters_of(unit) if not self.divides(p)]:
                if home == self.model_parallel_group.rank:
                    placement.move_parameters([parameter], self.device, options.dtype)
                    memory.count_as_on_device([parameter])
                else:
                    make_remote(parameter, f"{name} is on device {home}", self.device, options.dtype, self.notes)
                self._router.homes[id(parameter)] = home
            if isinstance(unit, nn.Module):
                _Routed(unit, self._router, home)
                unit.register_state_dict_pre_hook(_RefusesStateDict(self))
                self._buffer_homes.update(dict.fromkeys(unit.buffers(), home))
        for module in cut.floating:
            _Routed(module, self._router, None)
        for module in cut.containers:
            _EntryPoint(module, self._router)
        self._layouts.append((shapes, [self._router.homes.get(id(p), 0) for p in model.parameters()]))
        return {}

    def _choose_devices(self, model: nn.Module, options: PrepareOptions, says: bool) -> dict[str, int]:
        if options.placement is not None:
            devices, notes = stages.by_hand(model, options.placement, self.model_parallel_group.size)
            if any(theirs != devices for theirs in self.comm.all_gather_json("run.prepare's placement", devices)):
                raise PotluckError("the ranks were given different placements. Pass the same one on all of them.")
        else:
            activations = options.activations() if self.comm.rank == 0 else {}
            activations = json.loads(self.comm.broadcast_bytes("splitting a model", json.dumps(activations).encode()))
            devices = stages.balance(
                model, self._capacities, activations, options.dtype.itemsize if options.dtype else 0
            )
            notes = []
        if not says:
            return devices
        runs = [(device, list(names)) for device, names in itertools.groupby(devices, devices.__getitem__)]
        spans = (f"{' to '.join(dict.fromkeys([names[0], names[-1]]))} on device {device}" for device, names in runs)
        for note in [*notes, f"split: {'; '.join(spans)}. The devices take turns, so this adds memory, not speed."]:
            self.notes.once(note)
        return devices

    def backward(self, run_backward: Callable[[], object], contributes: bool) -> None:
        self._router.gate.is_open = True
        try:
            # On one thread, backward takes the crossings in the same order on every rank.
            with torch.autograd.set_multithreading_enabled(False):
                run_backward()
        finally:
            self._router.gate.is_open = False

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        super().setup_optimizer(optimizer)
        for parameter in [p for p in optimizer.state if self._home_of(p) not in (None, self.model_parallel_group.rank)]:
            del optimizer.state[parameter]
        placement.move_state(optimizer)

    def raw_state(self, model: nn.Module) -> dict[str, Any]:
        self._is_reading = True
        try:
            return super().raw_state(model)
        finally:
            self._is_reading = False

    def divides(self, tensor: Tensor) -> bool:
        return self._home_of(tensor) is not None

    def local_part(self, like: Tensor, whole: Tensor) -> Tensor | None:
        return whole if self._home_of(like) == self.model_parallel_group.rank else None

    def as_parameter_like(self, like: Tensor, piece: Tensor) -> Tensor:
        return piece.to(self.device)

    def gather_full(self, like: Tensor, piece: Tensor | None) -> Tensor:
        whole, home = torch.empty(like.shape, dtype=like.dtype, device="cpu"), self._home_of(like)
        assert home is not None
        if piece is not None and home == self.model_parallel_group.rank:
            whole.copy_(piece.detach())
        self.model_parallel_group.broadcast(whole.view(-1).view(torch.uint8), home).wait()
        return whole

    def gather_full_state(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        home = self._router.homes[id(parameter)]
        if home == 0 or self.model_parallel_group.rank not in (0, home):
            return state
        whole: dict[str, Any] = wire.decode(
            p2p.broadcast_bytes(self.model_parallel_group, wire.encode(state), home, [0])
        )
        return whole

    def local_state(self, parameter: Tensor, whole: dict[str, Any], on_cpu: bool) -> dict[str, Any] | None:
        return whole if self._home_of(parameter) in (None, self.model_parallel_group.rank) else None

    def _home_of(self, tensor: Tensor) -> int | None:
        home = self._router.homes.get(id(tensor))
        return self._buffer_homes.get(tensor) if home is None else home


class _Routed(ForwardPatch):
    def __init__(self, module: nn.Module, router: Router, home: int | None) -> None:
        super().__init__(module)
        self._router = router
        self._home = home

    @torch_compat.disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._home is None:
            return self._router.enter("a split model", self._router.operate, self.__wrapped__, args, kwargs)
        return self._router.enter("a split model", self._router.call, self._home, self.__wrapped__, args, kwargs)


class _EntryPoint(ForwardPatch):
    def __init__(self, module: nn.Module, router: Router) -> None:
        super().__init__(module)
        self._router = router

    @torch_compat.disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._router.is_entered and any(map(is_layer_cache, (*args, *kwargs.values()))):
            raise PotluckError(
                "each device of a split model has only its own layers' cache. Generate with use_cache=False, or "
                "load run.state_dict(model) into a plain model."
            )
        return self._router.enter("a split model", lambda: self.__wrapped__(*args, **kwargs))


class _RefusesStateDict:
    def __init__(self, strategy: SplitStrategy) -> None:
        self._strategy = strategy

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise PotluckError(
            f"a split model cannot be copied or pickled. Save run.state_dict(model). {COPY_BEFORE_PREPARE}"
        )

    def __call__(self, *_: Any) -> None:
        if not self._strategy._is_reading:
            raise PotluckError(
                "model.state_dict() would hold only this device's layers. Call run.state_dict(model) on all ranks; "
                "save_pretrained takes it as state_dict=."
            )
