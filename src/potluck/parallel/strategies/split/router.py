"""Runs a split model's own `forward` on every rank of its group, with each call computed on just one.

A unit runs on the rank that holds it, and any other operation where its largest operand is. That rank tells the others
what came out, and all go on with a `RemoteTensor` tensor. Values travel only when another rank needs them, and when the
model returns them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from potluck.distributed import p2p
from potluck.distributed.communicator import Communicator
from potluck.parallel.strategies.split import outline
from potluck.parallel.strategies.split.transfer import BackwardGate, Route, StageTransfer
from potluck.utils import tree, wire
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.placeholder import PlaceholderTensor, is_in_place, name_of, needs_no_values
from potluck.utils.tensor_bytes import dtype_name, dtype_named

#: A result this wide, such as a vocabulary's logits, stays where it is even after the model has returned it.
_WIDE = 4096
_leaves = functools.partial(tree.leaves, whole=(Tensor,))
_map_leaves = functools.partial(tree.map_leaves, whole=(Tensor,))


class RemoteTensor(PlaceholderTensor):
    router: "Router"
    home: int
    #: The ranks that have its values; and those values, if this is one of them.
    holders: set[int]
    own: Tensor | None
    #: It may have joined a graph since it was made, through an in-place operation.
    trains: bool
    #: The links of the call of the model that made it.
    links: list[Tensor]

    @classmethod
    def compute(cls, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        router = next(leaf.router for leaf in _leaves((args, kwargs)) if isinstance(leaf, RemoteTensor))
        return router.enter(f"{name_of(function)} of a split model's output", router.operate, function, args, kwargs)


class _WeightsInUse(TorchFunctionMode):
    """Notices a weight that is used outside its own module, as a tied output layer's often is."""

    def __init__(self, router: "Router") -> None:
        self._router = router

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if needs_no_values(func):
            return func(*args, **(kwargs or {}))
        return self._router.operate(func, args, kwargs or {})


class Router:
    def __init__(
        self,
        comm: Communicator,
        model_parallel_group: Communicator,
        device: torch.device,
        halves: list[torch.dtype | None],
    ) -> None:
        """`halves`: the dtype that each rank of the group autocasts to."""
        #: The rank in the group that holds each parameter, by its id.
        self.homes: dict[int, int] = {}
        self.gate = BackwardGate()
        self._comm = comm
        self._model_parallel_group = model_parallel_group
        self._device = device
        self._halves = halves
        self._links: list[Tensor] | None = None
        self._is_computing = False

    @property
    def is_entered(self) -> bool:
        return self._links is not None or self._is_computing or torch_compat.is_in_backward()

    def enter(self, label: str, work: Callable[..., Any], *arguments: Any) -> Any:
        """A call from the script. What it returns is the same on all ranks."""
        if self.is_entered:
            return work(*arguments)
        self._comm.all_gather_bytes(label)
        self._links = []
        try:
            with _WeightsInUse(self):
                result = work(*arguments)
            return _map_leaves(self._hand_out, result)
        finally:
            self._links = None

    def operate(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """A call that has no home of its own."""
        with self._unwatched():
            placed = [leaf for leaf in _leaves((args, kwargs)) if self._home_of(leaf) is not None]
            if self._is_computing and any(isinstance(leaf, RemoteTensor) for leaf in placed):
                raise PotluckError(
                    "a layer of a split model uses another layer's result that it was not given as an argument. "
                    "Pass it as a tensor, or in a tuple, list, dict or dataclass; or use --strategy shard."
                )
            if not placed or self._is_computing:
                return function(*args, **kwargs)
            writes = is_in_place(name_of(function)) or "out" in kwargs
            home = self._home_of(kwargs.get("out", args[0]) if writes else max(placed, key=Tensor.numel))
            if home is None:
                # It writes into a tensor that every rank has.
                args, kwargs = _map_leaves(self._to_all, (args, kwargs))
                return function(*args, **kwargs)
        return self.call(home, function, args, kwargs)

    def call(self, home: int, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_computing:
            return function(*args, **kwargs)
        with self._unwatched():
            if torch_compat.is_in_backward():
                return self._recompute(home, function, args, kwargs)
            args, kwargs = _map_leaves(self._enlist, (args, kwargs))
            given = _leaves((args, kwargs))
            for leaf in given:
                if isinstance(leaf, RemoteTensor) and home not in leaf.holders:
                    self._bring(leaf, home)
            values: list[Tensor] = []
            report = self._compute(function, args, kwargs, values) if home == self._model_parallel_group.rank else b""
            shape, changed, generators = wire.decode(p2p.broadcast_bytes(self._model_parallel_group, report, home))
            if generators is not None and home != self._model_parallel_group.rank:
                self._set_generators(*generators)
            for number, trains in changed:
                given[number].home, given[number].holders, given[number].trains = home, {home}, trains
            return outline.rebuild(shape, given, lambda detail: self._result(detail, home, given, values))

    def _compute(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], values: list[Tensor]) -> bytes:
        remotes = [number for number, leaf in enumerate(_leaves((args, kwargs))) if isinstance(leaf, RemoteTensor)]
        args, kwargs = _map_leaves(_own, (args, kwargs))
        given, generators = _leaves((args, kwargs)), self._generators()
        before = [_version_of(given[number]) for number in remotes]
        result = self._run(function, args, kwargs)

        def describe_tensor(tensor: Tensor) -> Any:
            values.append(tensor)
            same = next((number for number, leaf in enumerate(given) if leaf is tensor), None)
            is_away = tensor.device.type != self._device.type
            return len(values) - 1, same, list(tensor.shape), dtype_name(tensor.dtype), is_away, _trains(tensor)

        shape = outline.describe(result, given, describe_tensor)
        changed = [
            (n, _trains(given[n])) for n, then in zip(remotes, before, strict=True) if _version_of(given[n]) != then
        ]
        # The other ranks' generators follow, so that the code between the layers draws alike everywhere.
        return wire.encode([shape, changed, None if (now := self._generators()) == generators else now])

    def _run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._is_computing = True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_computing = False

    def _recompute(self, home: int, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Activation checkpointing calls a unit again in backward, on its own rank alone."""
        remotes = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, RemoteTensor)]
        if home != self._model_parallel_group.rank or any(home not in remote.holders for remote in remotes):
            raise PotluckError(
                "the model's activation checkpointing spans layers on different devices. "
                "Turn it off, and use --activation-checkpointing, which works block by block."
            )
        return self._run(function, *_map_leaves(_own, (args, kwargs)))

    def _result(self, detail: Any, home: int, given: list[Any], values: list[Tensor]) -> Any:
        number, same, shape, dtype, is_on_cpu, trains = detail
        if same is not None and list(given[same].shape) == shape:
            return given[same]
        like = RemoteTensor.shaped(
            shape, dtype_named(dtype), torch.device("cpu") if is_on_cpu else self._device, trains
        )
        return self._settle(like, home, values[number] if values else None)

    def _settle(self, remote: RemoteTensor, home: int, value: Tensor | None) -> RemoteTensor:
        assert self._links is not None
        remote.router, remote.home, remote.holders, remote.own = self, home, {home}, value
        remote.trains, remote.links = remote.requires_grad, self._links
        return remote

    def _home_of(self, leaf: Any) -> int | None:
        return leaf.home if isinstance(leaf, RemoteTensor) else self.homes.get(id(leaf))

    def _enlist(self, leaf: Any) -> Any:
        """Make an operand's past part of this call's chain of links."""
        assert self._links is not None
        if id(leaf) in self.homes:
            like, home = (
                RemoteTensor.shaped(leaf.shape, leaf.dtype, self._device, leaf.requires_grad),
                self.homes[id(leaf)],
            )
            return self._settle(like, home, leaf if home == self._model_parallel_group.rank else None)
        if isinstance(leaf, RemoteTensor):
            if leaf.grad_fn is not None:
                raise PotluckError(
                    f"{leaf.grad_fn.name().removesuffix('Backward')}, an autograd function, is applied between the "
                    "layers of a split model. Call it from a module of its own; for checkpointing, set "
                    "use_reentrant=False or use --activation-checkpointing."
                )
            if leaf.links is not self._links and leaf.trains and torch.is_grad_enabled():
                self._links += leaf.links
        elif isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled():
            self._links.append(leaf)
        return leaf

    def _bring(self, remote: RemoteTensor, taker: int) -> None:
        if self._model_parallel_group.rank in (remote.home, taker):
            copy = self._cross(remote, [taker], keeps=False)
            remote.own = copy if self._model_parallel_group.rank == taker else remote.own
        # A copy that was made without its graph must not be used later with one.
        if torch.is_grad_enabled() or not remote.trains:
            remote.holders.add(taker)

    def _to_all(self, leaf: Any) -> Any:
        if self._home_of(leaf) is None:
            return leaf
        remote = self._enlist(leaf)
        return self._cross(
            remote, [rank for rank in range(self._model_parallel_group.size) if rank != remote.home], keeps=True
        )

    def _hand_out(self, leaf: Any) -> Any:
        if isinstance(leaf, RemoteTensor) and leaf.dim() > 1 and max(leaf.shape[1:]) >= _WIDE:
            # Autocast's results are widened, as under the other strategies.
            return self.call(leaf.home, Tensor.float, (leaf,), {}) if leaf.dtype in self._halves else leaf
        return self._to_all(leaf)

    def _cross(self, remote: RemoteTensor, takers: list[int], keeps: bool) -> Tensor:
        assert self._links is not None
        route = Route(
            self._model_parallel_group, remote.home, takers, remote.shape, remote.dtype, remote.device, self.gate
        )
        value = remote.own if self._model_parallel_group.rank == remote.home else None
        if isinstance(value, PlaceholderTensor):
            value = value.clone()
        if remote.trains and torch.is_grad_enabled():
            links = self._links or [torch.empty(0, device=self._device, requires_grad=True)]
            copy, link = StageTransfer.apply(route, keeps, value, *links)
            self._links[:] = [link]
        else:
            copy = route.carry(value).detach()
        # Another kind of device may autocast to a dtype that this one's layers do not take.
        is_foreign = copy.dtype in self._halves and copy.dtype != self._halves[self._model_parallel_group.rank]
        result: Tensor = copy.float() if is_foreign else copy
        return result

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        is_watched = isinstance(torch_compat.current_function_mode(), _WeightsInUse)
        with torch_compat.without_function_mode() if is_watched else contextlib.nullcontext():
            yield

    def _generators(self) -> list[Any]:
        device = self._device
        own = b"" if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
        return [torch.get_rng_state().numpy().tobytes(), device.type, own]

    def _set_generators(self, on_cpu: bytes, kind: str, on_device: bytes) -> None:
        torch.set_rng_state(torch.frombuffer(bytearray(on_cpu), dtype=torch.uint8))
        if on_device and kind == self._device.type:
            state = torch.frombuffer(bytearray(on_device), dtype=torch.uint8)
            torch.get_device_module(self._device).set_rng_state(state, self._device)


def _own(leaf: Any) -> Any:
    return leaf.own if isinstance(leaf, RemoteTensor) else leaf


def _trains(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "trains", tensor.requires_grad))


def _version_of(tensor: Tensor) -> int:
    return 0 if isinstance(tensor, PlaceholderTensor) or tensor.is_inference() else torch_compat.version_of(tensor)
