"""Lightning's checkpoints with the place in the data, read without a shared disk, and taken when a pool restarts."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from potluck.integrations.elastic import LibraryElasticCallback
from potluck.integrations.file_broadcast import broadcast_files
from potluck.integrations.interruption import Interruption
from potluck.integrations.lightning import pl
from potluck.integrations.lightning.loader import LightningLoader
from potluck.integrations.lightning.members import LightningMembers
from potluck.integrations.runtime import IntegrationRuntime
from potluck.utils import wire
from potluck.utils.compat import lightning_compat
from potluck.utils.tensor_bytes import bytes_of

_KEY, _FILE = "potluck_loaders", "snapshot.ckpt"
_PROGRESS = ("epoch", "global_step", "loops", _KEY)


class ResumeCallback(pl.Callback):
    def __init__(self, trainer: Any, runtime: IntegrationRuntime, members: LightningMembers | None) -> None:
        #: The training loaders, and a loaded checkpoint's positions for those that are yet to be made.
        self.loaders: list[LightningLoader] = []
        self.positions: list[dict[str, Any]] = []
        self.is_saving_alone = self._is_stopping = False
        self._trainer = trainer
        self._runtime = runtime
        self._elastic = LibraryElasticCallback(runtime, self._save_alone) if trainer.state.fn == "fit" else None
        self._members = members
        if self._elastic is not None and members is not None:
            self._elastic.regroup_with(members.regrouper, trainer.lightning_module, self._save_for_a_newcomer)
        #: Lightning's counters after the last finished step. They run ahead of the weights within a step.
        self._progress: dict[str, Any] = {}
        self._is_between_steps = self._stops_here = self._has_saved = False
        self._interruption = Interruption(runtime)
        self._listening = contextlib.ExitStack()
        lightning_compat.checkpoint_connector(trainer).resume_start = self._resume_start
        trainer.callbacks.insert(0, self)

    def remove(self) -> None:
        self._listening.close()
        del lightning_compat.checkpoint_connector(self._trainer).resume_start
        self._trainer.callbacks.remove(self)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = self._packed_positions()
        self._has_saved = self._has_saved or not self.is_saving_alone
        if self._is_stopping:
            checkpoint.update(self._progress)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if _KEY in checkpoint and self._elastic is not None:
            self.positions = wire.decode(bytes(bytes_of(checkpoint[_KEY])))
            if self.positions:
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")

    def on_train_start(self, *_: Any) -> None:
        self._listening.enter_context(self._interruption.listening())

    def on_train_batch_start(self, *_: Any) -> None:
        if self._elastic is not None and self._is_between_steps:
            if self._stops_here:
                self._save_and_stop()
            if self._has_saved:
                self._has_saved = False
                self._elastic.checkpoint_saved()
            self._elastic.leave_if_wanted()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._is_between_steps = not lightning_compat.is_accumulating(trainer)
        if self._members is not None:
            self._members.regrouper.is_between_steps = self._is_between_steps
        self._stops_here = self._is_between_steps and self._interruption.is_agreed
        if self._elastic is not None and self._is_between_steps and (self._runtime.info.machine or self._stops_here):
            self._note_progress()
            self._elastic.step_ended(self._members is not None and self._members.can_change())

    def on_train_epoch_end(self, *_: Any) -> None:
        if self._runtime.info.machine or self._stops_here:
            self._note_progress()

    def on_train_end(self, *_: Any) -> None:
        assert self._elastic is not None
        self._progress = {}
        self._elastic.training_ended()
        self._listening.close()
        self._interruption.agree()
        if self._interruption.is_agreed:
            self._save_and_stop()

    def _save_and_stop(self) -> None:
        """Not as the step ends, when other callbacks have yet to see it."""
        trainer, self._is_stopping = self._trainer, True
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        trainer.save_checkpoint(path := os.path.join(folder, "interrupted.ckpt"))
        self._interruption.stop(trainer.global_step, path, "pass that to fit as ckpt_path")

    def _packed_positions(self) -> torch.Tensor:
        """As a tensor, so that the checkpoint still loads with `weights_only`."""
        is_over = self._trainer.is_last_batch
        packed = wire.encode([loader.position(is_over) for loader in self.loaders])
        return torch.frombuffer(bytearray(packed), dtype=torch.uint8)

    def _note_progress(self) -> None:
        trainer = self._trainer
        if self._runtime.comm.rank == 0:
            loops = lightning_compat.loops_state(trainer)
            values = trainer.current_epoch, trainer.global_step, loops, self._packed_positions()
            self._progress = dict(zip(_PROGRESS, values, strict=True))

    def _save_alone(self, folder: Path) -> None:
        """For a divided model the other ranks call it too, and write nothing."""
        checkpoint = self._checkpoint()
        if self._runtime.comm.rank == 0:
            torch.save(checkpoint, folder / _FILE)

    def _save_for_a_newcomer(self, folder: Path) -> None:
        """It gets the weights by another way. Under local sync, each machine's optimizer has a state of its own."""
        checkpoint = self._checkpoint()
        checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if k.endswith("_extra_state")}
        if not self._runtime.reducer.method.global_gradients:
            checkpoint["optimizer_states"] = [each | {"state": {}} for each in checkpoint["optimizer_states"]]
        torch.save(checkpoint, folder / _FILE)

    def _complete_for_a_newcomer(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self._trainer.lightning_module.state_dict() | checkpoint["state_dict"]
        for callback in self._trainer.checkpoint_callbacks:
            # It restores its best scores only for the same folder, which rank 0 would have broadcast.
            if folder := checkpoint.get("callbacks", {}).get(callback.state_key, {}).get("dirpath"):
                callback.dirpath = folder

    def _checkpoint(self) -> dict[str, Any]:
        self.is_saving_alone = True
        try:
            checkpoint = lightning_compat.checkpoint_connector(self._trainer).dump_checkpoint()
        finally:
            self.is_saving_alone = False
        # The script makes these anew, and they may hold objects that a joiner would refuse to load.
        kept = {
            key: value for key, value in checkpoint.items() if not key.endswith(("hyper_parameters", "hparams_type"))
        }
        return kept | self._progress

    def _resume_start(self, path: Any = None, *args: Any, **kwargs: Any) -> None:
        connector, runtime = lightning_compat.checkpoint_connector(self._trainer), self._runtime
        if self._elastic is not None:
            with self._elastic.saved() as saved_folder:
                if saved_folder is not None:
                    type(connector).resume_start(connector, saved_folder / _FILE, *args, **kwargs)
                    self._trainer.should_stop = self._elastic.had_ended
                    checkpoint = lightning_compat.loaded_checkpoint(self._trainer)
                    if runtime.comm.is_loading:
                        self._complete_for_a_newcomer(checkpoint)
                    else:
                        runtime.notes.once(f"going on from step {checkpoint['global_step']}.")
                    return
        with broadcast_files(runtime.process, path) as local:
            type(connector).resume_start(connector, local, *args, **kwargs)
