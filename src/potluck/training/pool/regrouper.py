"""Lets the members of a pool change under a `Run`, with no restart."""

from typing import Any, NoReturn

from potluck.data.loader_pass import LoaderPass
from potluck.distributed import current_call
from potluck.parallel.strategies.base import Strategy
from potluck.training.pool.pass_members import PassMembers
from potluck.training.runtime import Runtime
from potluck.utils.errors import PotluckError


class Regrouper(PassMembers):
    def __init__(self, runtime: Runtime) -> None:
        self._elastic = elastic = runtime.elastic
        super().__init__(runtime, elastic.updates)
        elastic.can_regroup, elastic.restarts.welcome = self._can_regroup, self._group.describe_start
        runtime.engine.on_incomplete_step = self._on_incomplete_step
        runtime.epoch_tracker.before_epochs = self._catch_up
        runtime.left_out = self._lost_shares.left_out
        self._group.adopt_first_generators()

    def on_epoch_end(self, was_last: bool) -> None:
        if self._comm.is_loading:
            raise PotluckError("this machine's script never reached the loop that the others are in. Run the host's.")

    def _can_regroup(self, loop: LoaderPass) -> bool:
        """After each step. Every rank must give the same answer."""
        runtime = self._runtime
        self._group.on_step_end()
        return (
            type(runtime.reducer.strategy) is Strategy
            # One device holds the whole model, but with another it must be divided.
            and runtime.resolved.main.strategy not in ("shard", "split")
            and runtime.loop_tracker.open == [loop]
            and (loop.length is None or loop.length > runtime.resolved.accumulate)
            and runtime.tuner.has_shares
            and bool(runtime.states.optimizers)
            and not (runtime.engine.has_closure or runtime.states.lacks_scheduler)
            # Such a script may hold on to the number of ranks, or to groups of them.
            and not current_call.script_has_collectives
        )

    def _has_ended_a_step(self) -> bool:
        return self._runtime.engine.is_between_steps

    def _on_incomplete_step(self) -> None:
        if self._runtime.engine.has_closure:
            self._restart()
        self._lost_shares.void_step()
        self._runtime.notes.once(
            "a step that loses a machine is run again. Its first try updates nothing, and run.stepped is False there."
        )

    def _regroup(self, admits: bool) -> None:
        self._group.change(admits, self._state, lambda is_full: self._elastic.take_snapshot(self._generators, is_full))

    def _catch_up(self) -> None:
        if self._group.must_catch_up:
            self._runtime.checkpointer.restore("the host's state", self._group.catch_up(), "joining", at_start=False)

    def _restart(self) -> NoReturn:
        self._elastic.restarts.on_peer_lost()

    def _state(self) -> dict[str, Any]:
        checkpointer = self._runtime.checkpointer
        state = checkpointer.state([self._generators], checkpointer.progress())
        if not self._runtime.reducer.method.global_gradients:
            # Each machine's optimizer has a state of its own.
            for name in [name for name in state if name.startswith("optimizer ")]:
                state[name] = state[name] | {"state": state[name]["state"] | {"state": {}}}
        return state
