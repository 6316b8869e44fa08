"""Builds the parts of a run and joins them up."""

import math
from collections.abc import Mapping
from typing import Any

from potluck.config.process_info import Place, find_place
from potluck.config.settings import Settings, resolve
from potluck.data import randomness, results
from potluck.data.epoch_tracker import Course
from potluck.data.loader import Table
from potluck.data.loop_tracker import Cursor
from potluck.data.micro import MicroBatches
from potluck.data.shares import Proportions
from potluck.data.throttle import Pace
from potluck.distributed import launcher_client
from potluck.distributed.process_group import connect
from potluck.distributed.stop_signal import Halt
from potluck.hardware import memory
from potluck.hardware.autocast import Autocast
from potluck.hardware.devices import claim_device
from potluck.hardware.headroom import Headroom
from potluck.parallel.balancing.forecast import Job
from potluck.parallel.balancing.timing import Stopwatch
from potluck.parallel.balancing.topology import call_the_roll
from potluck.parallel.balancing.tuner import Steering
from potluck.parallel.flush_callback import Reunion
from potluck.parallel.reducer import Replicas
from potluck.parallel.resolved_settings import agree_on_terms
from potluck.parallel.strategies.base import Layout
from potluck.training.checkpoint.broadcaster import Delivery
from potluck.training.checkpoint.callback import Keeper
from potluck.training.checkpoint.checkpointer import Archive
from potluck.training.checkpoint.elastic import Rescuer
from potluck.training.checkpoint.state_registry import Belongings
from potluck.training.preparation import Preparer
from potluck.training.report.machines import MachineTable
from potluck.training.report.metric_logger import Logbook
from potluck.training.report.progress import ProgressBar
from potluck.training.report.summary import Summary
from potluck.training.report.trackers import open_tracker
from potluck.training.report.waits import MeanWaits
from potluck.training.step import Stepper
from potluck.training.strategy_selector import Arranger
from potluck.utils.errors import Notes, advise_on_uncaught_errors

_CHECKPOINTS_KEPT = 3


class Assembly:
    def __init__(self, asked: Mapping[str, Any], imposed: Mapping[str, Any], place: Place | None = None) -> None:
        """`imposed` settings overrule all others, without a word."""
        launcher_client.tell(launcher_client.RUNNING)
        advise_on_uncaught_errors()
        self.place = place = place or find_place()
        self.notes = notes = Notes(speaks=place.local_rank == 0)
        settings, overruled = resolve(place.command_line, asked)
        settings = self._settle(Settings(**{**vars(settings), **imposed}))
        for note in overruled:
            notes.once(note)
        self.device = device = claim_device(place, notes)
        self.group = group = connect(place, device, notes)
        self.terms = terms = agree_on_terms(settings, place, device, group, notes)
        randomness.adopt_main_generator(group, "potluck.Run()'s random state")

        is_guest = bool(place.machine) and place.rank != place.local_rank
        self.halt = halt = Halt()
        self.cursor, main = Cursor(), terms.main
        self.course = Course(self.cursor, group, device, notes)
        headroom = Headroom(device, place.memory, place.local_size if place.virtual or device.type == "cpu" else 1)
        self.roster = roster = call_the_roll(place, device, headroom, group)
        proportions = Proportions(roster.first_shares)
        stopwatch = Stopwatch(self.cursor, group.usage, device, headroom, roster.follows_speed or group.direct is None)
        steering = Steering(group, roster, stopwatch, proportions, terms.sync, notes)
        steering.job = self._job
        #: The steps that are left, if a library's loop has said so.
        self.planned_steps: int | None = None
        self.micro_batches = pieces = MicroBatches(main.micro_batches or 1)
        layout = self._first_layout()
        self.table = table = Table(
            group, device, proportions, self.cursor, self.course, notes, terms.accumulate > 1, pieces, layout.feed
        )
        self.autocast = Autocast(device, terms.precision)
        self.replicas = Replicas(layout, steering, self.cursor, notes, halt)
        arranger = Arranger(table, terms, roster, steering, self.replicas)
        self.stepper = Stepper(
            self.replicas,
            self.cursor,
            notes,
            accumulate=terms.accumulate,
            scaled=terms.scaled,
            in_pieces=pieces.count > 1,
        )
        delivery = Delivery(
            group, roster.is_pool, lambda: arranger.may_divide, shows=is_guest and place.local_rank == 0
        )
        self.belongings = Belongings(notes, delivery, self.replicas, main)
        self.preparer = Preparer(
            table,
            self.replicas,
            self.stepper,
            self.autocast,
            self.belongings,
            arranger,
            terms,
            spans_machines=place.spans_machines,
            global_mean=lambda loss: self.mean(loss, self.stepper.last_count),
        )
        self.archive = Archive(
            table,
            self.stepper,
            self.replicas,
            self.belongings,
            main.checkpoint_keep or _CHECKPOINTS_KEPT,
            delivery,
        )
        targets = ["stdout"] if main.log_to is None else main.log_to
        self.trackers = [open_tracker(target) for target in targets] if group.rank == 0 else []
        self.logbook = Logbook(self.trackers, group, notes, lambda: self.replicas.steps_a_meeting)
        self._mean_waits = MeanWaits(notes)

        watchers = self.cursor.watchers
        watchers.append(self.course)
        if place.speed < 1:
            watchers.append(Pace(place.speed, device, self.cursor, group.usage))
        if group.size > 1:
            watchers += [stopwatch, Reunion(self.replicas, self.course), self.logbook]
        if (launcher_client.is_held() or group.size > 1) if main.progress is None else main.progress:
            # Each machine of a pool has someone watching it. A cluster's nodes usually share one log.
            speaks = group.rank == 0 or (place.pool_port is not None and place.local_rank == 0)
            machines = MachineTable(roster, steering) if roster.is_pool and group.rank == 0 else None
            watchers += [ProgressBar(self.course, self.stepper, machines)] * speaks + [Summary(table, speaks)]
        self.has_regrouped = place.generation > 0
        self._guard_the_work(is_guest)
        if place.memory is not None:
            memory.cap(device, place.memory, notes)

    def _settle(self, settings: Settings) -> Settings:
        """The last word on what this rank asks for."""
        return settings

    def _guard_the_work(self, is_guest: bool) -> None:
        main, parts = self.terms.main, (self.archive, self.table, self.stepper)
        if self.place.machine:
            rescuer = Rescuer(self.place, *parts, self.replicas, self.belongings, self.halt, main.checkpoint_dir)
            self.cursor.watchers.append(rescuer)
        if main.checkpoint_dir is not None:
            self.cursor.watchers.append(Keeper(*parts, self.halt, main.checkpoint_dir, main.checkpoint_every, is_guest))

    def _first_layout(self) -> Layout:
        if self.device.type != "xla":
            return Layout(self.group, self.device)
        from potluck.parallel.strategies.xla import Xla

        # First, so that a checkpoint finds the step computed.
        self.cursor.watchers.append(layout := Xla(self.group, self.device, self.cursor, self.notes))
        return layout

    def begin_training(self) -> None:
        """At the first backward, and the first after a load."""
        if self.course.must_seek:
            self.course.refuse_restart()
        self.belongings.forget_loaded()
        if self.terms.main.checkpoint_dir and self.course.epochs is None and not self.cursor.open:
            self.notes.once(
                "checkpoints are taken between a prepared loader's batches and between run.epochs, and this loop uses "
                "neither. Call run.save yourself."
            )

    def mean(self, value: Any, count: Any) -> Any:
        before = self.group.usage.waited
        mean = results.mean(value, results.weight_of(self.cursor.share, count), self.group)
        if self.group.size > 1 and self.is_training:
            self._mean_waits.add(self.group.usage.waited - before)
        return mean

    @property
    def is_training(self) -> bool:
        """Inside a training loader's loop, and not in an evaluation within it."""
        return bool(self.cursor.open) and self.cursor.open[-1].has_trained

    def _job(self) -> Job:
        loop, course = self.cursor.latest(), self.course
        if course.epochs is None or loop is None or loop.length is None:
            return Job(self.planned_steps)
        epochs = course.epochs - course.epoch
        return Job(math.ceil((epochs * loop.length - loop.start.batches) / self.terms.accumulate), epochs)
