"""Takes a run from one of a pool's groups to the next, while every script goes on with its own variables.

A newcomer runs its script alone up to the training loop, and under local sync fetches the weights there meanwhile.
Then all pause. It gets the state as if from a checkpoint, and takes part once it has reached the others' batch.
"""

import base64
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from potluck.data import prepare, randomness
from potluck.distributed import p2p, process_group, regroup
from potluck.distributed.communicator import Communicator
from potluck.distributed.pool.side_line import SideLine
from potluck.hardware.memory import in_cpu_memory
from potluck.parallel.balancing.topology import gather_topology
from potluck.parallel.sync.local import following
from potluck.training.pool import handover
from potluck.training.runtime import Runtime
from potluck.utils import wire
from potluck.utils.errors import RankMismatchError
from potluck.utils.log import debug, say

_LABEL = "a change of members"


class GroupChange:
    def __init__(self, runtime: Runtime, restart: Callable[[], NoReturn]) -> None:
        """`restart` saves on rank 0, and has the whole pool start its scripts again."""
        #: How many times the ranks have changed.
        self.count = 0
        #: A library's model, which a newcomer has before it is prepared.
        self.model: nn.Module | None = None
        self._runtime = runtime
        self._comm = comm = runtime.comm
        self._restart = restart
        self._welcome = runtime.info.welcome
        self._first_size = comm.size
        self._prepared: list[tuple[str, Any]] = []
        comm.prepared = self._prepared
        #: What has been prepared since the first step, such as each epoch's loader.
        self._prepared_later: deque[tuple[str, Any]] = deque(maxlen=4)
        #: On a newcomer: what rank 0 has prepared; and its group, until it enters that.
        self._hosts_prepared: Any = []
        self._group: Any = None

    def adopt_first_generators(self) -> None:
        """On a newcomer: those with which the host left `Run()`, so that an unseeded split comes out the same."""
        if self._welcome is not None:
            randomness.restore_torch(wire.decode(base64.b64decode(self._welcome["generators"])), self._runtime.device)

    def describe_start(self) -> dict[str, Any]:
        """On rank 0: what a newcomer needs to load its script."""
        resolved = self._runtime.resolved
        settings = dataclasses.asdict(dataclasses.replace(resolved.main, strategy=None, replicas=None))
        generators = base64.b64encode(wire.encode(self._runtime.checkpointer.generators_at_start)).decode()
        start = {"settings": settings, "mixed": resolved.mixed, "scaled": resolved.scaled}
        return start | {"world_size": self._first_size, "generators": generators}

    def on_step_end(self) -> None:
        """Rank 0 serves the machines that are loading."""
        if self._comm.is_loading:
            return
        self._comm.prepared, method = self._prepared_later, self._runtime.reducer.method
        if self._comm.rank == 0:
            for line in regroup.new_side_lines():
                line.send(wire.encode(self._prepared))
                method.add_follower(line, self._parameters())
            method.serve_followers()

    def change(self, admits: bool, state: Callable[[], Any], before: Callable[[bool], None] = lambda _: None) -> int:
        """Collective, between two steps. Gives the number of newcomers, who get rank 0's `state`.

        `before` is called where a restart may follow: first with False, and with True if there are newcomers.
        """
        runtime = self._runtime
        runtime.reducer.flush(_LABEL, complete=False)
        runtime.metric_logger.flush()
        runtime.reducer.method.before_regroup()
        before(False)
        regroup.report_ready(admits)
        comm = self._next_group()
        newcomers = self._call_the_roll(comm)
        if newcomers and comm.rank == 0:
            before(True)
            with in_cpu_memory():
                later = [(kind, prepare.shortened(it) if kind == "loader" else it) for kind, it in self._prepared_later]
                handover.give(comm, newcomers, self._weights(), lambda: [state(), later])
        elif newcomers:
            handover.stand_by(comm)
        self._settle(comm.cpu_group, has_newcomers=bool(newcomers))
        return len(newcomers)

    @property
    def must_catch_up(self) -> bool:
        return self._comm.is_loading and self._group is None

    @property
    def must_enter(self) -> bool:
        return self._group is not None

    def catch_up(self) -> Any:
        """On a newcomer. It gets rank 0's weights, and returns rank 0's state. The others pause until `enter`."""
        runtime, welcome = self._runtime, self._welcome
        assert welcome is not None
        report_ready = functools.cache(lambda: regroup.report_ready(admits_newcomers=False))
        line = SideLine(runtime.info.pool_port, runtime.info.pool_token, runtime.info.rank, [0])
        # The others would have to scale their losses too.
        needs_restart, shows = runtime.resolved.scaled and not welcome["scaled"], runtime.info.local_rank == 0
        with in_cpu_memory():
            self._hosts_prepared = wire.decode(line.receive())
            try:
                handover.compare(self._hosts_prepared, self._prepared, runtime.info.rank, runtime.notes)
            except RankMismatchError:
                if welcome["world_size"] > 1:
                    raise
                # The script may go by the number of ranks, which a lone host's 1 could not be for it.
                needs_restart = True
            if not needs_restart:
                following.follow(line, self._parameters(), report_ready, shows)
            checksums = handover.checksums_of(weights := self._weights())
            report_ready()
            self._comm.stats.tolerates_loss = True
            comm = self._next_group()
            self._call_the_roll(comm)
            if needs_restart:
                self._restart()
            state, later = handover.take(comm, weights, checksums, shows)
        self._hosts_prepared += later
        self._group = comm.cpu_group
        return state

    def enter(self) -> None:
        if self._group is not None:
            handover.compare(self._hosts_prepared, self._prepared, self._runtime.info.rank, self._runtime.notes)
            group, self._group, self._comm.provisional = self._group, None, None
            self._settle(group, has_newcomers=True, is_new=True)

    def _next_group(self) -> Communicator:
        """Not yet the run's own communicator, which changes only when all ranks are in the loop."""
        runtime = self._runtime
        if (info := regroup.await_place(runtime.info)) is None:
            self._restart()
        runtime.info = info
        comm = Communicator(process_group.join_group(info, runtime.notes))
        comm.stats = self._comm.stats
        return comm

    def _call_the_roll(self, comm: Communicator) -> list[int]:
        """Gives the newcomers' ranks."""
        reports = comm.all_gather_json(_LABEL, [self._comm.is_loading, self._welcome is not None])
        self._runtime.replica_guard.latecomers = frozenset(rank for rank, (_, is_late) in enumerate(reports) if is_late)
        return [rank for rank, (is_new, _) in enumerate(reports) if is_new]

    def _settle(self, group: Any, has_newcomers: bool, is_new: bool = False) -> None:
        runtime, comm, callbacks = self._runtime, self._comm, self._runtime.loop_tracker.callbacks
        comm.set_group(group)
        self.count += 1
        runtime.topology = gather_topology(runtime.info, runtime.device, runtime.headroom, comm)
        states = {type(callback).__name__: callback.shared_state() for callback in callbacks if comm.rank == 0}
        method, states = wire.decode(p2p.broadcast_bytes(comm, wire.encode([runtime.tuner.method, states]), 0))
        runtime.tuner.regroup(runtime.topology, method, has_newcomers)
        runtime.reducer.regroup()
        for callback in callbacks:
            callback.on_regroup(states.get(type(callback).__name__))
        comm.stats.on_mismatch = self._on_mismatch if runtime.replica_guard.latecomers else None
        runtime.stop_signal.restart_asked = runtime.stop_signal.restart_agreed = False
        debug(f"is in a new group of {comm.size}")
        if (comm.rank == 0 or (is_new and runtime.info.local_rank == 0)) and not comm.lost:
            machines = len(runtime.topology.machines)
            say(f"{machines} machine(s), with {comm.size} device(s), go on from step {runtime.engine.step}.")

    def _on_mismatch(self) -> NoReturn:
        if self._comm.rank == 0:
            say(
                "a machine that joined late makes other calls than the host, so all start again. To spare that, decide "
                "by run.step, and keep values such as the best score in a prepared object with a state_dict."
            )
        self._restart()

    def _parameters(self) -> Sequence[Tensor]:
        first: list[Tensor] = [] if self.model is None else list(self.model.parameters())
        return list({id(p): p for p in (*first, *self._runtime.reducer.registry.parameters)}.values())

    def _weights(self) -> list[Tensor]:
        """More than a checkpoint holds, as `prepare` copies more."""
        models = dict.fromkeys([self.model, *self._runtime.micro_batches.models])
        buffers = {id(buffer): buffer for model in models if model is not None for buffer in model.buffers()}
        return [tensor for tensor in (*self._parameters(), *buffers.values()) if tensor.layout == torch.strided]
