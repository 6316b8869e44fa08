"""Where `run.log` writes."""

import atexit
import functools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from potluck.hardware.transfer import Download
from potluck.utils.errors import PotluckError
from potluck.utils.optional import require

#: Takes flat values and the step.
Tracker = Callable[[dict[str, Any], int], None]
#: By the package to install: the module, and the product's name.
_LIBRARIES = {
    "tensorboard": ("torch.utils.tensorboard", "TensorBoard"),
    "wandb": ("wandb", "Weights & Biases"),
    "mlflow": ("mlflow", "MLflow"),
}


def open_tracker(target: str) -> Tracker:
    if target.endswith(".jsonl"):
        return _json_lines(Path(target).expanduser().absolute())
    kind, _, detail = target.partition(":")
    if kind == "stdout":
        return lambda values, step: print(_as_line(values, step), flush=True)
    return {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}[kind](detail or None)


def flatten(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Nested dicts become `outer/inner`, and tensors plain numbers or lists, after one wait for the device."""
    flat = dict(_named_leaves(values, ""))
    tensors = {name: value for name, value in flat.items() if isinstance(value, Tensor)}
    flat.update(zip(tensors, Download([*tensors.values()]).wait(), strict=True))
    for name, value in flat.items():
        if hasattr(value, "tolist"):
            flat[name] = value.item() if math.prod(value.shape) == 1 else value.tolist()
    return flat


def _named_leaves(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _named_leaves(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _as_line(values: dict[str, Any], step: int) -> str:
    # JSON has no NaN or infinity, so they are written as strings.
    loose = json.dumps({"step": step, **values}, default=str)
    return json.dumps(json.loads(loose, parse_constant=str))


def _json_lines(path: Path) -> Tracker:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab+") as file:
            # A run that was killed may have left half a line.
            if file.tell() and file.seek(-1, os.SEEK_END) >= 0 and file.read(1) != b"\n":
                file.write(b"\n")
    except OSError as error:
        raise PotluckError(f"cannot write the log {path}: {error.strerror}. Choose another file.") from None

    def write(values: dict[str, Any], step: int) -> None:
        with path.open("a", encoding="utf-8") as file:
            file.write(_as_line(values, step) + "\n")

    return write


def import_tracker(kind: str) -> Any:
    module, name = _LIBRARIES[kind]
    return require(module, f"logging to {name}", kind)


def write_to_tensorboard(writer: Any, values: dict[str, Any], step: int | None, **options: Any) -> None:
    for name, value in values.items():
        if isinstance(value, int | float):
            writer.add_scalar(name, value, step, **options)
        else:
            writer.add_text(name, str(value), step, **options)


def write_to_mlflow(values: dict[str, Any], step: int | None, **options: Any) -> None:
    mlflow = import_tracker("mlflow")
    numbers = {name: float(value) for name, value in values.items() if isinstance(value, int | float)}
    if numbers:
        mlflow.log_metrics(numbers, step=step, **options)
    if texts := {name: str(value) for name, value in values.items() if name not in numbers}:
        mlflow.set_tags(texts)


def _tensorboard(folder: str | None) -> Tracker:
    writer = import_tracker("tensorboard").SummaryWriter(folder, flush_secs=10)
    atexit.register(writer.close)
    return functools.partial(write_to_tensorboard, writer)


def _wandb(project: str | None) -> Tracker:
    wandb = import_tracker("wandb")
    # A run that the script has opened keeps its name and configuration.
    run = wandb.run or wandb.init(project=project)
    return lambda values, step: run.log(values, step=step)


def _mlflow(experiment: str | None) -> Tracker:
    mlflow = import_tracker("mlflow")
    if mlflow.active_run() is None:
        if experiment:
            mlflow.set_experiment(experiment)
        mlflow.start_run()
    return write_to_mlflow
