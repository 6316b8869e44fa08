"""How a pool outlives a change of members that needs a restart: rank 0 saves its last finished step for that.

A lost peer can be noticed in the middle of a loop's body. So rank 0 takes snapshots between steps, as often as they
are cheap. A light snapshot only refers to the weights and the optimizers' state, and is valid until the next update.
That is enough if the peer is missed in `run.backward`. A full snapshot copies the tensors, for a peer that is missed
later, as in `run.mean`. Local sync needs no light snapshots, since it can finish a step without the others.
"""

import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor

from potluck.config.process_info import ProcessInfo
from potluck.data import randomness
from potluck.data.context import LoaderContext
from potluck.data.loader_pass import LoaderPass
from potluck.distributed import launcher_client
from potluck.distributed.restart import RestartController
from potluck.distributed.stop_signal import StopSignal
from potluck.hardware.memory import in_cpu_memory
from potluck.parallel.reducer import GradientReducer
from potluck.training.checkpoint.checkpointer import Checkpointer, NotSavedError, Snapshot
from potluck.training.checkpoint.state_registry import StateRegistry
from potluck.training.checkpoint.step_callback import OWN_COUNTERS, StepCallback
from potluck.training.step import StepEngine
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.log import say

#: The part of the time that full snapshots may take, and a cost that is always borne. Exact sync is slow anyway.
_EXACT_ALLOWANCE, _COMPRESSED_ALLOWANCE, _LOCAL_ALLOWANCE = (0.1, 0.05), (0.01, 0.002), (0.01, 0.0)
_LIGHT_ALLOWANCE = 0.03, 0.005
#: Under local sync, while the loop's body has not waited for the others, a peer is missed only between epochs.
_RARE_ALLOWANCE = 0.001, 0.0
#: A body that has just waited has spent a round trip anyway, and is likely to wait again.
_WAITING_ALLOWANCE = 0.01, 0.02
#: Under local sync a full snapshot that takes longer than this always waits for its allowance, even the first.
_CHEAP_SECONDS, _SECONDS_A_BYTE = 0.05, 2e-9
#: A script may make several Runs, and each has a folder of its own.
_RUNS = itertools.count()


class ElasticCallback(StepCallback):
    """Keeps a snapshot on rank 0, and restarts the script from it when a pool's members change."""

    def __init__(
        self,
        info: ProcessInfo,
        checkpointer: Checkpointer,
        context: LoaderContext,
        engine: StepEngine,
        reducer: GradientReducer,
        states: StateRegistry,
        stop_signal: StopSignal,
        checkpoint_dir: str | None,
    ) -> None:
        super().__init__(context, engine, states)
        self._checkpointer = checkpointer
        self._comm = context.comm
        self._reducer = reducer
        self._stop_signal = stop_signal
        self._folder = os.path.abspath(checkpoint_dir or os.path.join(info.snapshot_dir or "", f"run{next(_RUNS)}"))
        self._keep = None if checkpoint_dir else 1
        self._light: tuple[Snapshot, tuple[int, int]] | None = None
        self._full: Snapshot | None = None
        self._light_due = 0.0
        #: When the latest full snapshot began, and what it took.
        self._full_at = -math.inf
        self._full_seconds: float | None = None
        self._body_waits = False
        self._exchanges: int | None = None
        self._has_just_waited = True
        #: Says after each step whether the members can change without a restart.
        self.can_regroup: Callable[[LoaderPass], bool] = lambda loop: False
        self.restarts = RestartController(self._comm, stop_signal, self._write_latest)
        launcher_client.on_failure = None if checkpoint_dir else self._write_latest
        if info.generation and not checkpoint_dir and checkpointer.load(self._folder, "potluck.Run()'s state", True):
            context.notes.once(f"going on from step {engine.step}, epoch {context.epoch_tracker.epoch}. {OWN_COUNTERS}")

    def on_step_end(self, loop: LoaderPass) -> bool:
        can_resume = self._context.epoch_tracker.epochs is not None
        self.restarts.on_step_end(can_resume, can_resume and not self._accumulates_by_hand and self.can_regroup(loop))
        if self._exchanges is not None:
            self._has_just_waited = self._exchanges != self._comm.stats.exchanges
            self._body_waits |= self._has_just_waited
        self._exchanges = self._comm.stats.exchanges
        self._stop_signal.can_defer_peer_loss = can_resume and self._takes_snapshots()
        return can_resume and (self._stop_signal.restart_agreed or self._is_snapshot_due(_is_before_last_batch(loop)))

    def between_steps(self, loop: LoaderPass, random: dict[str, Any]) -> None:
        self._snapshot_or_restart(random, must_be_full=_is_before_last_batch(loop))

    def on_pass_end(self, loop: LoaderPass) -> None:
        super().on_pass_end(loop)
        self._stop_signal.can_defer_peer_loss = False
        if loop.has_trained:
            self._exchanges = None

    def on_epoch_end(self, was_last: bool) -> None:
        if was_last and self._full is not None and self._full.step == self._engine.step - 1:
            # A restart then runs the last step again, and so sets the loop's variables for the code that follows.
            self._light = None
        elif self._engine.is_between_steps:
            random = randomness.capture_rank(self._context.device)
            self._snapshot_or_restart(random, must_be_full=was_last, may_restart=not was_last)

    def take_snapshot(self, random: dict[str, Any], is_full: bool) -> None:
        """Between two steps, before something that may end in a restart."""
        if self._comm.rank == 0:
            with in_cpu_memory():
                self._take_snapshot(random, is_full, is_urgent=is_full)

    def _write_latest(self) -> None:
        if self._comm.rank == 0 and not self._comm.is_loading and (snapshot := self._latest()) is not None:
            self._light = self._full = None
            try:
                with in_cpu_memory():
                    self._checkpointer.write_if_newer(self._folder, snapshot, self._keep)
            except PotluckError as error:
                say(f"{error} The pool goes back to its last checkpoint, or without one to the beginning.")

    def _takes_snapshots(self) -> bool:
        """Rank 0 has only a part of a divided model, so that goes back to its last checkpoint."""
        return self._comm.rank == 0 and self._comm.size > 1 and not self._reducer.strategy.is_model_parallel

    @property
    def _full_due(self) -> float:
        allowance = _EXACT_ALLOWANCE if self._reducer.method.is_exact else _COMPRESSED_ALLOWANCE
        if not self._reducer.method.global_gradients:
            allowance = _LOCAL_ALLOWANCE if self._body_waits else _RARE_ALLOWANCE
            allowance = _WAITING_ALLOWANCE if self._has_just_waited else allowance
        return _next_due(self._full_at, self._full_seconds or 0.0, allowance)

    def _is_snapshot_due(self, must_be_full: bool) -> bool:
        due = self._light_due if self._reducer.method.global_gradients else self._full_due
        return self._takes_snapshots() and (
            must_be_full or self._stop_signal.has_lost_a_rank or time.monotonic() >= due
        )

    def _snapshot_or_restart(self, random: dict[str, Any], must_be_full: bool, may_restart: bool = True) -> None:
        if self._takes_snapshots():
            with in_cpu_memory():
                self._take_snapshot(random, must_be_full)
        if self._stop_signal.has_lost_a_rank:
            self.restarts.on_peer_lost()
        may_restart = may_restart and not self._comm.stats.tolerates_loss
        if self._stop_signal.restart_agreed and may_restart and not self._stop_signal.agreed:
            self.restarts.restart(lambda: self._save_together(random))

    def _save_together(self, random: dict[str, Any]) -> bool:
        try:
            self._checkpointer.save(self._folder, "a change of members", random, self._keep)
        except NotSavedError as error:
            self._context.notes.once(f"{error} The pool goes on with the members that it has.")
            return False
        return True

    def _take_snapshot(self, random: dict[str, Any], must_be_full: bool, is_urgent: bool = False) -> None:
        started, computed = time.monotonic(), time.thread_time()
        try:
            live = self._checkpointer.snapshot([random], self._checkpointer.progress())
        except PotluckError as error:
            self._context.notes.once(f"{error} Until then, this pool cannot go on if its members change.")
            launcher_client.report(launcher_client.TRAINING)
            return
        heavy = {tensor.data_ptr() for tensor in self._heavy_tensors()}
        copies = {name: t.clone() for name, t in live.tensors.items() if t.data_ptr() not in heavy}
        self._light = dataclasses.replace(live, tensors=live.tensors | copies), self.updates()
        self._light_due = _next_due(started, time.thread_time() - computed, _LIGHT_ALLOWANCE)
        if not self._reducer.method.global_gradients:
            must_be_full = self._is_affordable(live) and must_be_full
        is_due = is_urgent or must_be_full or started >= self._full_due
        if is_due and not self._stop_signal.has_lost_a_rank and self._has_room_for(live):
            spare = {} if self._full is None else self._full.tensors
            tensors = {
                name: copies[name] if name in copies else _copy(t, spare.get(name)) for name, t in live.tensors.items()
            }
            self._full = dataclasses.replace(live, tensors=tensors)
        if is_due:
            self._full_at, self._full_seconds = started, time.monotonic() - started
            self._comm.stats.saving += self._full_seconds if self._full_due else 0.0

    def _is_affordable(self, snapshot: Snapshot) -> bool:
        if self._full_seconds is None:
            self._full_seconds = _SECONDS_A_BYTE * sum(tensor.nbytes for tensor in snapshot.tensors.values())
            if self._full_seconds > _CHEAP_SECONDS:
                self._full_at = time.monotonic()
        due = _next_due(self._full_at, self._full_seconds, _LOCAL_ALLOWANCE)
        return self._full_seconds <= _CHEAP_SECONDS or time.monotonic() >= due

    def _has_room_for(self, snapshot: Snapshot) -> bool:
        size = sum(tensor.nbytes for tensor in snapshot.tensors.values())
        return self._full is not None or 2 * size < psutil.virtual_memory().available

    def _heavy_tensors(self) -> list[Tensor]:
        states = (state for optimizer in self._states.optimizers for state in optimizer.state.values())
        parts = (part for state in states if isinstance(state, dict) for part in state.values())
        return self._reducer.registry.parameters + [p for p in parts if isinstance(p, Tensor) and not p.is_sparse]

    def updates(self) -> tuple[int, int]:
        """Fused optimizers change no version, and an update by hand goes through no optimizer."""
        return self._states.updates, sum(map(torch_compat.version_of, self._reducer.registry.parameters))

    def _latest(self) -> Snapshot | None:
        light, updates = self._light or (None, None)
        if (
            light is None
            or updates != self.updates()
            or (self._full is not None and self._full.outline is light.outline)
        ):
            return self._full
        return light


def _is_before_last_batch(loop: LoaderPass) -> bool:
    """After an epoch's last update come evaluation and the like, and only a full snapshot lasts through that."""
    return loop.batches + 1 == loop.length


def _next_due(started: float, cost: float, allowance: tuple[float, float]) -> float:
    part, always = allowance
    return 0.0 if cost <= always else started + cost / part


def _copy(tensor: Tensor, spare: Tensor | None) -> Tensor:
    if spare is None or spare.shape != tensor.shape or spare.dtype != tensor.dtype:
        spare = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return spare.copy_(tensor)
