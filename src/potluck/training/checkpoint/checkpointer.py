"""Saves and loads a whole run. Only rank 0 touches the disk, so machines need not share one."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from potluck.data import randomness
from potluck.data.context import LoaderContext
from potluck.hardware.memory import in_cpu_memory
from potluck.parallel.reducer import GradientReducer
from potluck.training.checkpoint import encoding, folder_lock
from potluck.training.checkpoint.broadcaster import StateBroadcaster
from potluck.training.checkpoint.script_changes import ScriptChanges
from potluck.training.checkpoint.state_registry import StateRegistry
from potluck.training.checkpoint.store import CheckpointStore
from potluck.training.step import StepEngine
from potluck.utils import wire
from potluck.utils.errors import PotluckError


class NotSavedError(PotluckError):
    """Writing failed. Every rank raises this, so they are still in step."""


@dataclass(frozen=True)
class Snapshot:
    step: int
    outline: Any
    tensors: dict[str, torch.Tensor]
    taken: float


class Checkpointer:
    """Collects a run's state from all ranks for a `CheckpointStore`, and hands it back on a load."""

    def __init__(
        self,
        context: LoaderContext,
        engine: StepEngine,
        reducer: GradientReducer,
        states: StateRegistry,
        changes: ScriptChanges,
        keep: int,
        broadcaster: StateBroadcaster,
    ) -> None:
        self._context = context
        self._comm = context.comm
        self._engine = engine
        self._reducer = reducer
        self._states = states
        self._changes = changes
        self._keep = keep
        self._broadcaster = broadcaster
        self._written: dict[str, float] = {}
        self._stores: dict[str, CheckpointStore] = {}
        self._random_at_start, self._device_at_start = randomness.capture_torch(context.device)

    def require_writable(self, folder: str) -> None:
        """And that no other run trains into it."""

        def check() -> None:
            self._store(folder).require_writable()
            folder_lock.acquire(folder)
            folder_lock.release(folder)

        self._on_main("potluck.Run()'s checkpoint folder", check)

    def save(self, folder: str, label: str, random: dict[str, Any] | None = None, keep: int | None = None) -> str:
        """The new checkpoint's path. `random` is this rank's generators, if they were captured a moment ago."""
        with in_cpu_memory():
            self._reducer.flush(label, complete=True)
            for callback in self._context.loop_tracker.callbacks:
                callback.on_save(label)
            started, stats = time.perf_counter(), self._comm.stats
            waited = stats.waited
            mine = random or randomness.capture_rank(self._context.device)
            all_values = [wire.decode(raw) for raw in self._comm.all_gather_bytes(label, wire.encode(mine))]
            progress = self.progress()
            with self._reducer.strategy.gathering_into(folder):
                entries = self._states.state_dict() if self._reducer.strategy.is_model_parallel else None
            path = self._on_main(
                label, lambda: self._write(folder, self.snapshot(all_values, progress, entries), keep), NotSavedError
            )
            stats.saving += time.perf_counter() - started - (stats.waited - waited)
            return str(path)

    def progress(self) -> dict[str, Any]:
        """The step's state. Collective within a step, or for a divided model."""
        return self._engine.state_dict() | {"pending": self._changes.pending_gradients()}

    def snapshot(self, random: list[Any], progress: dict[str, Any], entries: dict[str, Any] | None = None) -> Snapshot:
        """Its tensors are the live ones. `random` holds each rank's generators; `entries`, what all ranks captured."""
        encoder = encoding.StateEncoder()
        outline = encoder.encode(self.state(random, progress, entries))
        return Snapshot(progress["step"], outline, encoder.tensors, time.monotonic())

    def state(
        self, random: list[Any], progress: dict[str, Any], entries: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        return {
            **(entries or self._states.state_dict()),
            "progress": progress,
            "position": self._context.epoch_tracker.position(random) | {"device_at_start": self._device_at_start},
            "random_at_start": self._random_at_start,
        }

    def write_if_newer(self, folder: str, snapshot: Snapshot, keep: int | None) -> None:
        """By rank 0 alone."""
        if snapshot.taken >= self._written.get(os.path.abspath(folder), 0.0):
            self._write(folder, snapshot, keep)

    def _write(self, folder: str, snapshot: Snapshot, keep: int | None) -> str:
        path = self._store(folder).write(snapshot.step, snapshot.outline, snapshot.tensors, keep or self._keep)
        self._written[os.path.abspath(folder)] = snapshot.taken
        return str(path)

    def load(self, folder: str, label: str, at_start: bool) -> str | None:
        """The path of what was loaded; None if the folder has no checkpoint."""
        with in_cpu_memory():
            found = self._fetch(folder, label)
        if found is None:
            return None
        self.restore(*found, label, at_start)
        return found[0]

    def restore(self, path: str, state: dict[str, Any], label: str, at_start: bool) -> None:
        """Collective. `path` says where `state` is from, in messages."""
        progress, position, random_at_start = (state.pop(key) for key in ("progress", "position", "random_at_start"))
        # So that no change from before the load is merged after it.
        self._reducer.flush(label, complete=True)
        self._states.load_state_dict(state, path)
        self._engine.load_state_dict(progress)
        self._changes.loaded_gradients = progress.get("pending", {})
        self._context.epoch_tracker.seek(position, at_once=not at_start)
        if at_start:
            # So that an unseeded split, made between here and the loop, is the one that the first start made.
            self._random_at_start = random_at_start
            self._device_at_start = position.get("device_at_start", self._device_at_start)
            randomness.restore_torch(self.generators_at_start, self._context.device)

    @property
    def generators_at_start(self) -> list[Any]:
        """Those with which the run's first start left `Run()`."""
        return [self._random_at_start, self._device_at_start]

    def _fetch(self, folder: str, label: str) -> tuple[str, dict[str, Any]] | None:
        tensors: dict[str, torch.Tensor] = {}

        def read() -> Any:
            if (found := self._store(folder).read_newest()) is None:
                return None
            layouts = self._broadcaster.describe(found[1], found[2])
            # What is kept must not hold on to the file, which is removed later. The rest is read when it is needed.
            tensors.update({name: mapped if layouts[name][-1] else mapped.clone() for name, mapped in found[2].items()})
            return str(found[0]), found[1], layouts

        # A header exchange first, so that a rank which is here alone is told before any reading.
        self._comm.all_gather_bytes(label)
        if (contents := self._on_main(label, read)) is None:
            return None
        path, outline, layouts = contents
        self._broadcaster.deliver(layouts, tensors)
        return path, encoding.decode(outline, tensors)

    def _on_main(self, label: str, work: Callable[[], Any], failure: type[PotluckError] = PotluckError) -> Any:
        """Rank 0's result, or its error, on every rank."""
        outcome: dict[str, Any] = {}
        if self._comm.rank == 0:
            try:
                outcome["result"] = work()
            except PotluckError as error:
                outcome["error"] = str(error)
        outcome = json.loads(self._comm.broadcast_bytes(label, json.dumps(outcome).encode()))
        if "error" in outcome:
            raise failure(outcome["error"])
        return outcome["result"]

    def _store(self, folder: str) -> CheckpointStore:
        """One for each folder, since it remembers which checkpoints were damaged."""
        return self._stores.setdefault(os.fspath(Path(folder).absolute()), CheckpointStore(folder))
