"""Makes the ranks start alike: the same model and optimizer, with rank 0's values."""

import hashlib
import itertools
import json
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from potluck.distributed.communicator import Communicator
from potluck.parallel.sync.exact import in_buckets
from potluck.utils.errors import RankMismatchError
from potluck.utils.tensor_bytes import bytes_of, dtype_name

_FIX = "Run the same script with the same arguments and library versions on every machine."
_SWITCHES = "amsgrad", "nesterov", "maximize", "centered"


def outline_model(model: nn.Module) -> list[str]:
    lines = [
        f"{name} {dtype_name(tensor.dtype)}{list(tensor.shape)}{'' if tensor.requires_grad else ' (not trained)'}"
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers())
    ]
    leaves = [(name, part) for name, part in model.named_modules() if next(part.children(), None) is None]
    return lines + [f"{name or 'the model'} as a {type(part).__name__}" for name, part in leaves]


def outline_optimizer(optimizer: torch.optim.Optimizer) -> list[str]:
    lines = [type(optimizer).__name__]
    for number, group in enumerate(optimizer.param_groups):
        lines.append(f"{len(group['params'])} parameters in group {number}")
        # Only the numbers: `fused` and the like follow the device, and later versions of torch add such flags.
        settings = {name: group[name] for name in ("lr", "betas", "eps", "momentum", "weight_decay") if name in group}
        for name, value in settings.items():
            numbers = value if isinstance(value, list | tuple) else [value]
            text = ", ".join("None" if part is None else f"{float(part):.6g}" for part in numbers)
            lines.append(f"{name}={text} in group {number}")
        lines += [f"{name}=True in group {number}" for name in _SWITCHES if group.get(name)]
    return lines


def require_same(kind: str, outline: list[str], comm: Communicator) -> None:
    if comm.prepared is not None:
        comm.prepared.append((kind, outline))
    if comm.size == 1:
        return
    text = json.dumps(outline).encode()
    if len(set(comm.all_gather_bytes(f"run.prepare({kind})", hashlib.sha256(text).digest()))) == 1:
        return
    main, *others = comm.all_gather_json(f"run.prepare({kind})", outline)
    for rank, theirs in enumerate(others, start=1):
        compare_outlines(kind, main, theirs, rank)


def compare_outlines(kind: str, main: list[str], theirs: list[str], rank: int) -> None:
    for one, other in itertools.zip_longest(main, theirs, fillvalue="nothing more"):
        if one != other:
            raise RankMismatchError(
                f"different {kind}s on ranks 0 and {rank}: rank 0 has {one} where rank {rank} has {other}. {_FIX}", rank
            )


def copy_from_main(tensors: Sequence[Tensor], comm: Communicator) -> None:
    """Give every rank rank 0's values. Pretrained weights match, and never travel."""
    tensors = [tensor.detach() for tensor in tensors if tensor.layout == torch.strided]
    if comm.size == 1 or not tensors:
        return
    mine = [zlib.crc32(bytes_of(tensor)) for tensor in tensors]
    checksums: list[Any] = comm.all_gather_json("run.prepare's look at weights", mine)
    differing = [key for key, sums in enumerate(zip(*checksums, strict=True)) if len(set(sums)) > 1]
    for bucket in in_buckets(differing, tensors):
        flat = torch.cat([tensors[key].cpu().reshape(-1) for key in bucket])
        comm.broadcast(flat.view(torch.uint8)).wait()
        for key, part in zip(bucket, flat.split([tensors[key].numel() for key in bucket]), strict=True):
            if comm.rank > 0:
                tensors[key].copy_(part.view(tensors[key].shape))
