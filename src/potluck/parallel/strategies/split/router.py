"""Runs a split model's own `forward` on every rank of its group, with each call computed on just one.

A unit runs on the rank that holds it, and any other operation where its largest operand is. That rank tells the others
what came out, and all go on with a `RemoteTensor`. Values travel only when another rank needs them, and when the model
returns them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from potluck.distributed import p2p
from potluck.distributed.communicator import Communicator
from potluck.parallel.strategies.split import caches, outline, row_ops, trial, watching
from potluck.parallel.strategies.split.crossings import Crossings
from potluck.parallel.strategies.split.pipeline import Cut, Pipeline
from potluck.parallel.strategies.split.remote_tensor import RemoteTensor, leaves, map_leaves, own_values, sizes_of
from potluck.utils import wire
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes
from potluck.utils.placeholder import PlaceholderTensor, is_in_place, name_of
from potluck.utils.tensor_bytes import dtype_name, dtype_named

#: A result this wide, such as a vocabulary's logits, stays where it is even after the model has returned it.
_WIDE = 4096
_Function = Callable[..., Any]


class Router:
    def __init__(
        self,
        comm: Communicator,
        model_parallel_group: Communicator,
        device: torch.device,
        pipeline: Pipeline,
        crossings: Crossings,
        notes: Notes,
    ) -> None:
        #: The rank in the group that holds each parameter, by its id.
        self.homes: dict[int, int] = {}
        self._comm = comm
        self._group = model_parallel_group
        self._device = device
        self._pipeline = pipeline
        self._crossings = crossings
        self._notes = notes
        self._is_computing = False

    @property
    def is_entered(self) -> bool:
        return self._crossings.links is not None or self._is_computing or torch_compat.is_in_backward()

    def enter(self, label: str, work: _Function, *arguments: Any) -> Any:
        """A call from the script. What it returns is the same on all ranks."""
        if self.is_entered:
            return work(*arguments)
        self._comm.all_gather_bytes(label)
        self._crossings.links = []
        try:
            with watching.routed_by(self.operate):
                result = work(*arguments)
            result = map_leaves(self._hand_out, result)
            self._pipeline.flush()
            self._crossings.outbox.drain()
            return result
        finally:
            self._crossings.links = None
            self._pipeline.reset()

    def operate(self, function: _Function, args: Any, kwargs: dict[str, Any], layer: Any = None) -> Any:
        """A call that has no home of its own. `layer` is its module or autograd function, if it has one."""
        with watching.paused():
            placed = [leaf for leaf in leaves((args, kwargs)) if self._home_of(leaf) is not None]
            if self._is_computing and any(isinstance(leaf, RemoteTensor) for leaf in placed):
                raise PotluckError(
                    "a layer of a split model uses another layer's result that it was not given as an argument. "
                    "Pass it as a tensor, or in a tuple, list, dict or dataclass; or use --strategy shard."
                )
            writes = is_in_place(name_of(function)) or "out" in kwargs
            if writes and not self._is_computing:
                # The pieces that are still to come may read what it changes.
                self._pipeline.flush()
            if not placed or self._is_computing:
                return function(*args, **kwargs)
            home = self._home_of(kwargs.get("out", args[0]) if writes else max(placed, key=Tensor.numel))
            if home is None:
                # It writes into a tensor that every rank has.
                args, kwargs = map_leaves(self._to_all, (args, kwargs))
                return function(*args, **kwargs)
            if layer is None and not writes and self._pipeline.may_cut and any(map(sizes_of, placed)):
                args, kwargs = map_leaves(self._enlist, (args, kwargs))
                if (rows := row_ops.in_pieces(function, args, kwargs)) is not None:
                    return rows.finish(self._call_in_pieces(home, rows.of_piece, rows.cut, rows.sizes))
        return self.call(home, function, args, kwargs, layer)

    def call(self, home: int, function: _Function, args: Any, kwargs: dict[str, Any], layer: Any = None) -> Any:
        if self._is_computing:
            return function(*args, **kwargs)
        with watching.paused():
            if torch_compat.is_in_backward():
                return self._recompute(home, function, args, kwargs)
            args, kwargs = map_leaves(self._enlist, (args, kwargs))
            if layer is None or (cut := self._pipeline.cut(layer, args, kwargs)) is None:
                return self._call_whole(home, function, args, kwargs)
            if (kind := trial.kind_of_call(layer, cut)) not in self._pipeline.verdicts:
                self._pipeline.verdicts[kind] = self._try(home, layer, function, cut)
            if not self._pipeline.verdicts[kind]:
                return self._call_whole(home, function, cut.args, cut.kwargs)
            return self._call_in_pieces(home, function, cut, cut.sizes)

    def _try(self, home: int, layer: Any, function: _Function, cut: Cut) -> bool:
        self._make_whole(leaves((cut.args, cut.kwargs)), home)
        is_apart = False
        if home == self._group.rank:
            with self._pipeline.own_random_numbers(), self._computing():
                is_apart = trial.treats_samples_apart(layer, function, cut)
        return bool(self._told_by(home, is_apart))

    def _make_whole(self, given: list[Any], home: int) -> None:
        self._pipeline.flush()
        for leaf in given:
            if isinstance(leaf, RemoteTensor):
                self._crossings.bring(leaf, home)

    def _call_whole(self, home: int, function: _Function, args: Any, kwargs: dict[str, Any]) -> Any:
        given, values, report = leaves((args, kwargs)), list[Tensor](), None
        self._make_whole(given, home)
        if home == self._group.rank:
            report = self._compute(function, map_leaves(own_values, (args, kwargs)), given, values)
        shape, changed, updates = self._follow(home, report)
        if home != self._group.rank:
            caches.mirror(args, kwargs, updates, self._device)
        for number, trains in changed:
            given[number].home, given[number].holders, given[number].trains = home, {home}, trains

        def result(detail: Any) -> Any:
            number, same, shape = detail[:3]
            if same is not None and list(given[same].shape) == shape:
                return given[same]
            return self._remote(detail, shape, home, values[number] if values else None)

        return outline.rebuild(shape, given, result)

    def _call_in_pieces(self, home: int, function: _Function, cut: Cut, sizes: tuple[int, ...]) -> Any:
        """`sizes` are the rows of each piece's results."""
        given, values, report = leaves((cut.args, cut.kwargs)), list[Tensor](), None
        self._bring_pieces(given, cut, home)
        if home == self._group.rank:
            operands = cut.operands()
            report = self._compute(function, operands(0), given, values)
            columns = [[value] for value in values]
            self._pipeline.defer(functools.partial(self._compute_piece, function, operands, columns, sizes), len(sizes))
        else:
            self._pipeline.flush()

        def result(detail: Any) -> Any:
            number, same, shape, *_, is_view = detail
            if same is not None:
                return given[same]
            remote = self._remote(detail, [sum(sizes), *shape[1:]], home, None)
            remote.sizes, remote.pieces = sizes, columns[number] if values else []
            if is_view and len(given) == 1 and isinstance(given[0], RemoteTensor) and given[0].home == home:
                remote.viewed = given[0], function
            return remote

        return outline.rebuild(self._follow(home, report)[0], given, result)

    def _bring_pieces(self, given: list[Any], cut: Cut, home: int) -> None:
        """Two ranks must meet their transfers in one order: the whole operands, and then piece after piece."""
        remotes = [pair for pair in zip(given, cut.is_cut, strict=True) if isinstance(pair[0], RemoteTensor)]
        wholes = [leaf for leaf, is_cut in remotes if not is_cut or sizes_of(leaf) != cut.sizes]
        is_missing = any(home not in leaf.holders for leaf, _ in remotes)
        if home == self._group.rank and (is_missing or any(leaf.sizes for leaf in wholes)):
            self._pipeline.flush()
        for leaf in wholes:
            self._crossings.bring(leaf, home)
        # Making one whole may have outdated a view of it.
        for leaf in [leaf for leaf, _ in remotes if sizes_of(leaf) is None]:
            self._crossings.bring(leaf, home)
        for leaf in [leaf for leaf, _ in remotes if leaf.sizes is not None]:
            if home not in leaf.holders:
                self._notes.once("split: the stages work at the same time, each on another piece of the batch.")
            self._crossings.bring_pieces(leaf, home)

    def _compute(self, function: _Function, call: Any, given: list[Any], values: list[Tensor]) -> Any:
        """What the other ranks must be told. `given` holds the operands as they see them."""
        (args, kwargs), operands, generators = call, leaves(call), self._generators()
        before = {n: _version_of(operands[n]) for n, leaf in enumerate(given) if isinstance(leaf, RemoteTensor)}
        with self._computing(), caches.recording(args, kwargs) as updates:
            result = function(*args, **kwargs)

        def describe_tensor(tensor: Tensor) -> Any:
            values.append(tensor)
            same = next((number for number, leaf in enumerate(operands) if leaf is tensor), None)
            kind = dtype_name(tensor.dtype), tensor.device.type != self._device.type, _trains(tensor)
            is_view = any(torch_compat.is_view_of(tensor, leaf) for leaf in operands[:1] if isinstance(leaf, Tensor))
            return len(values) - 1, same, list(tensor.shape), *kind, is_view

        shape = outline.describe(result, operands, describe_tensor)
        changed = [(n, _trains(operands[n])) for n, then in before.items() if _version_of(operands[n]) != then]
        # The other ranks' generators follow, so that the code between the layers draws alike everywhere.
        return shape, changed, updates, None if (now := self._generators()) == generators else now

    def _compute_piece(
        self, function: _Function, operands: _Function, columns: list[list[Tensor]], sizes: tuple[int, ...], number: int
    ) -> None:
        args, kwargs = operands(number)
        with self._computing():
            results = [leaf for leaf in leaves(function(*args, **kwargs)) if isinstance(leaf, Tensor)]
        if [result.shape for result in results] != [(sizes[number], *column[0].shape[1:]) for column in columns]:
            raise PotluckError("a layer's shapes differ from piece to piece of a batch. Set pipeline=1.")
        for column, result in zip(columns, results, strict=True):
            column.append(result)

    def _told_by(self, home: int, value: Any) -> Any:
        if home != self._group.rank:
            return wire.decode(p2p.broadcast_bytes(self._group, b"", home))
        self._crossings.outbox += p2p.send_bytes(self._group, message := wire.encode(value))
        return wire.decode(message)

    def _follow(self, home: int, report: Any) -> Any:
        *facts, generators = self._told_by(home, report)
        if generators is not None and home != self._group.rank:
            self._set_generators(*generators)
        return facts

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        earlier, self._is_computing = self._is_computing, True
        try:
            yield
        finally:
            self._is_computing = earlier

    def _recompute(self, home: int, function: _Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Activation checkpointing calls a unit again in backward, on its own rank alone."""
        remotes = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, RemoteTensor)]
        if home != self._group.rank or any(home not in remote.holders for remote in remotes):
            raise PotluckError(
                "the model's activation checkpointing spans layers on different devices. "
                "Turn it off, and use --activation-checkpointing, which works block by block."
            )
        args, kwargs = map_leaves(own_values, (args, kwargs))
        with self._computing():
            return function(*args, **kwargs)

    def _remote(self, detail: Any, shape: list[int], home: int, value: Tensor | None) -> RemoteTensor:
        dtype, is_on_cpu, trains = detail[3:6]
        device = torch.device("cpu") if is_on_cpu else self._device
        return self._settle(RemoteTensor.shaped(shape, dtype_named(dtype), device, trains), home, value)

    def _settle(self, remote: RemoteTensor, home: int, value: Tensor | None) -> RemoteTensor:
        assert self._crossings.links is not None
        remote.route, remote.home, remote.holders, remote.own = self._route, home, {home}, value
        remote.sizes, remote.pieces, remote.viewed = None, [], None
        remote.trains, remote.links = remote.requires_grad, self._crossings.links
        return remote

    def _route(self, function: _Function, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.enter(f"{name_of(function)} of a split model's output", self.operate, function, args, kwargs)

    def _home_of(self, leaf: Any) -> int | None:
        return leaf.home if isinstance(leaf, RemoteTensor) else self.homes.get(id(leaf))

    def _enlist(self, leaf: Any) -> Any:
        """Make an operand's past part of this call's chain of links."""
        links = self._crossings.links
        assert links is not None
        if (home := self.homes.get(id(leaf))) is not None:
            like = RemoteTensor.shaped(leaf.shape, leaf.dtype, self._device, leaf.requires_grad)
            like.is_weight = True
            # A streamed weight is on the CPU.
            return self._settle(like, home, _on(self._device, leaf) if home == self._group.rank else None)
        if isinstance(leaf, RemoteTensor):
            if leaf.grad_fn is not None:
                raise PotluckError(
                    f"{leaf.grad_fn.name().removesuffix('Backward')}, an autograd function, is applied between the "
                    "layers of a split model. Call it from a module of its own; for checkpointing, set "
                    "use_reentrant=False or use --activation-checkpointing."
                )
            if leaf.links is not links and leaf.trains and torch.is_grad_enabled():
                links += leaf.links
        elif isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled():
            links.append(leaf)
        return leaf

    def _to_all(self, leaf: Any) -> Any:
        return leaf if self._home_of(leaf) is None else self._crossings.to_all(self._enlist(leaf))

    def _hand_out(self, leaf: Any) -> Any:
        if isinstance(leaf, RemoteTensor) and leaf.dim() > 1 and max(leaf.shape[1:]) >= _WIDE:
            # Autocast's results are widened, as under the other strategies.
            return self.operate(Tensor.float, (leaf,), {}) if leaf.dtype in self._crossings.halves else leaf
        return self._to_all(leaf)

    def _generators(self) -> list[Any]:
        device = self._device
        own = b"" if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
        return [torch.get_rng_state().numpy().tobytes(), device.type, own]

    def _set_generators(self, on_cpu: bytes, kind: str, on_device: bytes) -> None:
        torch.set_rng_state(torch.frombuffer(bytearray(on_cpu), dtype=torch.uint8))
        if on_device and kind == self._device.type:
            state = torch.frombuffer(bytearray(on_device), dtype=torch.uint8)
            torch.get_device_module(self._device).set_rng_state(state, self._device)


def _on(device: torch.device, weight: Tensor) -> Tensor:
    return weight if weight.device.type == device.type else weight.to(device)


def _trains(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "trains", tensor.requires_grad))


def _version_of(tensor: Tensor) -> int:
    return 0 if isinstance(tensor, PlaceholderTensor) or tensor.is_inference() else torch_compat.version_of(tensor)
