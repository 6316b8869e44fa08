"""Accelerate's trackers for TensorBoard, Weights & Biases and MLflow, and the base class for others."""

import functools
import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Any

from potluck.integrations import process
from potluck.training.report.trackers import flatten, import_tracker, write_to_mlflow, write_to_tensorboard
from potluck.utils.errors import SettingError


def on_main_process(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate it, so that it runs only on rank 0."""

    @functools.wraps(method)
    def maybe(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_wanted = not getattr(self, "main_process_only", False) or process.current().comm.rank == 0
        return method(self, *args, **kwargs) if is_wanted else None

    return maybe


class GeneralTracker:
    """Subclass it for a tracker of your own. As it stands it does nothing, which is what other ranks get."""

    main_process_only = True
    name = "blank"
    requires_logging_directory = False

    def __init__(self, _blank: bool = False) -> None:
        pass

    @property
    def tracker(self) -> Any:
        """The library's own object."""
        return None

    def start(self) -> None:
        pass

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        pass

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        pass

    def finish(self) -> None:
        pass


class _TensorBoard(GeneralTracker):
    name = "tensorboard"
    requires_logging_directory = True

    def __init__(self, run_name: str, logging_dir: Any, **options: Any) -> None:
        module = import_tracker(self.name)
        self.writer = module.SummaryWriter(os.path.join(logging_dir, run_name), **options)

    @property
    def tracker(self) -> Any:
        return self.writer

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        plain = {key: v if isinstance(v, int | float | str) else str(v) for key, v in flatten(values).items()}
        self.writer.add_hparams(plain, metric_dict={})

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        write_to_tensorboard(self.writer, flatten(values), step, **kwargs)
        self.writer.flush()

    def finish(self) -> None:
        self.writer.close()


class _WeightsAndBiases(GeneralTracker):
    name = "wandb"

    def __init__(self, run_name: str, logging_dir: Any, **options: Any) -> None:
        self.run = import_tracker(self.name).init(project=run_name, **options)

    @property
    def tracker(self) -> Any:
        return self.run

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        self.run.config.update(values, allow_val_change=True)

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.run.log(values, step=step, **kwargs)

    def finish(self) -> None:
        self.run.finish()


class _MLflow(GeneralTracker):
    name = "mlflow"

    def __init__(self, run_name: str, logging_dir: Any, /, nested_run: bool = False, **options: Any) -> None:
        self._mlflow = import_tracker(self.name)
        self._mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", run_name))
        self.active_run = self._mlflow.start_run(nested=nested_run, **options)

    @property
    def tracker(self) -> Any:
        return self.active_run

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        self._mlflow.log_params(flatten(values))

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        write_to_mlflow(flatten(values), step, **kwargs)

    def finish(self) -> None:
        self._mlflow.end_run()


_BUILT_IN: dict[str, Any] = {kind.name: kind for kind in (_TensorBoard, _WeightsAndBiases, _MLflow)}


def chosen(log_with: Any, logging_dir: Any) -> list[Any]:
    """Names of built-in trackers, and the user's own trackers."""
    given = [] if log_with is None else list(log_with) if isinstance(log_with, list | tuple) else [log_with]
    names = [str(getattr(item, "value", item)) for item in given if not hasattr(item, "log")]
    if "all" in names:
        installed = [name for name in _BUILT_IN if importlib.util.find_spec(name)]
        names = [name for name in installed if logging_dir or not _BUILT_IN[name].requires_logging_directory]
    for name in names:
        if name not in _BUILT_IN:
            raise SettingError(
                f"log_with has {name!r}; use {', '.join(_BUILT_IN)} or all, or pass an instance of a GeneralTracker."
            )
        if _BUILT_IN[name].requires_logging_directory and logging_dir is None:
            raise SettingError(f"{name} needs a folder. Pass project_dir to Accelerator.")
    return [*dict.fromkeys(names), *(item for item in given if hasattr(item, "log"))]


def start(wanted: Any, project: str, logging_dir: Any, options: Mapping[str, Any]) -> Any:
    tracker = _BUILT_IN[wanted](project, logging_dir, **options.get(wanted, {})) if isinstance(wanted, str) else wanted
    getattr(tracker, "start", lambda: None)()
    return tracker
