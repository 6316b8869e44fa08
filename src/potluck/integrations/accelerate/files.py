"""Writes files so that a killed process leaves the old ones or the new ones, never a mix."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from potluck.config import settings
from potluck.training.checkpoint.store import separate
from potluck.utils import atomic
from potluck.utils.errors import PotluckError

_WRITING, _WRITTEN = ".potluck-writing", ".potluck-written"
_WEIGHTS = re.compile(r"(model|pytorch_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?")


@contextlib.contextmanager
def all_at_once(folder: Path) -> Iterator[Path]:
    """Gives a folder to write in. Its files then replace their namesakes in `folder`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        finish_interrupted(folder)
        with atomic.draft(folder / _WRITING) as draft:
            draft.mkdir()
            yield draft
            atomic.publish(draft, folder / _WRITTEN)
        finish_interrupted(folder)
    except (OSError, safetensors.SafetensorError) as error:
        raise PotluckError(
            f"cannot save in {folder}: {error}. What it held is intact. Free some space, or choose another folder."
        ) from None


def finish_interrupted(folder: Path) -> None:
    """Move a complete set of files into place."""
    if (written := folder / _WRITTEN).is_dir():
        for path in list(written.iterdir()):
            if path.is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
        atomic.flush(folder)
        written.rmdir()


def write(value: Any, target: str | os.PathLike[str] | IO[bytes], as_safetensors: bool) -> None:
    if not as_safetensors:
        torch.save(value, target)
        return
    # Tied weights are stored once, which is how Accelerate and transformers expect them.
    unique = {(t.data_ptr() or id(t), t.shape, t.stride()): name for name, t in reversed(list(value.items()))}
    tensors = separate({name: value[name].detach() for name in unique.values()})
    if isinstance(target, str | os.PathLike):
        safetensors.torch.save_file(tensors, target, metadata={"format": "pt"})
    else:
        target.write(safetensors.torch.save(tensors, metadata={"format": "pt"}))


def replace(value: Any, target: str | os.PathLike[str] | IO[bytes], as_safetensors: bool) -> None:
    if not isinstance(target, str | os.PathLike):
        write(value, target, as_safetensors)
        return
    with atomic.replacing(Path(target).resolve()) as draft:
        write(value, draft, as_safetensors)


def write_weights(weights: Mapping[str, Tensor], folder: Path, most_bytes: int | str, as_safetensors: bool) -> None:
    """In Hugging Face's layout: one file, or several with an index."""
    limit = most_bytes if isinstance(most_bytes, int) else settings.size_in_bytes("max_shard_size", most_bytes)
    shards: list[dict[str, Tensor]] = [{}]
    seen, filled, total = set(), 0, 0
    for name, tensor in weights.items():
        if as_safetensors and id(tensor) in seen:
            continue
        if shards[-1] and filled + tensor.nbytes > limit:
            shards, filled = [*shards, {}], 0
        seen.add(id(tensor))
        shards[-1][name], filled, total = tensor, filled + tensor.nbytes, total + tensor.nbytes
    stem, suffix = ("model", "safetensors") if as_safetensors else ("pytorch_model", "bin")
    parts = [f"-{n + 1:05}-of-{len(shards):05}" for n in range(len(shards))] if len(shards) > 1 else [""]
    files = {f"{stem}{part}.{suffix}": shard for part, shard in zip(parts, shards, strict=True)}
    with all_at_once(folder) as draft:
        for file, shard in files.items():
            write(shard, draft / file, as_safetensors)
        if len(files) > 1:
            places = {name: file for file, shard in files.items() for name in shard}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            (draft / f"{stem}.{suffix}.index.json").write_text(json.dumps(index, indent=2))
        new = {path.name for path in draft.iterdir()}
    # An earlier save's files would be loaded in place of these.
    for path in folder.iterdir():
        if _WEIGHTS.fullmatch(path.name) and path.name.startswith(stem) and path.name not in new:
            path.unlink()
