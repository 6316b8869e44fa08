"""Builds the parts of a run and joins them up."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from potluck.config.process_info import ProcessInfo, find_process_info
from potluck.config.settings import Settings, resolve
from potluck.data import gathered, randomness, results
from potluck.data.context import LoaderContext
from potluck.data.epoch_tracker import EpochTracker
from potluck.data.loop_tracker import LoopTracker
from potluck.data.members import Members
from potluck.data.micro import MicroBatches
from potluck.data.shares import Proportions
from potluck.data.throttle import DeviceThrottle
from potluck.distributed import launcher_client
from potluck.distributed.process_group import can_replace_default_group, connect
from potluck.distributed.stop_signal import StopSignal
from potluck.hardware import memory, tpu
from potluck.hardware.autocast import Autocast
from potluck.hardware.devices import claim_device
from potluck.hardware.headroom import Headroom
from potluck.parallel.balancing.forecast import JobLength
from potluck.parallel.balancing.timing import StepTimer
from potluck.parallel.balancing.topology import gather_topology
from potluck.parallel.balancing.tuner import AutoTuner
from potluck.parallel.flush_callback import FlushCallback
from potluck.parallel.reducer import GradientReducer
from potluck.parallel.resolved_settings import resolve_across_ranks
from potluck.parallel.strategies.base import Strategy
from potluck.training.checkpoint.broadcaster import StateBroadcaster
from potluck.training.checkpoint.callback import CheckpointCallback
from potluck.training.checkpoint.checkpointer import Checkpointer
from potluck.training.checkpoint.elastic import ElasticCallback
from potluck.training.checkpoint.script_changes import ScriptChanges
from potluck.training.checkpoint.state_registry import StateRegistry
from potluck.training.guards.replicas import ReplicaGuard
from potluck.training.mean_weights import MeanWeights
from potluck.training.preparation import Preparer
from potluck.training.report.machines import MachineTable
from potluck.training.report.metric_logger import MetricLogger
from potluck.training.report.progress import ProgressBar
from potluck.training.report.summary import SummaryTable
from potluck.training.report.trackers import open_tracker
from potluck.training.report.waits import MeanWaits
from potluck.training.step import StepEngine
from potluck.training.strategy_selector import StrategySelector
from potluck.utils.crash import advise_on_uncaught_errors
from potluck.utils.log import Notes, debug

_CHECKPOINTS_KEPT = 3
_RUNS = itertools.count()


class Runtime:
    """Owns the parts of one run. `Run` is its public face, and `IntegrationRuntime` adapts it to other libraries."""

    #: Where a pool's members can change while the loop runs, a `PassMembers` puts itself here.
    members: Members
    _HAS_OWN_CHECKPOINTS = True

    def __init__(self, asked: Mapping[str, Any], imposed: Mapping[str, Any], info: ProcessInfo | None = None) -> None:
        """`imposed` settings overrule all others, without a word."""
        launcher_client.report(launcher_client.RUNNING)
        advise_on_uncaught_errors()
        self.info = info = info or find_process_info()
        self.notes = notes = Notes(speaks=info.local_rank == 0)
        settings, overruled = resolve(info.command_line, asked)
        settings = self._adjust_settings(Settings(**{**vars(settings), **imposed}))
        for note in overruled:
            notes.once(note)
        self.device = device = claim_device(info, notes)
        # A latecomer could not tell which of a script's runs the others are in.
        is_elastic = next(_RUNS) == 0 and self._may_be_elastic() and bool(info.machine) and can_replace_default_group()
        if info.machine and info.rank == 0:
            # What an earlier run has said of changing members no longer holds.
            launcher_client.report(launcher_client.WELCOME, "null")
        self.comm = comm = connect(info, device, notes, is_elastic)
        self.resolved = resolved = resolve_across_ranks(settings, info, device, comm, notes)
        debug(f"runs {resolved.precision} on {device}, with sync {resolved.sync}")
        self._share_generators()

        self.is_joiner = is_joiner = bool(info.machine) and info.rank != info.local_rank
        self.stop_signal = stop_signal = StopSignal()
        self.loop_tracker, main = LoopTracker(), resolved.main
        self.epoch_tracker = EpochTracker(self.loop_tracker, comm, device, notes)
        self.headroom = headroom = Headroom(
            device, info.memory, info.local_size if info.virtual or device.type == "cpu" else 1
        )
        self.topology = topology = gather_topology(info, device, headroom, comm, self._has_equal_shares())
        proportions = Proportions(topology.first_shares)
        timer = StepTimer(
            self.loop_tracker, comm, device, headroom, topology.follows_speed or comm.device_group is None
        )
        tuner = AutoTuner(comm, topology, timer, proportions, resolved.sync, notes)
        tuner.job, self.tuner = self._job, tuner
        #: The steps that are left, if `run.steps` or a library's loop has said so.
        self.planned_steps: int | None = None
        self.micro_batches = pieces = MicroBatches(main.micro_batches or 1)
        strategy = self._first_strategy()
        self.context = context = LoaderContext(
            comm,
            device,
            proportions,
            self.loop_tracker,
            self.epoch_tracker,
            notes,
            resolved.accumulate > 1,
            pieces,
            strategy.batch_to_device,
            stop_signal,
            (lambda: self.members) if is_elastic else None,
        )
        self.autocast = Autocast(device, resolved.precision)
        self.reducer = GradientReducer(strategy, tuner, self.loop_tracker, notes, stop_signal, resolved.scaled)
        self.selector = selector = StrategySelector(
            context,
            resolved,
            topology,
            tuner,
            self.reducer,
            is_batch_per_share=self._is_batch_per_share(),
            has_own_checkpoints=self._HAS_OWN_CHECKPOINTS,
        )
        self.engine = StepEngine(
            self.reducer,
            self.loop_tracker,
            notes,
            accumulate=resolved.accumulate,
            scaled=resolved.scaled,
            in_pieces=pieces.count > 1,
        )
        broadcaster = StateBroadcaster(
            comm, topology.is_pool, lambda: selector.may_be_model_parallel, shows=is_joiner and info.local_rank == 0
        )
        self.states = StateRegistry(notes, broadcaster, self.reducer, main)
        self.preparer = Preparer(
            context,
            self.reducer,
            self.engine,
            self.autocast,
            self.states,
            selector,
            resolved,
            spans_machines=info.spans_machines,
            saves=self._HAS_OWN_CHECKPOINTS,
            global_mean=lambda loss: self.mean(loss, self.engine.last_count),
        )
        self.epoch_tracker.changes = self.changes = ScriptChanges(self.reducer, self.states, pieces.models)
        self.checkpointer = Checkpointer(
            context,
            self.engine,
            self.reducer,
            self.states,
            self.changes,
            main.checkpoint_keep or _CHECKPOINTS_KEPT,
            broadcaster,
        )
        targets = ["stdout"] if main.log_to is None else main.log_to
        self.trackers = [open_tracker(target) for target in targets] if comm.shown_rank == 0 else []
        self.metric_logger = MetricLogger(self.trackers, comm, notes, lambda: self.reducer.method.steps_per_exchange)
        self.mean_weights = MeanWeights(context)
        self._mean_waits = MeanWaits(notes)

        callbacks = self.loop_tracker.callbacks
        callbacks.append(self.epoch_tracker)
        if info.speed < 1:
            callbacks.append(DeviceThrottle(info.speed, device, self.loop_tracker, comm.stats))
        if comm.may_have_peers:
            callbacks += [timer, FlushCallback(self.reducer, self.epoch_tracker), self.metric_logger]
        if (launcher_client.is_connected() or comm.size > 1) if main.progress is None else main.progress:
            # Each machine of a pool has someone watching it. A cluster's nodes usually share one log.
            speaks = comm.shown_rank == 0 or (info.pool_port is not None and info.local_rank == 0)
            machines = MachineTable(tuner) if topology.is_pool and comm.shown_rank == 0 else None
            if speaks:
                callbacks.append(
                    ProgressBar(
                        self.epoch_tracker, self.engine, machines, lambda: self.planned_steps, resolved.accumulate
                    )
                )
            callbacks.append(SummaryTable(context, speaks))
        self.has_restarted = info.generation > 0
        self.left_out: results.LeftOut = tuple
        self._add_checkpoint_callbacks(is_joiner)
        self.replica_guard = ReplicaGuard(context, self.reducer, topology.look_alike)
        if comm.may_have_peers:
            # After a pool's snapshot, since a lost machine may be noticed here.
            callbacks.append(self.replica_guard)
        if info.memory is not None:
            memory.cap(device, info.memory, notes)

    def _may_be_elastic(self) -> bool:
        return True

    def _is_batch_per_share(self) -> bool:
        return False

    def _has_equal_shares(self) -> bool:
        return False

    def _adjust_settings(self, settings: Settings) -> Settings:
        """The last word on what this rank asks for."""
        return settings

    def _share_generators(self) -> None:
        randomness.adopt_main_generators(self.comm, self.device, "potluck.Run()'s random state")

    def _add_checkpoint_callbacks(self, is_joiner: bool) -> None:
        main, parts = self.resolved.main, (self.checkpointer, self.context, self.engine)
        if self.info.machine:
            self.elastic = ElasticCallback(
                self.info, *parts, self.reducer, self.states, self.stop_signal, main.checkpoint_dir
            )
            self.loop_tracker.callbacks.append(self.elastic)
        if main.checkpoint_dir is not None:
            self.loop_tracker.callbacks.append(
                CheckpointCallback(
                    *parts, self.states, self.stop_signal, main.checkpoint_dir, main.checkpoint_every, is_joiner
                )
            )

    def _first_strategy(self) -> Strategy:
        if self.device.type != "xla":
            return Strategy(self.comm, self.device, self.notes)
        from potluck.parallel.strategies.xla import XlaStrategy

        if self.resolved.precision == "fp32":
            tpu.use_full_precision(self.notes)
        strategy = XlaStrategy(self.comm, self.device, self.loop_tracker, self.notes)
        # First, so that a checkpoint finds the step computed.
        self.loop_tracker.callbacks.append(strategy)
        return strategy

    def begin_training(self) -> None:
        """At the first backward, and the first after a load."""
        if self.epoch_tracker.must_seek:
            self.epoch_tracker.refuse_restart()
        self.states.forget_loaded()
        self.changes.loaded_gradients = {}
        if self.resolved.main.checkpoint_dir and self.epoch_tracker.epochs is None and not self.loop_tracker.open:
            self.notes.once(
                "checkpoints are taken between a prepared loader's batches and between run.epochs, and this loop uses "
                "neither. Loop over run.steps(n), or call run.save yourself."
            )

    def mean(self, value: Any, count: Any) -> Any:
        before = self.comm.stats.waited
        mean = results.mean(value, self.mean_weights.weight_of(value, count), self.comm, self.left_out)
        if self.comm.size > 1 and self.is_training:
            self._mean_waits.add(self.comm.stats.waited - before)
        return mean

    def gather(self, value: Any, pad: float | None) -> Any:
        tracker = self.loop_tracker

        def attach(own: Tensor, joined: Tensor, rows: slice) -> Tensor:
            tracker.gathered_gradient_at = tracker.moment
            return gathered.attach(own, joined, rows, self.reducer.strategy.data_parallel_group)

        tracker.gathered_at = tracker.moment
        return results.gather(value, tracker.share, self.comm, pad, attach, self.left_out)

    @property
    def is_training(self) -> bool:
        """Inside a training loader's loop, and not in an evaluation within it."""
        return bool(self.loop_tracker.open) and self.loop_tracker.open[-1].has_trained

    def _job(self) -> JobLength:
        loop, epoch_tracker = self.loop_tracker.latest(), self.epoch_tracker
        if self.planned_steps is not None or epoch_tracker.epochs is None or loop is None or loop.length is None:
            return JobLength(self.planned_steps)
        epochs = epoch_tracker.epochs - epoch_tracker.epoch
        return JobLength(math.ceil((epochs * loop.length - loop.start.batches) / self.resolved.accumulate), epochs)
