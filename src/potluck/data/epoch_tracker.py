"""Where the run stands in its data: the epoch, the passes made in it, and the batch within each open pass."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from potluck.data import randomness
from potluck.data.callback import Callback
from potluck.data.loader_pass import LoaderPass, LoaderPosition
from potluck.data.loop_tracker import LoopTracker
from potluck.distributed.communicator import Communicator
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes

#: A name for the call, and whether it is done.
Until = tuple[str, Callable[[], bool]]


class Stateful(Protocol):
    def capture(self) -> dict[str, Any]: ...
    def restore(self, state: dict[str, Any]) -> None: ...


class Changes(Protocol):
    """What the script has changed since training began, which a resumed run must change too."""

    def begin(self) -> None: ...
    def capture(self) -> dict[str, Any]: ...
    def restore(self, changes: dict[str, Any], is_final: bool) -> None: ...


class EpochTracker(Callback):
    """Drives `run.epochs`, and saves and restores the position in the data."""

    def __init__(self, loop_tracker: LoopTracker, comm: Communicator, device: torch.device, notes: Notes) -> None:
        self.epoch = 0
        #: Set inside `run.epochs`.
        self.epochs: int | None = None
        #: A checkpoint left the run part of the way through its data, and `run.epochs` has yet to take it there.
        self.must_seek = False
        self.changes: Changes | None = None
        #: Called as `run.epochs` begins. A pool's latecomer gets its state there.
        self.before_epochs: Callable[[], None] = lambda: None
        self._changes_at_epoch_start: dict[str, Any] | None = None
        self._changes_awaited: dict[str, Any] | None = None
        self._loop_tracker = loop_tracker
        self._comm = comm
        self._device = device
        self._notes = notes
        self._loaders: weakref.WeakValueDictionary[str, Stateful] = weakref.WeakValueDictionary()
        #: How many loaders have a name of each kind. The kinds are part of the checkpoint format.
        self._named = {"loader": 0, "epoch's loader": 0}
        self._at_epoch_start: dict[str, Any] | None = None
        #: This epoch's training passes that have closed.
        self._closed: list[LoaderPass] = []
        #: How many training passes the last epoch had, and whether the script cut the last one short.
        self._usual_passes = (1, False)
        #: Training passes finished by a script that counts its own epochs.
        self._uncounted = 0
        self._stage = -1
        self._positions_taken = 0
        self._sought: dict[str, Any] | None = None
        self._awaited: dict[str, deque[dict[str, Any] | None]] = {}
        self._random: list[Any] = []

    def register(self, loader: Stateful) -> str:
        """The name under which a loader is saved. One that is made anew each epoch gets the same name each time."""
        kind = "loader" if self.epochs is None else "epoch's loader"
        name = f"{kind} {self._named[kind]}"
        self._named[kind] += 1
        if kind == "loader":
            self._loaders[name] = loader
        return name

    def run_epochs(self, count: int, until: Until | None = None) -> Iterator[int]:
        """A script may call it several times, as for a frozen and a thawed stage. Each stage counts from 0.

        With `until`, `count` is only an estimate, and the last epoch may end in the middle of a pass.
        """
        self.before_epochs()
        sought, before = self._sought, (self._stage, self.epoch, self._awaited, self.must_seek)
        call, is_done = until or (f"run.epochs({count})", lambda: self.epoch >= count)
        self._stage += 1
        if self.changes is not None:
            self.changes.begin()
        was_done = sought is not None and (self._stage < sought["stage"] or is_done())
        if sought is not None and was_done:
            self._notes.once(f"the checkpoint has done all of {call}, so that loop has nothing left.")
            if self._stage < sought["stage"]:
                return
        self._sought, self.must_seek, self._closed = None, False, []
        if sought is None:
            self.epoch, self._usual_passes, self._awaited = 0, (1, False), {}
        else:
            self._restore(sought, repeats_epoch=not was_done)
        self.epochs, finished, work = count, False, self._work()
        try:
            while not is_done():
                self._begin_epoch()
                yield self.epoch
                is_idle = self._work() == work
                if until is None or not is_done():
                    self._end_epoch(is_idle)
                for callback in [] if is_idle else self._loop_tracker.callbacks:
                    callback.on_epoch_end(was_last=is_done())
            finished = True
        finally:
            self.epochs = None
            # Nothing was trained, as in `list(run.epochs(n))`, so the run stands where it stood.
            if self._work() == work and not was_done:
                self._sought, (self._stage, self.epoch, self._awaited, self.must_seek) = sought, before
            for callback in [] if self._loop_tracker.is_finalizing() else self._loop_tracker.callbacks:
                callback.on_train_end(finished)

    def _begin_epoch(self) -> None:
        self._named["epoch's loader"], self.epochs = 0, max(self.epochs or 0, self.epoch + 1)
        self._at_epoch_start = randomness.capture_rank(self._device)
        self._changes_at_epoch_start = self.changes.capture() if self.changes else None

    def _work(self) -> int:
        return self._loop_tracker.backwards + self._positions_taken

    def on_pass_start(self, loop: LoaderPass) -> None:
        if self.epochs is None and any(earlier.name == loop.name for earlier in self._closed):
            self._uncounted, self._closed = self._uncounted + 1, []

    def on_pass_end(self, loop: LoaderPass) -> None:
        if loop.has_trained and not any(outer.yielded_at <= loop.opened_at for outer in self._loop_tracker.open):
            self._closed.append(loop)
            if self.epochs is None and loop.is_finished:
                self._uncounted += 1
                self._closed = []

    def position(self, random: list[Any]) -> dict[str, Any]:
        """`random` holds each rank's generators."""
        closed = self._closed
        # A batch whose loop has only begun counts too, since its shuffle has drawn from the generators.
        live = [loop for loop in self._loop_tracker.open if loop.has_trained or (loop.may_train and loop.batches == 1)]
        cut = self._cut_short()
        if not live and not self._usual_passes[1]:
            closed, live = [loop for loop in closed if loop not in cut], cut
        # What follows an epoch's last training pass is taken as done: people save at the end of the body.
        is_over = not live and not any(self._awaited.values()) and len(closed) >= self._usual_passes[0]
        passes: dict[str, list[dict[str, Any] | None]] = {}
        for loop in [] if is_over else closed + live:
            passes.setdefault(loop.name, []).append(self._mark(loop, live) if loop in live else None)
        for name, marks in self._awaited.items():
            passes.setdefault(name, []).extend(marks)
        passes = {name: marks for name, marks in passes.items() if marks}
        at_start = dict(self._at_epoch_start or {}) if passes else {}
        return {
            "stage": max(self._stage, 0) if self._sought is None else self._sought["stage"],
            "epoch": self.epoch + (self._uncounted if self._stage < 0 else 0) + is_over,
            "passes": passes,
            "habit": (len(closed), bool(cut)) if is_over else self._usual_passes,
            "loaders": {name: loader.capture() for name, loader in self._loaders.items()},
            "random": random,
            "random_at_epoch_start": at_start.pop("global", None),
            "device_at_epoch_start": at_start,
            "changes": self._changes_awaited or (self.changes and self.changes.capture()),
            "changes_at_epoch_start": self._changes_at_epoch_start if passes else None,
        }

    def seek(self, position: dict[str, Any], at_once: bool) -> None:
        """Go to a saved position: when `run.epochs` begins, and with `at_once` now as well."""
        if self.epochs is not None:
            self._notes.once("run.load inside run.epochs leaves the epoch count and the place in the data as they are.")
            return
        self.epoch, self._uncounted, self._closed = position["epoch"], 0, []
        self._stage, self._usual_passes = -1, position["habit"]
        self._awaited = {name: deque(marks) for name, marks in position["passes"].items()}
        self._sought, self._random = position, position["random"]
        self.must_seek = bool(self.epoch or self._awaited or position["stage"])
        if at_once:
            self._restore(position, repeats_epoch=True)

    def refuse_restart(self) -> None:
        raise PotluckError(
            f"this run resumes in epoch {self.epoch}, but its loop would start from the beginning. Write "
            "`for epoch in run.epochs(n)` in place of `range(n)`, or loop over run.steps(n, loader). To start anew "
            "from saved weights, load run.state_dict(model) instead of a checkpoint."
        )

    def awaits(self, name: str) -> bool:
        """Whether a loader's next pass is one that the checkpoint had begun."""
        return bool(self._awaited.get(name)) and self.epochs is not None and torch.is_grad_enabled()

    def take_position(self, name: str) -> LoaderPosition | None:
        """Where to go on; None if that pass was complete."""
        mark = self._awaited[name].popleft()
        self._positions_taken += 1
        if mark is not None or not any(self._awaited.values()):
            self._restore_awaited_changes()
        if mark is not None:
            return LoaderPosition.from_dict(mark)
        self._closed.append(
            LoaderPass(name, LoaderPosition({}, []), 0, 0, has_trained=True, is_open=False, is_finished=True)
        )
        return None

    def put_back(self, name: str, start: LoaderPosition) -> None:
        self._awaited.setdefault(name, deque()).appendleft(start.as_dict())

    def restore_random(self, in_pass: bool) -> None:
        randomness.restore_ranks(self._random, self._comm, self._device, in_pass)

    def _restore(self, position: dict[str, Any], repeats_epoch: bool) -> None:
        for name, state in position["loaders"].items():
            if name in self._loaders:
                self._loaders[name].restore(state)
        self.restore_random(in_pass=False)
        self._changes_awaited = position.get("changes")
        if not repeats_epoch or position["random_at_epoch_start"] is None:
            return self._restore_awaited_changes()
        # The epoch's body starts again, and may draw a subset or add a parameter group before its loop.
        randomness.set_states(position["random_at_epoch_start"])
        if self.changes is not None and position.get("changes_at_epoch_start"):
            self.changes.restore(position["changes_at_epoch_start"], is_final=False)
        if position.get("device_at_epoch_start"):
            randomness.restore_device(position["device_at_epoch_start"], self._device)

    def _restore_awaited_changes(self) -> None:
        changes, self._changes_awaited = self._changes_awaited, None
        if self.changes is not None and changes is not None:
            self.changes.restore(changes, is_final=True)

    def _end_epoch(self, is_idle: bool) -> None:
        if any(self._awaited.values()) and not is_idle:
            self._notes.once(
                f"epoch {self.epoch} was not resumed at its batch: the loaders differ from the checkpoint's. "
                "Prepare the same loaders in the same order."
            )
        self._usual_passes = (max(1, len(self._closed)), bool(self._cut_short()))
        self.epoch, self._closed, self._awaited = self.epoch + 1, [], {}

    def _cut_short(self) -> list[LoaderPass]:
        """The passes that the script broke out of last. `zip` leaves one open, but only as another finishes."""
        last = self._closed[-1:]
        side_by_side = [loop for loop in self._closed if last and loop.yielded_at > last[0].opened_at]
        return [] if any(loop.is_finished for loop in side_by_side) else side_by_side

    def _mark(self, loop: LoaderPass, live: list[LoaderPass]) -> dict[str, Any]:
        assert loop.share is not None
        holds_inner_loop = any(other.opened_at >= loop.yielded_at for other in live)
        again = not loop.batch_is_spent or holds_inner_loop
        done = {"batches": loop.batches - again, "samples": loop.samples - again * loop.share.total}
        return loop.start.as_dict() | done
