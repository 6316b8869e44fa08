"""Trainer's checkpoints without a shared disk, and those that a pool takes when its members change."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from potluck.integrations.runtime import IntegrationRuntime
from potluck.utils.errors import SettingError

STATE, RANKS = "trainer_state.json", "ranks.json"


class CheckpointingTrainer(transformers.Trainer):
    _runtime: IntegrationRuntime
    #: The number of ranks that the global batch was set for.
    _first_ranks: int
    _saved_step: int | None

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._runtime.reducer.flush_if_diverged("a checkpoint")
        super()._save_checkpoint(*args, **kwargs)
        self._saved_step = self.state.global_step
        if self._has_one_disk:
            # The others look for that folder on their own disks.
            best = self._runtime.process.from_rank("a checkpoint", self.state.best_model_checkpoint)
            self.state.best_model_checkpoint = best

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
        """Only rank 0's machine has the files. `train` then sends the weights."""
        if self._runtime.info.rank == self._runtime.info.local_rank:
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
        self._save(str(folder))
        self._save_without_weights(folder)

    def _save_for_a_newcomer(self, folder: Path) -> None:
        """Under local sync, each machine's optimizer has a state of its own."""
        state = self.optimizer.state
        try:
            self.optimizer.state = state if self._runtime.reducer.method.global_gradients else {}
            self._save_without_weights(folder)
        finally:
            self.optimizer.state = state

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # A pool's newcomer has the weights already.
        if not self._runtime.comm.is_loading:
            super()._load_from_checkpoint(*args, **kwargs)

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
