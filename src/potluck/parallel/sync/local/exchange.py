"""Takes the stacks through their turns: a member sends a change, the host answers, and all merge the answer.

Ranks need not be at the same step for that, so nothing here waits until a flush. Only the script's thread writes to
the weights, between a backward and its update. Other threads hand it their results as events.
"""

import functools
import queue
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from potluck.distributed.bulk import BulkChannel
from potluck.distributed.communicator import Communicator
from potluck.distributed.work import Work
from potluck.hardware.memory import in_cpu_memory
from potluck.parallel.sync.codec import DeltaCodec
from potluck.parallel.sync.local import merging
from potluck.parallel.sync.local.budget import Budget
from potluck.parallel.sync.local.coding_time import MOST_RANK, CodingTime
from potluck.parallel.sync.local.following import Follower
from potluck.parallel.sync.local.merging import Change, Reply
from potluck.parallel.sync.local.stacks import WeightStack
from potluck.utils import wire
from potluck.utils.errors import PeerLostError, PotluckError, RankLostError

#: The part of the weights for which merged changes may be waiting in memory.
_STAGED = 1 / 8


class DeltaExchange:
    def __init__(self, comm: Communicator, rate: float, followers: list[Follower]) -> None:
        """Nothing else may use `comm`. `rate` is in bytes a second between the host and each member."""
        self.stacks: list[WeightStack] = []
        #: This rank's samples a step, lately.
        self.samples = 0.0
        #: Stacks merged so far.
        self.merges = 0
        self.coding = CodingTime()
        #: On a member, about the longest that recent turns have waited for their answers.
        self.turn_seconds = 0.0
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._inbox: deque[tuple[int, Any]] = deque()
        self.channel = BulkChannel(comm, rate, functools.partial(_deliver, self._inbox, self._events))
        self._comm = comm
        self._followers = followers
        self._worker = ThreadPoolExecutor(1, "potluck-coding")
        self._budget = Budget([])
        self._idle: deque[int] = deque()
        #: On a member, the changes that await an answer. On the host, those that await the other members'.
        self._sent: dict[int, Change] = {}
        self._received: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        self._to_merge: deque[tuple[int, Callable[[], Tensor]]] = deque()
        self._talking: set[int] = set()
        #: The peers that have not been lost.
        self._peers = list(self.channel.peers)
        self._began: dict[int, float] = {}
        self._jobs = self._staged = self._turns = 0
        self._is_open = self._answers = self._is_flushing = False
        self._planned_bits = 0.0
        self._loss: Exception | None = None

    @property
    def bits_a_value(self) -> float:
        """What has been sent so far."""
        return 8 * min(self.channel.sent.values()) / max(self._budget.values, 1)

    @property
    def link_seconds(self) -> float:
        """In which the link carries the greater part of every change."""
        return self._budget.bits_for(MOST_RANK) / 8 / self.channel.rate

    def seconds_for(self, bits_a_value: float) -> float:
        return bits_a_value * self._budget.values / 8 / self.channel.rate

    def add(self, stacks: list[WeightStack]) -> None:
        self._idle.extend(range(len(self.stacks), len(self.stacks) + len(stacks)))
        self.stacks += stacks
        self._budget = Budget(self.stacks)
        self.coding.values = self._budget.values
        for index in list(self._received):
            self._answer_if_complete(index)

    def open(self) -> None:
        if not self._is_open:
            self.channel.open()
            self._is_open, self._answers, self._talking = True, True, set(self.channel.peers)

    def send_next(self, seconds: float) -> bool:
        """On a member: start the turn of the stack that has waited longest. The link has `seconds` for all stacks."""
        if self._comm.rank == 0 or not self._idle:
            return False
        index = self._idle.popleft()
        self._began[index] = time.perf_counter()
        stack, samples, codec = self.stacks[index], self.samples, self._codec_for(index, seconds)

        def send() -> None:
            self._sent[index] = change = merging.encode(stack.change(), codec)
            self.channel.send(wire.encode([index, change, samples, seconds]))

        with self._comm.stats.spent_coding():
            self._run(index, send)
        return True

    def poll(self) -> None:
        """Deal with all that has arrived."""
        while not self._events.empty():
            self._handle(*(self._events.get() for _ in range(self._events.qsize())))

    def stop(self) -> None:
        """Start nothing more. A change that gets no answer was never taken out of the weights, so it is not lost."""
        self._answers = False
        self._wait_until(lambda: not self._jobs and not self._to_merge)
        self.channel.finish()

    def drain(self) -> None:
        """After `stop` on all ranks: merge the answers that are on their way."""
        self._wait_until(lambda: not (self._talking or self._jobs or self._to_merge))
        self._idle.extend(self._sent)
        self._sent.clear()
        self._received.clear()
        self._is_open = False

    def flush(self, seconds: float) -> None:
        """After `drain`, on all ranks: one round of all stacks."""
        self.open()
        self._is_flushing = True
        while self.send_next(seconds):
            pass
        if self._comm.rank == 0:
            self._wait_until(lambda: not self._talking)
            for stack in [] if self._peers else self.stacks:
                stack.adopt_own_change()
        self.stop()
        self.drain()
        self._is_flushing = False

    def _codec_for(self, index: int, seconds: float) -> DeltaCodec:
        # Compression does better or worse than planned, most of all on embeddings.
        sent = 8 * min(self.channel.sent.values())
        thrift = min(max(self._planned_bits / sent, 0.5), 1.5) if self._turns > 2 * len(self.stacks) and sent else 1.0
        stack, most_rank, bits = self.stacks[index], MOST_RANK, 8 * self.channel.rate * seconds * thrift
        if stack.agreed.is_cpu:
            most_rank = self.coding.most_cpu_rank(seconds, self._is_flushing)
            if not self._is_flushing:
                bits = min(bits, self._budget.most_cpu_bits(seconds / (self.coding.step or seconds)))
        codec = self._budget.codec_for(stack, bits, most_rank, 101 * self._turns)
        self._turns, self._planned_bits = self._turns + 1, self._planned_bits + codec.encoded_bits(stack.shape)
        return codec

    def _handle(self, *events: Callable[[], object]) -> None:
        with self._comm.stats.spent_coding(), in_cpu_memory():
            for event in events:
                event()
            while self._inbox:
                self._on_message(*self._inbox.popleft())
            while self._to_merge and self._staged <= _STAGED * self._budget.values:
                self._run(*self._to_merge.popleft(), merges=True)

    def _on_message(self, peer: int, message: Any) -> None:
        if message is None:
            self._talking.discard(peer)
        elif isinstance(message, RankLostError) and self._comm.stats.tolerates_loss:
            self._talking.discard(peer)
            self._peers = [other for other in self._peers if other != peer]
            for index in list(self._received):
                self._answer_if_complete(index)
        elif isinstance(message, PeerLostError) or type(message) in (RuntimeError, torch.distributed.DistNetworkError):
            # The step's own header exchange shows that too, at a moment when the run can be saved.
            self._loss = message
        elif isinstance(message, Exception):
            raise PotluckError(f"rank {peer}'s changes cannot be read ({message}). Run the same Potluck everywhere.")
        elif self._comm.rank == 0:
            self._received[message[0]][peer] = message[1:]
            self._answer_if_complete(message[0])
        else:
            index, change, *factors = message
            self.turn_seconds = max(0.95 * self.turn_seconds, time.perf_counter() - self._began[index])
            stack, reply = self.stacks[index], Reply(Change(*change), *factors)
            self._to_merge.append((index, functools.partial(merging.accept, stack, self._sent.pop(index), reply)))

    def _answer_if_complete(self, index: int) -> None:
        # A member may be ahead, and already train a weight that has just thawed.
        is_complete = self._peers and self._received[index].keys() >= set(self._peers)
        if not self._answers or index >= len(self.stacks) or not is_complete:
            return
        received, followers = self._received.pop(index), self._share_the_link()
        changes, samples, seconds = zip(*(received[peer] for peer in self._peers), strict=True)
        stack, codec, all_values = self.stacks[index], self._codec_for(index, min(seconds)), [self.samples, *samples]

        def answer() -> Tensor:
            reply, update = merging.answer(
                stack, codec, [Change(*change) for change in changes], all_values, bool(followers)
            )
            for follower in followers:
                follower.after_merge(self.stacks, index, (reply.change, reply.factor))
            self.channel.send(wire.encode([index, *reply]))
            return update

        self._to_merge.append((index, answer))

    def _share_the_link(self) -> list[Follower]:
        """Machines that catch up get each merge too, and half of the host's link for the weights."""
        followers, peers = [follower for follower in self._followers if not follower.is_gone], len(self._peers)
        whole = self.channel.rate / self.channel.share * peers
        self.channel.share = peers / (2 * (peers + len(followers))) if followers else 1.0
        for follower in followers:
            follower.limit = whole * (1 - self.channel.share) / len(followers)
        return followers

    def _run(self, index: int, work: Callable[[], Tensor | None], merges: bool = False) -> None:
        """A merge's result is added to the weights."""
        stack = self.stacks[index]
        staged = stack.shape.numel() * merges
        # A thread's result waits for the next step, so it is used only where coding would hold the steps up.
        in_a_thread = stack.suits_a_thread and not self.coding.is_cheap_on_a_cpu

        def timed() -> Tensor | None:
            started = time.perf_counter()
            with torch.no_grad(), torch.autocast(stack.agreed.device.type, enabled=False), in_cpu_memory():
                update = work()
            if not self._is_flushing:
                self.coding.note_coding(index, merges, time.perf_counter() - started, in_a_thread)
            return update

        def finish(result: Callable[[], Tensor | None]) -> None:
            self._jobs, self._staged = self._jobs - 1, self._staged - staged
            if (update := result()) is not None:
                started = time.perf_counter()
                stack.add_to_weights(update)
                if not self._is_flushing:
                    self.coding.note_adding(index, time.perf_counter() - started)
                self._idle.extend([index] if self._comm.rank else [])
                self.merges += 1

        self._jobs, self._staged = self._jobs + 1, self._staged + staged
        if in_a_thread:
            self._worker.submit(timed).add_done_callback(lambda job: self._events.put(lambda: finish(job.result)))
        else:
            finish(timed)

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        def wait() -> None:
            if self._loss is not None:
                raise self._loss
            events.append(self._events.get())

        self._handle()
        while not is_done():
            events: list[Callable[[], object]] = []
            Work(SimpleNamespace(wait=wait), self._comm.stats).wait()
            self._handle(*events)


def _deliver(inbox: deque[tuple[int, Any]], events: "queue.SimpleQueue[Any]", peer: int, message: Any) -> None:
    """No method, so that the channel's threads do not keep a model alive."""
    inbox.append((peer, wire.decode(message) if isinstance(message, bytes) else message))
    events.put(lambda: None)
