"""Trainer's checkpoints without a shared disk, and those that a pool takes when its members change."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_callback import ExportableState

from potluck.hardware.memory import in_cpu_memory
from potluck.integrations.file_broadcast import broadcast_files
from potluck.integrations.runtime import IntegrationRuntime
from potluck.utils.errors import SettingError

STATE, RANKS = "trainer_state.json", "ranks.json"


class CheckpointingTrainer(transformers.Trainer):
    _runtime: IntegrationRuntime
    #: The number of ranks that the global batch was set for.
    _first_ranks: int
    _saved_step: int | None
    _weights_to_save: dict[str, Any] | None = None
    _load_when_placed: Callable[[], None] | None = None

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._runtime.reducer.flush_if_diverged("a checkpoint")
        if self._runtime.whole.is_divided and self.args.save_on_each_node:
            self._runtime.notes.once("save_on_each_node is set aside: only rank 0 gathers a divided model.")
            self.args.save_on_each_node = False
        super()._save_checkpoint(*args, **kwargs)
        self._saved_step = self.state.global_step
        if self._has_one_disk:
            # The others look for that folder on their own disks.
            best = self._runtime.process.from_rank("a checkpoint", self.state.best_model_checkpoint)
            self.state.best_model_checkpoint = best

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with self._gathered(output_dir or self.args.output_dir):
            super().save_model(output_dir, *args, **kwargs)

    @contextlib.contextmanager
    def _gathered(self, folder: str | Path) -> Iterator[None]:
        """Collective. Trainer may call `_save` on rank 0 alone."""
        whole = self._runtime.whole
        if whole.is_divided and any(map(self._runtime.reducer.strategy.divides, self.model.parameters())):
            self._weights_to_save = whole.to_save_pretrained(self.model, folder)
        try:
            with in_cpu_memory():
                yield
        finally:
            self._weights_to_save = None

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict or self._weights_to_save)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self._runtime.reducer.strategy.gathering_into(output_dir):
            if self._runtime.whole.is_divided and not self.args.should_save:
                self.optimizer.state_dict()
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Trainer would read all of the state onto the device."""
        runtime, load, self._load_when_placed = self._runtime, self._load_when_placed, None
        if load is not None:
            load()
        paths = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if (
            checkpoint
            and (runtime.whole.is_divided or runtime.resolved.main.offload_optimizer)
            and all(map(Path.is_file, paths))
        ):
            self.optimizer.load_state_dict(torch.load(paths[0], "cpu", weights_only=True, mmap=True))
            self.lr_scheduler.load_state_dict(torch.load(paths[1], weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    @property
    def _has_one_disk(self) -> bool:
        """There are several machines, and only rank 0's keeps checkpoints."""
        return self._runtime.info.spans_machines and not self.args.save_on_each_node

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._has_one_disk:
            return super()._save_rng_state(output_dir)  # type: ignore[no-any-return]
        with tempfile.TemporaryDirectory() as folder:
            super()._save_rng_state(folder)
            mine = b"".join(path.read_bytes() for path in Path(folder).iterdir())
        states = self._runtime.comm.all_gather_bytes("a checkpoint", mine)
        for rank, state in enumerate(states) if self.args.should_save else ():
            Path(output_dir, f"rng_state_{rank}.pth").write_bytes(state)

    def _load_best_on_main(self, load: Callable[[], None]) -> None:
        """Only rank 0's machine has the files. `train` then sends the weights, unless each rank needs other ones."""
        runtime, best = self._runtime, self.state.best_model_checkpoint
        if runtime.whole.is_divided:
            with broadcast_files(runtime.process, best) as self.state.best_model_checkpoint, in_cpu_memory():
                load()
            self.state.best_model_checkpoint = best
            # Rank 0 goes on to remove older checkpoints.
            runtime.comm.all_gather_bytes("loading the best model")
        elif runtime.info.rank == runtime.info.local_rank:
            load()

    def _to_resume_from(self, wanted: Any) -> str | None:
        """Rank 0's answer. Trainer itself would take the newest folder, even if a crash left it half written."""
        if wanted is not True or self._runtime.comm.rank > 0:
            return os.fspath(wanted) if wanted and wanted is not True else None
        folders = [path.parent for path in Path(self.args.output_dir).glob(f"checkpoint-*/{STATE}") if _is_json(path)]
        numbered = {int(step): path for path in folders if (step := path.name.rpartition("-")[2]).isdecimal()}
        if not numbered:
            raise SettingError(f"{self.args.output_dir} holds no whole checkpoint. Leave out resume_from_checkpoint.")
        return str(numbered[max(numbered)])

    def _save_alone(self, folder: Path) -> None:
        """For a divided model the other ranks call it too, and write nothing."""
        with self._gathered(folder):
            if self._runtime.comm.rank == 0:
                self._save(str(folder))
        if self._runtime.comm.rank == 0:
            self._save_without_weights(folder)
        else:
            self.optimizer.state_dict()

    def _save_for_a_newcomer(self, folder: Path) -> None:
        """Under local sync, each machine's optimizer has a state of its own."""
        state = self.optimizer.state
        try:
            self.optimizer.state = state if self._runtime.reducer.method.global_gradients else {}
            self._save_without_weights(folder)
        finally:
            self.optimizer.state = state

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        load = functools.partial(self._load_weights, super()._load_from_checkpoint, *args, **kwargs)
        if self._runtime.selector.may_be_model_parallel and not hasattr(self.model, "peft_config"):
            # Once each rank has only its part, so that none needs memory for all.
            self._load_when_placed = load
        else:
            load()

    def _load_weights(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # A pool's newcomer has the weights already.
        if not self._runtime.comm.is_loading:
            with in_cpu_memory():
                load(*args, **kwargs)

    def _save_without_weights(self, folder: Path) -> None:
        self._save_optimizer_and_scheduler(str(folder))
        self._save_scaler(str(folder))
        for callback in self.callback_handler.callbacks:
            name = type(callback).__name__
            if isinstance(callback, ExportableState) and not isinstance(self.state.stateful_callbacks.get(name), list):
                self.state.stateful_callbacks[name] = callback.state()
        self.state.save_to_json(str(folder / STATE))
        (folder / RANKS).write_text(json.dumps(self._first_ranks))


def _is_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return False
    return True
