"""The part of `Accelerator` that saves, loads and logs."""

import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from potluck.integrations.accelerate import absent, files, saving, trackers
from potluck.integrations.accelerate.options import ProjectConfiguration
from potluck.integrations.accelerate.state import AcceleratorState
from potluck.integrations.runtime import IntegrationRuntime
from potluck.training.report.trackers import flatten
from potluck.utils.errors import SettingError

_Folder = str | os.PathLike[str]


class SavingMixin(AcceleratorState):
    def __init__(self, runtime: IntegrationRuntime, project: ProjectConfiguration, log_with: Any) -> None:
        #: Batches since accumulation last began anew.
        self.step = 0
        self.project_configuration = project
        self.log_with = trackers.chosen(log_with, project.logging_dir)
        self.trackers: list[Any] = []
        self._runtime = runtime
        self._stateful = saving.Stateful(runtime.whole, before_save=OrderedDict(), before_load=OrderedDict())

    @property
    def project_dir(self) -> _Folder | None:
        return self.project_configuration.project_dir

    @property
    def logging_dir(self) -> _Folder | None:
        return self.project_configuration.logging_dir

    @property
    def save_iteration(self) -> int:
        return self.project_configuration.iteration

    @property
    def _writes(self) -> bool:
        return self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process

    @property
    def _writes_state(self) -> bool:
        """Only rank 0 gathers a divided model."""
        return self.is_main_process if self._runtime.whole.is_divided else self._writes

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Return the weights of `model`, under the plain model's keys whatever `unwrap` says."""
        return self._runtime.whole.weights(model, copy=True)

    def save(self, obj: Any, f: _Folder | IO[bytes], safe_serialization: bool = False) -> None:
        """Write `obj` to the file `f`, from one process. With `safe_serialization` the format is safetensors."""
        if self._writes:
            files.replace(obj, f, safe_serialization)

    def save_model(
        self,
        model: nn.Module,
        save_directory: _Folder,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Write the weights of `model` to `save_directory`, in files of up to `max_shard_size`."""
        whole = self._runtime.whole
        with self._runtime.reducer.strategy.gathering_into(save_directory):
            weights = whole.weights(model) if self._writes_state or whole.is_divided else {}
            if self._writes_state:
                files.write_weights(weights, Path(save_directory), max_shard_size, safe_serialization)

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Have `save_state` include `objects`, each of which needs `state_dict` and `load_state_dict`."""
        for item in objects:
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise SettingError(f"a {type(item).__name__} cannot be saved. Give it state_dict and load_state_dict.")
        self._stateful.others += objects

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """`hook(models, weights, folder)` may write files, and take weights out of the list."""
        return _register(hook, self._stateful.before_save)

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """`hook(models, folder)` may load models itself, and take them out of the list."""
        return _register(hook, self._stateful.before_load)

    def save_state(self, output_dir: _Folder | None = None, safe_serialization: bool = True) -> Path:
        """Write everything that was prepared to `output_dir`, or to the project's next checkpoint folder."""
        project = self.project_configuration
        folder = saving.folder_to_save_in(output_dir, project, self._writes_state)
        with self._runtime.reducer.strategy.gathering_into(folder):
            saving.save(
                self._stateful, folder, self._runtime.process, self._writes_state, self.step, safe_serialization
            )
        project.iteration += 1
        if self._writes_state:
            saving.drop_the_oldest(project)
        return folder

    def load_state(
        self,
        input_dir: _Folder | None = None,
        load_kwargs: Any = None,
        *,
        strict: bool = True,
        map_location: Any = None,
    ) -> None:
        """Files are read on the CPU and then copied to where each object is, so `map_location` changes nothing."""
        if load_kwargs:
            absent.refuse("load_kwargs", "load_state")
        # So that no change from before the load is merged after it.
        self._runtime.reducer.flush("load_state", complete=True)
        self.step = saving.load(self._stateful, input_dir, self.project_configuration, self._runtime.process, strict)

    def init_trackers(
        self, project_name: str, config: Mapping[str, Any] | None = None, init_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Start the trackers of `log_with`, and record `config`. `init_kwargs` holds each one's options by name."""
        for wanted in self.log_with if self.is_main_process else []:
            self.trackers.append(tracker := trackers.start(wanted, project_name, self.logging_dir, init_kwargs or {}))
            if config is not None:
                tracker.store_init_configuration(config)

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """Return the tracker called `name`; with `unwrap`, its library's own object."""
        for tracker in self.trackers:
            if tracker.name == name:
                return tracker.tracker if unwrap else tracker
        if self.trackers:
            raise SettingError(f"no tracker is named {name!r}; use one of {', '.join(t.name for t in self.trackers)}.")
        return trackers.GeneralTracker()

    def log(self, values: Mapping[str, Any], step: int | None = None, log_kwargs: Any = None) -> None:
        """To the trackers, and to what `--log-to` names."""
        for tracker in self.trackers:
            tracker.log(values, step=step, **(log_kwargs or {}).get(tracker.name, {}))
        for write in self._runtime.trackers if self._runtime.resolved.main.log_to else []:
            write(flatten(values), self._runtime.engine.step if step is None else step)

    def end_training(self) -> None:
        """Close the trackers."""
        while self.trackers:
            self.trackers.pop().finish()


def _register(hook: Callable[..., None], hooks: dict[int, Callable[..., None]]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
