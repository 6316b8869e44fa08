"""`save_state` and `load_state`, in Accelerate's own layout, so that each library opens the other's folders."""

import random
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from potluck.hardware.module import module_of
from potluck.integrations.accelerate import files
from potluck.integrations.accelerate.options import ProjectConfiguration
from potluck.integrations.file_broadcast import broadcast_files
from potluck.integrations.process import ProcessContext
from potluck.integrations.whole_state import WholeState
from potluck.utils.errors import PotluckError, SettingError
from potluck.utils.plain_model import load_weights, uncompiled

_NUMBERED = re.compile(r"checkpoint_(\d+)")


@dataclass
class Stateful:
    """All that a checkpoint holds, each kind in the order in which it was prepared."""

    whole: WholeState
    models: list[nn.Module] = field(default_factory=list)
    optimizers: list[Any] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    others: list[Any] = field(default_factory=list)
    scaler: Any = None
    before_save: dict[int, Callable[..., None]] = field(default_factory=dict)
    before_load: dict[int, Callable[..., None]] = field(default_factory=dict)

    def with_files(self) -> Iterator[tuple[Any, str]]:
        """All but the models and the scaler."""
        for kind, items in (("optimizer", self.optimizers), ("scheduler", self.schedulers)):
            yield from ((item, f"{kind}{_suffix(number)}.bin") for number, item in enumerate(items))
        yield from ((item, f"custom_checkpoint_{number}.pkl") for number, item in enumerate(self.others))


def _suffix(number: int) -> str:
    return f"_{number}" if number else ""


def folder_to_save_in(given: Any, project: ProjectConfiguration, writes: bool) -> Path:
    if not project.automatic_checkpoint_naming:
        if given is None:
            raise SettingError("save_state got no folder. Pass one, or turn on automatic_checkpoint_naming.")
        return Path(given).expanduser()
    folder = _numbered_home(project) / f"checkpoint_{project.iteration}"
    if writes and _is_checkpoint(folder):
        raise SettingError(f"{folder} exists. Set project_configuration.iteration to a number that is free.")
    return folder


def save(items: Stateful, folder: Path, here: ProcessContext, writes: bool, step: int, as_safetensors: bool) -> None:
    """No collectives unless the model is divided: some scripts call it on the main process alone."""
    reads = writes or items.whole.is_divided
    weights = [items.whole.weights(model) for model in items.models] if reads or items.before_save else []
    states = {name: item.state_dict() for item, name in items.with_files()} if reads else {}
    generators = {"step": step, **_generators(here.device)}
    if not writes:
        for hook in items.before_save.values():
            hook(list(items.models), weights, str(folder))
        if here.info.rank == here.info.local_rank or not here.info.machine:
            folder.mkdir(parents=True, exist_ok=True)
            files.replace(generators, folder / f"random_states_{here.comm.rank}.pkl", False)
        return
    with files.all_at_once(folder) as draft:
        for hook in items.before_save.values():
            hook(list(items.models), weights, str(draft))
        for number, state in enumerate(weights):
            name = "model{}.safetensors" if as_safetensors else "pytorch_model{}.bin"
            files.write(state, draft / name.format(_suffix(number)), as_safetensors)
        for name, state in (states | ({"scaler.pt": items.scaler.state_dict()} if items.scaler else {})).items():
            torch.save(state, draft / name)
        torch.save(generators, draft / f"random_states_{here.comm.rank}.pkl")
    for number in range(0 if as_safetensors else len(weights)):
        (folder / f"model{_suffix(number)}.safetensors").unlink(missing_ok=True)


def drop_the_oldest(project: ProjectConfiguration) -> None:
    """Only once the new one is whole."""
    if project.automatic_checkpoint_naming and project.total_limit:
        earlier = [folder for number, folder in _numbered(project) if number < project.iteration]
        for folder in earlier[: -project.total_limit]:
            shutil.rmtree(folder)


def load(items: Stateful, given: Any, project: ProjectConfiguration, here: ProcessContext, strict: bool) -> int:
    """Gives the batches accumulated so far. Rank 0 finds the folder, so machines need not share a disk."""
    if given is None and not project.automatic_checkpoint_naming:
        raise SettingError("load_state got no folder. Pass one, or turn on automatic_checkpoint_naming.")
    here.comm.all_gather_bytes("load_state")
    found = None
    if here.comm.rank == 0:
        found = Path(given).expanduser() if given else _newest(project)
        files.finish_interrupted(found)
    with broadcast_files(here, found) as name:
        folder = Path(str(name))
        if not _is_checkpoint(folder):
            raise SettingError(f"{folder} holds no checkpoint. Give a folder that save_state wrote.")
        # What came from another machine may hold no code.
        is_foreign = bool(here.info.machine) and here.info.rank != here.info.local_rank
        return _load_from(folder, items, here, strict, is_foreign)


def _load_from(folder: Path, items: Stateful, here: ProcessContext, strict: bool, is_foreign: bool) -> int:
    models = list(items.models)
    for hook in items.before_load.values():
        hook(models, str(folder))
    paths = [_model_file(folder, number) for number in range(len(models))]
    missing = [path.name for path in [*paths, *(folder / name for _, name in items.with_files())] if not path.exists()]
    if missing or (folder / f"custom_checkpoint_{len(items.others)}.pkl").exists():
        what = f"has no {missing[0]}" if missing else "holds more registered objects than this script has"
        raise PotluckError(f"{folder} {what}. Prepare and register the same objects as the run that saved it.")
    for model, path in zip(models, paths, strict=True):
        if items.whole.is_divided:
            saved = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else _read(path, is_mapped=True)
            items.whole.load_weights(uncompiled(model), saved, strict)
        elif path.suffix == ".safetensors":
            safetensors.torch.load_model(uncompiled(model), path, strict=strict)
        elif strict:
            load_weights(model, _read(path))
        else:
            uncompiled(model).load_state_dict(_read(path), strict=False)
    for item, name in items.with_files():
        is_mapped = items.whole.is_divided and name.startswith("optimizer")
        item.load_state_dict(_read(folder / name, name.endswith(".pkl") and not is_foreign, is_mapped))
    if items.scaler is not None and (folder / "scaler.pt").exists():
        items.scaler.load_state_dict(_read(folder / "scaler.pt"))
    if (own := folder / f"random_states_{here.comm.rank}.pkl").exists():
        _set_generators(_read(own), here.device)
    return int(_read(folder / "random_states_0.pkl").get("step", 0))


def _model_file(folder: Path, number: int) -> Path:
    safe, plain = folder / f"model{_suffix(number)}.safetensors", folder / f"pytorch_model{_suffix(number)}.bin"
    return plain if plain.exists() and not safe.exists() else safe


def _read(path: Path, allows_code: bool = False, is_mapped: bool = False) -> Any:
    arrays: list[Any] = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]
    with torch.serialization.safe_globals(arrays + [type(np.dtype(kind)) for kind in ("u4", "i8", "f4", "f8")]):
        return torch.load(path, "cpu", weights_only=not allows_code, mmap=is_mapped)


def _is_checkpoint(folder: Path) -> bool:
    return (folder / "random_states_0.pkl").is_file()


def _numbered_home(project: ProjectConfiguration) -> Path:
    if project.project_dir is None:
        raise SettingError("automatic_checkpoint_naming needs a folder. Set project_dir.")
    return Path(project.project_dir).expanduser() / "checkpoints"


def _numbered(project: ProjectConfiguration) -> list[tuple[int, Path]]:
    folders = _numbered_home(project).glob("checkpoint_*")
    return sorted((int(found[1]), path) for path in folders if (found := _NUMBERED.fullmatch(path.name)))


def _newest(project: ProjectConfiguration) -> Path:
    """Of the whole ones."""
    for _, folder in reversed(_numbered(project)):
        files.finish_interrupted(folder)
        if _is_checkpoint(folder):
            return folder
    return _numbered_home(project)


def _generators(device: torch.device) -> dict[str, Any]:
    states = {"random_state": random.getstate(), "numpy_random_seed": np.random.get_state()}
    own: dict[str, Any] = {}
    if device.type != "cpu":
        module = module_of(device)
        own[f"torch_{device.type}_manual_seed"] = getattr(module, "get_rng_state_all", module.get_rng_state)()
    return {**states, **own, "torch_manual_seed": torch.get_rng_state()}


def _set_generators(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["random_state"])
    np.random.set_state(states["numpy_random_seed"])
    torch.set_rng_state(states["torch_manual_seed"])
    own = states.get(f"torch_{device.type}_manual_seed")
    if own is not None:
        module_of(device).set_rng_state(own[(device.index or 0) % len(own)] if isinstance(own, list) else own, device)
