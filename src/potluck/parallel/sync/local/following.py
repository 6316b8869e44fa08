"""Brings a new machine's weights up to date while the others train.

Rank 0 sends it the agreed weights, a stack at a time, and from then on each merge of the stacks that it has. When it
joins, its weights are compared with rank 0's, and any that differ are sent. So a fault here costs only time.
"""

import contextlib
import math
import queue
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from potluck.distributed.pool.side_line import SideLine
from potluck.hardware.memory import in_cpu_memory
from potluck.parallel.parameters import ParameterRegistry
from potluck.parallel.sync.local import merging
from potluck.parallel.sync.local.budget import Budget
from potluck.parallel.sync.local.merging import Change
from potluck.parallel.sync.local.stacks import TrainedWeight, WeightStack, stacks_of
from potluck.utils import wire
from potluck.utils.errors import PotluckError
from potluck.utils.log import debug
from potluck.utils.transfer_bar import TransferBar
from potluck.utils.units import as_size, as_time

_STACK, _MERGE, _CAUGHT_UP = range(3)
#: For a rank 0 that is alone: how long a round of its changes may take, and how many follow the last whole stack.
_ROUND_SECONDS, _ROUNDS = 5.0, 2
_MOST_RANK, _MOST_CPU_RANK = 128, 32


class Follower:
    """Rank 0's end of one machine's line."""

    def __init__(self, line: SideLine, parameters: Sequence[Tensor]) -> None:
        """`parameters` are in the order that the machine knows them in."""
        self.held: set[int] = set()
        self.is_caught_up = self.is_gone = False
        #: In bytes a second: the most that it may use, and what it has been seen to carry.
        self.limit, self.rate = math.inf, 1e6
        self._line = line
        self._keys = {id(parameter): key for key, parameter in enumerate(parameters)}
        self._outbox: queue.SimpleQueue[tuple[bytes, bool, bool]] = queue.SimpleQueue()
        self._stacks_queued = self._stacks_sent = self._merges = self._queued = self._sent = 0
        self._thread = threading.Thread(target=self._send_all, name="potluck-follower", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return self._outbox.empty()

    def after_merge(
        self, stacks: Sequence[WeightStack], index: int, merged: tuple[Change, float] | None, alone: bool = False
    ) -> None:
        """`merged` is what has just been added to that stack's agreed weights, and its factor."""
        total = sum(stack.agreed.nbytes for stack in stacks)
        if self._queued - self._sent > 2 * total:
            # Its link cannot even carry the merges, so the others must pause for it.
            self.is_gone = True
            self._outbox.put((b"", False, False))
        elif index in self.held and merged is not None:
            self._merges += len(self.held) == len(stacks)
            is_ready = (
                self._merges > alone * _ROUNDS * len(stacks)
                and self.is_idle
                and self._stacks_queued == self._stacks_sent
            )
            self._put([_MERGE, index, *merged], alone)
            if is_ready and not self.is_caught_up:
                self.is_caught_up = True
                self._put([_CAUGHT_UP], False)
        elif self._stacks_queued - self._stacks_sent < 2:
            self.held.add(index)
            self._stacks_queued += 1
            self._put([_STACK, index, stacks[index].layout(self._keys), stacks[index].agreed, total], True)

    def before_regroup(self) -> None:
        """One that has caught up gets the rest. Another starts again, since the stacks are made anew."""
        self.held, self._merges = set(), 0
        if self.is_caught_up and not self.is_gone:
            self._outbox.put((b"", True, False))
            self._thread.join()

    def _put(self, message: list[Any], is_answered: bool) -> None:
        # Whole weights hardly shrink.
        packer = zlib.compressobj(level=int(message[0] != _STACK), memLevel=9, strategy=zlib.Z_RLE)
        raw = packer.compress(wire.encode([is_answered, *message])) + packer.flush()
        self._queued += len(raw)
        self._outbox.put((raw, is_answered, message[0] == _STACK))

    def _send_all(self) -> None:
        with contextlib.closing(self._line), contextlib.suppress(PotluckError):
            while True:
                (raw, is_answered, is_stack), started = self._outbox.get(), time.monotonic()
                self._line.send(raw, lambda: self.limit)
                if is_answered:
                    self._line.receive()
                if not raw:
                    break
                if is_stack:
                    seconds, behind = as_time(time.monotonic() - started), as_size(self._queued - self._sent - len(raw))
                    debug(f"a new machine got {as_size(len(raw))} of weights in {seconds}, and {behind} are queued")
                self._sent, self._stacks_sent = self._sent + len(raw), self._stacks_sent + is_stack
                self.rate = max(self.rate, len(raw) / max(time.monotonic() - started, 1e-3)) if is_stack else self.rate
        self.is_gone = True


class LoneLeader:
    """For a rank 0 that is alone, and so has no agreed weights. It makes some, which trail its own."""

    def __init__(self, registry: ParameterRegistry) -> None:
        trained = [(key, p) for key, p in enumerate(registry.parameters) if p.requires_grad]
        self.stacks = stacks_of([TrainedWeight(p, key in registry.embeddings, False) for key, p in trained])
        self._budget = Budget(self.stacks)
        self._turns = 0

    def take_a_turn(self, followers: Sequence[Follower]) -> None:
        if not all(follower.is_idle for follower in followers):
            return
        index, self._turns = self._turns % len(self.stacks), self._turns + 1
        stack, merged = self.stacks[index], None
        with torch.no_grad(), torch.autocast(stack.agreed.device.type, enabled=False), in_cpu_memory():
            if any(index in follower.held for follower in followers):
                bits = 8 * _ROUND_SECONDS * min(follower.rate for follower in followers)
                most_rank = _MOST_CPU_RANK if stack.agreed.is_cpu else _MOST_RANK
                change = merging.encode(
                    stack.change(), self._budget.codec_for(stack, bits, most_rank, 101 * self._turns)
                )
                stack.agreed.add_(change.decode(stack, 1.0))
                merged = change, 1.0
            else:
                stack.adopt_own_change()
            for follower in followers:
                follower.after_merge(self.stacks, index, merged, alone=True)


def follow(line: SideLine, parameters: Sequence[Tensor], on_caught_up: Callable[[], None], shows: bool) -> None:
    """On the new machine, until rank 0 ends it. The weights are then the agreed ones, as far as they have come."""
    stacks: dict[int, WeightStack] = {}
    with contextlib.ExitStack() as shown, torch.no_grad():
        bar = None
        while raw := line.receive():
            is_answered, kind, *rest = wire.decode(zlib.decompress(raw))
            if is_answered:
                line.send(b"")
            if kind == _STACK:
                index, layout, agreed, total = rest
                bar = bar or shown.enter_context(TransferBar("catching up while the others train", total, shows))
                bar.advance(agreed.nbytes * (index not in stacks))
                # Weights that this machine has yet to make come in the pause. Another model is refused there.
                with contextlib.suppress(IndexError, RuntimeError, TypeError):
                    (stack := WeightStack.from_layout(layout, parameters)).agreed.copy_(agreed)
                    stacks[index] = stack
            elif kind == _MERGE and rest[0] in stacks:
                index, change, factor = rest
                stacks[index].agreed.add_(Change(*change).decode(stacks[index], factor))
            elif kind == _CAUGHT_UP:
                on_caught_up()
        line.send(b"")
        for stack in stacks.values():
            stack.stash()
