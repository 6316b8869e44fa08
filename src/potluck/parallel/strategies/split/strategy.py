"""Puts a model's units on their devices, and gathers them again for a checkpoint."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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
from potluck.parallel.strategies.split import caches, stages
from potluck.parallel.strategies.split.crossings import Crossings
from potluck.parallel.strategies.split.pipeline import Pipeline
from potluck.parallel.strategies.split.remote_parameter import RemoteParameter, make_remote
from potluck.parallel.strategies.split.router import Router
from potluck.utils import wire
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes
from potluck.utils.patching import ForwardPatch

#: Enough for any adapters.
_MOST_SHOWN_BYTES = 512 << 20


@dataclass(frozen=True)
class SplitOptions:
    #: The dtype that each rank autocasts to.
    halves: Sequence[torch.dtype | None]
    #: Pieces of a batch in flight. None leaves it to each batch's size.
    pieces: int | None
    has_gpu: bool
    in_eight_bits: bool


class SplitStrategy(ModelParallelStrategy):
    name = "split"
    places_layers = True

    def __init__(
        self,
        comm: Communicator,
        device: torch.device,
        replicas: int,
        devices: Sequence[stages.StageDevice],
        options: SplitOptions,
        notes: Notes,
    ) -> None:
        """`devices` has one entry for each of the run's ranks."""
        super().__init__(comm, device, notes, replicas)
        width = comm.ranks_per_share = self.model_parallel_group.size
        self.data_parallel_group, self.loss_factor = self.replica_group, float(self.model_parallel_group.rank == 0)
        self._stages = stages.weakest_by_stage(devices, width)
        pipeline = Pipeline(device, width, options.pieces, options.has_gpu)
        halves = options.halves[comm.data_parallel_rank * width :][:width]
        self._crossings = Crossings(self.model_parallel_group, device, halves, pipeline, options.in_eight_bits)
        self._router = Router(comm, self.model_parallel_group, device, pipeline, self._crossings, notes)
        #: Every rank has each buffer, but only its unit's rank keeps it up to date.
        self._buffer_homes = WeakIdKeyDictionary()
        self._is_reading = False
        self._shown: list[RemoteParameter] = []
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
                    self.place([parameter], options)
                else:
                    make_remote(parameter, f"{name} is on device {home}", self.device, options.dtype, self.notes)
                self._router.homes[id(parameter)] = home
                # A later tensor may get its id. Not a weak reference to it, which would forbid swapping its values.
                vars(parameter)["potluck_home"] = _Forgets(self._router.homes, id(parameter))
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
            demands = json.dumps(options.demands() if self.comm.rank == 0 else None).encode()
            activations, work = json.loads(self.comm.broadcast_bytes("splitting a model", demands))
            devices = stages.balance(model, self._stages, activations, work, options.dtype, options.streamed)
            notes = []
        if not says:
            return devices
        runs = [(device, list(names)) for device, names in itertools.groupby(devices, devices.__getitem__)]
        spans = (f"{' to '.join(dict.fromkeys([names[0], names[-1]]))} on device {device}" for device, names in runs)
        for note in [*notes, f"split: {'; '.join(spans)}."]:
            self.notes.once(note)
        return devices

    def backward(self, run_backward: Callable[[], object], contributes: bool) -> None:
        while self._shown:
            self._shown.pop().shown = None
        self._crossings.gate.is_open = True
        try:
            # On one thread, backward takes the crossings in the same order on every rank.
            with torch.autograd.set_multithreading_enabled(False):
                run_backward()
            self._crossings.outbox.drain()
        finally:
            self._crossings.gate.is_open = False

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        super().setup_optimizer(optimizer)
        for parameter in [p for p in optimizer.state if self._home_of(p) not in (None, self.model_parallel_group.rank)]:
            del optimizer.state[parameter]
        placement.move_state(optimizer)

    @contextlib.contextmanager
    def reading_parts(self) -> Iterator[None]:
        earlier, self._is_reading = self._is_reading, True
        try:
            yield
        finally:
            self._is_reading = earlier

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

    def gather_on_main(self, like: Tensor, piece: Tensor) -> Tensor:
        group, home = self.model_parallel_group, self._home_of(like)
        if self.comm.data_parallel_rank or group.rank not in (0, home) or home is None:
            return torch.empty(like.shape, dtype=like.dtype, device="meta")
        whole = (
            piece.detach().cpu().contiguous()
            if group.rank == home
            else torch.empty(like.shape, dtype=like.dtype, device="cpu")
        )
        if home:
            raw = whole.view(-1).view(torch.uint8)
            (p2p.send(group, raw, 0) if group.rank else p2p.receive(group, raw, home)).wait()
        return whole

    def show_trained_weights(self, model: nn.Module) -> None:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad and self.divides(parameter)]
        if sum(parameter.nbytes for parameter in trained) > _MOST_SHOWN_BYTES:
            return
        self.comm.all_gather_bytes("the end of training")
        with memory.in_cpu_memory():
            for parameter in trained:
                whole = self.gather_full(parameter, parameter)
                if isinstance(parameter, RemoteParameter):
                    parameter.shown = whole
                    self._shown.append(parameter)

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


class _Forgets:
    """It goes with the parameter that holds it."""

    def __init__(self, homes: dict[int, int], key: int) -> None:
        self._homes = homes
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __del__(self) -> None:
        self._homes.pop(self._key, None)


class _Routed(ForwardPatch):
    def __init__(self, module: nn.Module, router: Router, home: int | None) -> None:
        super().__init__(module)
        self._router = router
        self._home = home

    @torch_compat.disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        router, call = self._router, (self.__wrapped__, args, kwargs, self.module)
        if self._home is None:
            return router.enter("a split model", router.operate, *call)
        return router.enter("a split model", router.call, self._home, *call)


class _EntryPoint(ForwardPatch):
    def __init__(self, module: nn.Module, router: Router) -> None:
        super().__init__(module)
        self._router = router

    @torch_compat.disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._router.is_entered:
            caches.refuse_unusable(args, kwargs)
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
