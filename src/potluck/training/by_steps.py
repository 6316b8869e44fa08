"""`run.steps`: training for a number of steps, on a loader, on a function's batches, or on no data at all."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from potluck.data import randomness
from potluck.data.loader import PreparedLoader, length_of
from potluck.data.shares import Proportions
from potluck.training.runtime import Runtime
from potluck.utils.errors import PotluckError, SettingError

#: Without data, a pass has this many steps. A resumed run counts through the part that is done.
_STEPS_A_PASS = 100_000
_MOST_IDLE_BATCHES = 10_000


class _Draws(IterableDataset[Any]):
    def __init__(self, draw: Callable[[], Any]) -> None:
        self._draw = draw

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self._draw()


def loader_for(runtime: Runtime, data: Any) -> DataLoader[Any]:
    # With a generator of its own, so that it draws nothing that the plain script does not.
    quiet: dict[str, Any] = {"generator": torch.Generator()}
    if data is None:
        shares = runtime.comm.data_parallel_size
        runtime.tuner.fix_shares()
        context = dataclasses.replace(runtime.context, proportions=Proportions((1.0,) * shares))
        slots: Any = range(_STEPS_A_PASS * runtime.resolved.accumulate * shares)
        return PreparedLoader(DataLoader(slots, shares, collate_fn=len, **quiet), context, 0)
    if not isinstance(data, DataLoader) and not callable(data):
        raise SettingError(
            f"run.steps got a {type(data).__name__}; use a DataLoader, or a function that makes a batch."
        )
    loader = data if isinstance(data, DataLoader) else DataLoader(_Draws(data), None, **quiet)
    prepared: DataLoader[Any] = runtime.preparer.prepare([loader], None, None)[0]
    return prepared


def run_steps(runtime: Runtime, total: int, loader: DataLoader[Any], yields_batches: bool) -> Iterator[Any]:
    engine, tracker = runtime.engine, runtime.loop_tracker
    runtime.planned_steps = total
    steps_a_pass = math.ceil((length_of(loader) or 0) / runtime.resolved.accumulate)
    estimate = math.ceil(total / steps_a_pass) if steps_a_pass else 1
    epochs: Any = runtime.epoch_tracker.run_epochs(estimate, (f"run.steps({total})", lambda: engine.step >= total))
    # The pass that a run resumes in may have nothing left.
    idle_passes = idle_batches = 0
    with contextlib.closing(epochs), contextlib.ExitStack() as at_the_end:
        at_the_end.callback(setattr, runtime, "planned_steps", None)
        for _ in epochs:
            before, batches = tracker.backwards, iter(loader)
            try:
                for batch in batches:
                    backwards = tracker.backwards
                    yield batch if yields_batches else engine.step
                    idle_batches = 0 if tracker.backwards > backwards else idle_batches + 1
                    if engine.step >= total or idle_batches > _MOST_IDLE_BATCHES:
                        break
            finally:
                getattr(batches, "close", lambda: None)()
            idle_passes = 0 if tracker.backwards > before else idle_passes + 1
            if idle_passes > 1 or idle_batches > _MOST_IDLE_BATCHES:
                raise PotluckError("run.steps would never end: its loader is empty, or its loop calls no run.backward.")
    randomness.adopt_main_generators(runtime.comm, runtime.device, "the end of run.steps")
