"""What a sync method must do, and what it is given.

To add one, subclass `SyncMethod`, and enter the class in `config.sync_methods.SYNC_METHODS`.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from potluck.distributed.communicator import Communicator, HeaderExchange
from potluck.distributed.pool.side_line import SideLine
from potluck.distributed.stop_signal import StopSignal
from potluck.parallel.balancing.probe import LinkSpeed
from potluck.parallel.batchnorm import BatchNormRegistry
from potluck.parallel.parameters import ParameterRegistry

#: By the parameter's key in the `ParameterRegistry`.
Gradients = dict[int, Tensor]


@dataclass(frozen=True)
class SyncContext:
    """The parts of a run that a sync method may use."""

    comm: Communicator
    registry: ParameterRegistry
    norms: BatchNormRegistry
    stop_signal: StopSignal
    #: Collective. It times the link at its first call.
    measure_link: Callable[[], LinkSpeed]
    #: Takes every rank's header of one step. Only a method that `defers_headers` calls it.
    on_headers: Callable[[list[bytes]], None]
    #: The loss is scaled for fp16, so gradients that are not finite are an overflow, which all ranks must see.
    is_scaled: bool = False


class StepInfo(NamedTuple):
    """A backward that ends a step."""

    #: Which backward of its batch this is, from 0. A GAN has two.
    slot: int
    #: What this rank's gradients count for: usually its number of samples.
    weight: float
    #: Whether gradients may leave while backward still runs.
    overlap: bool
    #: This rank's weight, stop signal and timings.
    header: bytes
    #: The all-gather of the headers, under way. None if the method `defers_headers`.
    exchange: HeaderExchange | None


class SyncMethod:
    """Keeps the replicas' weights together. Every rank calls each method, in the same order.

    A step calls `before_backward`, then `on_gradient` for each parameter as its gradient is ready, and then
    `after_backward`. By then the ranks are known to be in the same call, so it may start any collective.
    """

    #: What `--sync` calls it.
    name: ClassVar[str]
    #: The weights come out as on one device, apart from rounding.
    is_exact: ClassVar[bool] = False
    #: `after_backward` returns sums over all ranks. Otherwise they are this rank's own, and the replicas diverge.
    global_gradients: ClassVar[bool] = True
    #: BatchNorm normalises over the global batch, which costs a round trip for each layer.
    global_batch_norm: ClassVar[bool] = False
    #: No step waits for the other ranks: the method sends the headers itself, and passes them on some steps later.
    defers_headers: ClassVar[bool] = False

    def __init__(self, context: SyncContext) -> None:
        self.context = context
        #: The replicas' weights differ, until `flush`.
        self.has_diverged = False

    @classmethod
    def bytes_per_step(cls, registry: ParameterRegistry) -> int:
        """The size of a rank's message, which `--sync auto` compares. By default, that of the dense gradients."""
        return sum(
            p.nbytes for key, p in enumerate(registry.parameters) if p.requires_grad and key not in registry.sparse
        )

    @classmethod
    def device_bytes(cls, trained: Sequence[Tensor], embeddings: Collection[int], ranks: int) -> int:
        """The memory that it keeps on each device, for `plan` and `--strategy auto`. `embeddings` are positions."""
        return 0

    @property
    def lead(self) -> int:
        """The most steps by which one rank may be ahead of another."""
        return 0

    @property
    def steps_per_exchange(self) -> int:
        """How many steps' small messages should travel together. It is the same on all ranks."""
        return 1

    def before_backward(self, step: StepInfo) -> None:
        pass

    def on_gradient(self, key: int) -> None:
        pass

    def after_backward(self, step: StepInfo) -> Gradients:
        """Take this rank's gradients out of `p.grad`, and return those that the optimizer should use.

        Each rank's loss is weighted already, so global gradients are a plain sum over the ranks.
        """
        raise NotImplementedError

    def add_follower(self, line: SideLine, parameters: Sequence[Tensor]) -> None:
        """On rank 0: a machine will join the pool. A method may send it weights meanwhile; see `following.follow`."""
        line.send(b"")
        line.close()

    def serve_followers(self) -> None:
        """On rank 0, between steps."""

    def before_regroup(self) -> None:
        """A pool's members are about to change. The weights have been flushed."""

    def take_over(self, earlier: "SyncMethod") -> None:
        """A pool's members have changed. `earlier` is the old group's method, which has been flushed."""

    def recover(self) -> bool:
        """This rank's loss was not finite. Undo what that did to it, and say whether to drop its gradients."""
        return False

    def on_batch_end(self, done: int, length: int) -> None:
        """A training loader of known length has done that many batches. A `flush` follows its last one."""

    def flush(self, label: str, complete: bool) -> None:
        """Make the weights equal on all ranks. A method with global gradients has nothing to do.

        Args:
            label: names the caller in the error that ranks get if they are in different calls.
            complete: also merge updates that have not been sent yet, as a checkpoint needs.
                Otherwise they may be set aside until training goes on.
        """
