"""Brings a pool's newcomers up to date. They compare what they have prepared, and get only the tensors they lack."""

import json
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from potluck.data import prepare
from potluck.distributed import p2p
from potluck.distributed.communicator import Communicator
from potluck.parallel import consistency
from potluck.training.checkpoint import encoding
from potluck.utils.errors import RankMismatchError
from potluck.utils.log import Notes, say
from potluck.utils.tensor_bytes import bytes_of, dtype_name, dtype_named
from potluck.utils.transfer_bar import TransferBar
from potluck.utils.units import as_size, as_time

_LABEL = "a new machine's state"
#: The first piece is timed, to say how long the rest takes.
_FIRST_BYTES, _PIECE_BYTES, _LEAST_TIMED_BYTES = 1 << 20, 4 << 20, 2 << 20
_WORTH_SAYING_SECONDS = 2.0


def checksums_of(tensors: Sequence[Tensor]) -> list[list[Any]]:
    return [[dtype_name(t.dtype), list(t.shape), zlib.crc32(bytes_of(t))] for t in tensors]


def give(comm: Communicator, newcomers: Sequence[int], weights: Sequence[Tensor], state: Callable[[], Any]) -> None:
    """On rank 0. `weights` are the tensors that a newcomer may have, in the order of its own."""
    mine = checksums_of(weights)
    reports = comm.all_gather_json(_LABEL, None)
    if not (newcomers := [rank for rank in newcomers if rank not in comm.lost]):
        return
    encoder = encoding.StateEncoder()
    outline = encoder.encode([list(weights), state()])
    (named, _), tensors = outline, encoder.tensors
    # Its place among `weights`, for each tensor that all newcomers have.
    held = {
        entry["tensor"]: number
        for number, entry in enumerate(named)
        if "tensor" in entry and all(reports[rank][number : number + 1] == [mine[number]] for rank in newcomers)
    }
    layouts = {name: (dtype_name(t.dtype), t.shape, held.get(name)) for name, t in tensors.items()}
    p2p.broadcast_bytes(comm, json.dumps([outline, layouts]).encode(), 0, newcomers)
    _send(comm, newcomers, [tensor for name, tensor in tensors.items() if name not in held])


def stand_by(comm: Communicator) -> None:
    """On the other ranks that were there before."""
    comm.all_gather_json(_LABEL, None)


def take(comm: Communicator, weights: Sequence[Tensor], checksums: Any, shows: bool) -> Any:
    """On a newcomer. It puts rank 0's values into `weights`, and returns rank 0's state."""
    comm.all_gather_json(_LABEL, checksums)
    outline, layouts = json.loads(p2p.broadcast_bytes(comm, b"", 0))
    tensors = {
        name: torch.empty(shape, dtype=dtype_named(dtype), device="cpu") if held is None else weights[held].detach()
        for name, (dtype, shape, held) in layouts.items()
    }
    _receive(comm, [tensors[name] for name, (*_, held) in layouts.items() if held is None], shows)
    values, state = encoding.decode(outline, tensors)
    with torch.no_grad():
        for own, value in zip(weights, values, strict=False):
            # A buffer of another shape is a cache.
            if own.shape == value.shape and own.data_ptr() != value.data_ptr():
                own.copy_(value)
    return state


def compare(main: Sequence[Any], mine: Sequence[Any], rank: int, notes: Notes) -> None:
    """For two ranks' `Communicator.prepared`. A library that resumes may prepare things in another order."""

    def mismatch(kind: str, hosts: Any, own: Any) -> RankMismatchError | None:
        try:
            if kind == "loader":
                prepare.compare_prepared(hosts, own, rank, notes)
            else:
                consistency.compare_outlines(kind, hosts, own, rank)
        except RankMismatchError as error:
            return error
        return None

    for kind in dict.fromkeys(kind for kind, _ in mine):
        hosts, own = ([entry for its, entry in each if its == kind] for each in (main, mine))
        table = [[mismatch(kind, theirs, entry) for theirs in hosts] for entry in own]
        unmatched = [number for number in range(len(hosts)) if all(row[number] for row in table)]
        for row in table:
            if all(row) and unmatched and (error := row[unmatched[0]]):
                raise error


def _pieces(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """The largest tensor first, so that the timed piece is a whole one."""
    for number, tensor in enumerate(sorted((t for t in tensors if t.numel()), key=lambda t: -t.nbytes)):
        raw = tensor.detach().cpu().reshape(-1).view(torch.uint8)
        first = 0 if number else _FIRST_BYTES
        yield from (piece for piece in (raw[:first], *raw[first:].split(_PIECE_BYTES)) if len(piece))


def _send(comm: Communicator, newcomers: Sequence[int], tensors: Sequence[Tensor]) -> None:
    total, started = sum(tensor.nbytes for tensor in tensors), time.perf_counter()
    for number, piece in enumerate(_pieces(tensors)):
        for rank in newcomers:
            p2p.send(comm, piece, rank).wait()
        if number == 0 and total > _LEAST_TIMED_BYTES:
            for rank in newcomers:
                p2p.receive(comm, torch.zeros(1, device="cpu"), rank).wait()
            seconds = (time.perf_counter() - started) * total / max(len(piece), _FIRST_BYTES)
            if seconds >= _WORTH_SAYING_SECONDS:
                say(f"training pauses for up to {as_time(seconds)}, while a new machine gets {as_size(total)}.")


def _receive(comm: Communicator, tensors: Sequence[Tensor], shows: bool) -> None:
    total = sum(tensor.nbytes for tensor in tensors)
    with TransferBar("receiving the host's state", total, shows) as transfer:
        for number, piece in enumerate(_pieces(tensors)):
            p2p.receive(comm, piece, 0).wait()
            if number == 0 and total > _LEAST_TIMED_BYTES:
                p2p.send(comm, torch.zeros(1, device="cpu"), 0).wait()
            transfer.advance(len(piece))
