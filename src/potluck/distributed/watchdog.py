"""Says who is being waited for, and where it is. It ends the run only if the ranks are deadlocked.

A rank posts its status when it has started no collective for a second, so a healthy run sends nothing.
"""

import json
import os
import sys
import threading
import time
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from potluck.distributed import current_call, launcher_client
from potluck.distributed.communicator import describe_mismatch
from potluck.utils.compat import torch_compat
from potluck.utils.log import Notes, say
from potluck.utils.main_stack import main_stack
from potluck.utils.units import name_ranks
from potluck.utils.user_frames import is_users_file

END = "the end of the script"
_TICK_SECONDS = 0.4
_STALL_SECONDS = 1.0
_SLOW_SECONDS = 10.0
#: How often rank 0 tells its launcher whom it waits for. A pool's host drops a machine that hangs.
_WORD_SECONDS = 2.0
#: What the other ranks posted may be out of date, so it must be seen this many times running.
_SIGHTINGS = 3
_C10D = dist.distributed_c10d.__file__ if dist.is_available() else ""


class StatusStore(Protocol):
    def post(self, notice: bytes) -> None: ...
    def notice_of(self, rank: int) -> bytes | None: ...
    def is_lost(self, rank: int) -> bool: ...
    def is_receiving(self) -> bool:
        """Data is arriving, and a notice may be queued behind it."""


class C10dStatusStore:
    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self._rank = rank

    def post(self, notice: bytes) -> None:
        self._store.set(f"potluck/status/{self._rank}", notice)

    def notice_of(self, rank: int) -> bytes | None:
        key = f"potluck/status/{rank}"
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def is_lost(self, rank: int) -> bool:
        return False

    def is_receiving(self) -> bool:
        return False


class RankStatus(NamedTuple):
    #: How many collectives this rank has started.
    started: int
    #: The call that it waits in, if any.
    call: str | None
    #: That call's name if it is one of torch's own on all ranks; "potluck"; or None if it cannot be compared.
    kind: str | None
    line: str


class Watchdog:
    def __init__(self, status_store: StatusStore, rank: int, size: int, notes: Notes) -> None:
        self._status_store = status_store
        self._rank = rank
        self._size = size
        self._stop = threading.Event()
        self._next_word = 0.0
        self._next_report: dict[tuple[str, tuple[int, ...]], float] = {}
        self._thread = threading.Thread(target=self._watch_quietly, name="potluck-watchdog", daemon=True)
        try:
            torch_compat.collectives_started()
            torch_compat.ranks_of_each_group()
        except (AttributeError, TypeError, RuntimeError):
            notes.once(
                f"Potluck cannot follow the collectives of torch {torch.__version__}, so if the run hangs it will not "
                "say where. Training is not affected. A newer Potluck may mend that."
            )
        else:
            self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(1)

    def _watch_quietly(self) -> None:
        try:
            self._watch()
        except (RuntimeError, AttributeError, ValueError):
            # The group or its store is gone. The main thread reports that, if it is a fault.
            return

    def _watch(self) -> None:
        posted: RankStatus | None = None
        seen: tuple[Any, int] = (None, 0)
        started, since, waiting_since = -1, 0.0, 0.0
        while not self._stop.wait(_TICK_SECONDS):
            count, now = torch_compat.collectives_started(), time.monotonic()
            if count != started:
                started, since, waiting_since = count, now, now
            mine = _status_at(started) if now - since >= _STALL_SECONDS else None
            if mine != posted:
                self._status_store.post(json.dumps(posted := mine).encode())
            if mine is None or mine.call is None:
                waiting_since = since if mine is None else now
                continue
            statuses = [mine if rank == self._rank else self._status_of(rank) for rank in range(self._size)]
            picture = [status and status[:3] for status in statuses]
            seen = picture, seen[1] + 1 if picture == seen[0] else 1
            if seen[1] >= _SIGHTINGS:
                self._judge(statuses, mine, now - waiting_since)

    def _status_of(self, rank: int) -> RankStatus | None:
        fields = json.loads(self._status_store.notice_of(rank) or "null")
        return None if fields is None else RankStatus(*fields)

    def _judge(self, statuses: list[RankStatus | None], mine: RankStatus, waited: float) -> None:
        ranks = [rank for rank in range(self._size) if not self._status_store.is_lost(rank)]
        waiting = {rank: status for rank in ranks if (status := statuses[rank]) is not None and status.call}
        kinds = {status.kind for status in waiting.values()}
        if len(waiting) == len(ranks):
            if len(kinds) > 1 and None not in kinds and len({status.started for status in waiting.values()}) == 1:
                _abort(describe_mismatch([(status.call or "", status.line) for status in waiting.values()]))
            return
        awaited = [rank for rank in ranks if rank not in waiting]
        if self._status_store.is_receiving() and any(statuses[rank] is None for rank in awaited):
            return
        if self._rank == 0 and time.monotonic() >= self._next_word:
            self._next_word = time.monotonic() + _WORD_SECONDS
            for rank in awaited:
                launcher_client.report(launcher_client.AWAITED, json.dumps([waited, _place_of(statuses[rank])]), rank)
        key = mine.line, tuple(awaited)
        # Rank 0 often works on alone after the others have ended, and that is no hang.
        if self._rank == min(waiting) and mine.call != END and waited >= self._next_report.get(key, _SLOW_SECONDS):
            self._next_report[key] = 3 * waited
            say(
                f"{name_ranks(list(waiting))}: waiting for {waited:.0f} s in {mine.call} ({mine.line}) for "
                f"{' and '.join(_whereabouts(rank, statuses[rank]) for rank in awaited)}. The run goes on."
            )


def _whereabouts(rank: int, status: RankStatus | None) -> str:
    if status is None:
        return f"rank {rank}, which does not answer (it may be suspended)"
    return f"rank {rank}, which is at {_place_of(status)}"


def _place_of(status: RankStatus | None) -> str:
    return (status and status.line) or "no line of the script"


def _status_at(started: int) -> RankStatus:
    call, kind = (current_call.name, "potluck") if current_call.is_waiting else (None, None)
    stack = main_stack()
    # torch's own collectives state nothing, so they are found in the stack.
    for file, _, function in stack if call is None else ():
        if file == _C10D:
            # The innermost call is the one that the backend sees.
            call, kind = f"dist.{function}", kind if call else _kind_of(function)
    lines = (f"{os.path.basename(file)}:{line}" for file, line, _ in stack if is_users_file(file))
    return RankStatus(started, call, kind, next(lines, ""))


def _kind_of(function: str) -> str | None:
    """Ranks may rightly wait in different calls if those are between pairs, or in smaller groups."""
    groups = torch_compat.ranks_of_each_group()
    is_partial = "send" in function or "recv" in function or any(len(ranks) < dist.get_world_size() for ranks in groups)
    return None if is_partial else function


def _abort(message: str) -> None:
    """The main thread is stuck inside the backend, where no exception can reach it."""
    if launcher_client.is_connected():
        launcher_client.report(launcher_client.FAILED, message)
    else:
        say(f"error: {message}")
    sys.stdout.flush()
    os._exit(1)
