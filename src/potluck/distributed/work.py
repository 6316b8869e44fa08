"""A collective under way, and what a rank has spent on collectives."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from potluck.distributed import current_call
from potluck.utils.errors import PeerLostError, PoolEndedError, PotluckError, RankLostError


@dataclass
class CommStats:
    """What this rank has spent on collectives."""

    waited: float = 0.0
    sent: int = 0
    #: Header exchanges that were waited for at once.
    exchanges: int = 0
    #: Seconds in shrinking and expanding messages, and in writing checkpoints.
    coding: float = 0.0
    saving: float = 0.0
    #: Called before each one starts, on a device that is slowed on purpose.
    pace: Callable[[], None] | None = None
    #: Called when one fails because a rank is gone, in a pool that goes on without it. It does not return.
    on_peer_lost: Callable[[], None] | None = None
    #: Called when the ranks turn out to be in different calls. It may not return.
    on_mismatch: Callable[[], None] | None = None
    #: Called with the label of an all-gather in which rank 0's message stands in for a lost rank's. It may not return.
    on_stand_in: Callable[[str], None] | None = None
    #: A collective that misses a lost rank ends with stand-ins for its values, and does not fail.
    tolerates_loss: bool = False
    #: For each such collective, the ranks that it missed. `Communicator.agree_on_losses` reads it.
    missed: list[frozenset[int]] = field(default_factory=list)

    def start(self, size: int, call: Callable[..., Any], *arguments: Any) -> Any:
        if self.pace is not None:
            self.pace()
        self.sent += size
        # A pool sends on this thread, and holds it up when the link is full.
        started = time.perf_counter()
        current_call.is_starting = True
        try:
            work = call(*arguments)
        finally:
            current_call.is_starting = False
        self.waited += time.perf_counter() - started
        return work

    @contextlib.contextmanager
    def spent_coding(self) -> Iterator[None]:
        if self.pace is not None:
            self.pace()
        started = time.perf_counter()
        yield
        if self.pace is not None:
            self.pace()
        self.coding += time.perf_counter() - started


class Work:
    """A collective under way."""

    def __init__(self, work: Any, stats: CommStats | None = None, then: Callable[[], object] | None = None) -> None:
        self._stats = stats
        self._work = work
        self._then = then

    def done(self) -> bool:
        return self._work is None or bool(self._work.is_completed())

    def wait(self) -> None:
        work, self._work = self._work, None
        if work is None:
            return
        started = time.perf_counter()
        try:
            _wait_for(work)
        except PoolEndedError as error:
            stats = self._stats
            if stats is None or not (stats.tolerates_loss and isinstance(error, RankLostError)):
                if stats is not None and stats.on_peer_lost is not None:
                    stats.on_peer_lost()
                raise
            stats.missed.append(error.ranks)
        except PotluckError:
            raise
        except RuntimeError as error:
            raise PeerLostError(f"lost contact with another rank: {str(error).splitlines()[0]}") from error
        if self._stats is not None:
            self._stats.waited += time.perf_counter() - started
        if self._then is not None:
            self._then()


def _wait_for(work: Any) -> None:
    current_call.is_waiting = True
    try:
        work.wait()
    finally:
        current_call.is_waiting = False


class GatherWork:
    """Every rank's message, on its way."""

    def __init__(self, work: Work, contents: Callable[[], list[bytes]]) -> None:
        self._work = work
        self._contents = contents

    def wait(self) -> list[bytes]:
        self._work.wait()
        return self._contents()
