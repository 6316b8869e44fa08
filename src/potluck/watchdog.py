"""Says who is being waited for, and where it is. It ends the run only if the ranks can never meet.

A rank posts where it stands when it has started no collective for a second, so a healthy run sends nothing.
"""

import json
import os
import sys
import threading
import time
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from potluck import lifeline
from potluck.errors import say, users_line
from potluck.group import Pending, explain_parting, name_ranks

END = "the end of the script"
_TICK_SECONDS = 0.4
_STALL_SECONDS = 1.0
_SLOW_SECONDS = 10.0
#: What the other ranks posted may be out of date, so it must be seen this many times running.
_SIGHTINGS = 3
_C10D = dist.distributed_c10d.__file__ if dist.is_available() else ""
_RUN = os.path.join(os.path.dirname(__file__), "run.py")


class Board(Protocol):
    def post(self, notice: bytes) -> None: ...
    def notice_of(self, rank: int) -> bytes | None: ...


class StoreBoard:
    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self._rank = rank

    def post(self, notice: bytes) -> None:
        self._store.set(f"potluck/stand/{self._rank}", notice)

    def notice_of(self, rank: int) -> bytes | None:
        key = f"potluck/stand/{rank}"
        return bytes(self._store.get(key)) if self._store.check([key]) else None


class Stand(NamedTuple):
    #: How many collectives this rank has started.
    started: int
    #: The call that it waits in, if any.
    call: str | None
    #: That call's name if it is one of torch's own on all ranks; "potluck"; or None if it cannot be compared.
    kind: str | None
    line: str


class Watchdog:
    def __init__(self, board: Board, rank: int, size: int) -> None:
        self._board = board
        self._rank = rank
        self._size = size
        self._stop = threading.Event()
        self._next_report: dict[tuple[str, tuple[int, ...]], float] = {}
        self._thread = threading.Thread(target=self._watch_quietly, name="potluck-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(1)

    def _watch_quietly(self) -> None:
        try:
            self._watch()
        except (RuntimeError, AttributeError):
            # The group or its store is gone. The main thread reports that, if it is a fault.
            return

    def _watch(self) -> None:
        posted: Stand | None = None
        seen: tuple[Any, int] = (None, 0)
        started, since, waiting_since = -1, 0.0, 0.0
        while not self._stop.wait(_TICK_SECONDS):
            mine, now = _own_stand(), time.monotonic()
            if mine.started != started:
                started, since, waiting_since = mine.started, now, now
            waiting_since = waiting_since if mine.call else now
            notice = mine if now - since >= _STALL_SECONDS else None
            if notice != posted:
                self._board.post(json.dumps(posted := notice).encode())
            if notice is None or mine.call is None:
                continue
            stands = [mine if rank == self._rank else self._stand_of(rank) for rank in range(self._size)]
            picture = [stand and stand[:3] for stand in stands]
            seen = picture, seen[1] + 1 if picture == seen[0] else 1
            if seen[1] >= _SIGHTINGS:
                self._judge(stands, mine, now - waiting_since)

    def _stand_of(self, rank: int) -> Stand | None:
        fields = json.loads(self._board.notice_of(rank) or "null")
        return None if fields is None else Stand(*fields)

    def _judge(self, stands: list[Stand | None], mine: Stand, waited: float) -> None:
        waiting = {rank: stand for rank, stand in enumerate(stands) if stand is not None and stand.call}
        kinds = {stand.kind for stand in waiting.values()}
        if len(waiting) == self._size:
            if len(kinds) > 1 and None not in kinds and len({stand.started for stand in waiting.values()}) == 1:
                _abort(explain_parting([(stand.call or "", stand.line) for stand in waiting.values()]))
            return
        awaited = [rank for rank in range(self._size) if rank not in waiting]
        key = mine.line, tuple(awaited)
        # Rank 0 often works on alone after the others have ended, and that is no hang.
        if self._rank == min(waiting) and mine.call != END and waited >= self._next_report.get(key, _SLOW_SECONDS):
            self._next_report[key] = 3 * waited
            say(
                f"{name_ranks(list(waiting))}: waiting for {waited:.0f} s in {mine.call} ({mine.line}) for "
                f"{' and '.join(_whereabouts(rank, stands[rank]) for rank in awaited)}. The run goes on."
            )


def _whereabouts(rank: int, stand: Stand | None) -> str:
    if stand is None:
        return f"rank {rank}, which does not answer (it may be suspended)"
    return f"rank {rank}, which is at {stand.line or 'no line of the script'}"


def _own_stand() -> Stand:
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    call, kind = _call_in(innermost)
    world: Any = dist.group.WORLD
    return Stand(world._get_sequence_number_for_group(), call, kind, users_line(innermost))


def _call_in(frame: FrameType | None) -> tuple[str | None, str | None]:
    call = kind = None
    while frame is not None:
        code = frame.f_code
        if code is Pending.wait.__code__:
            call, kind = "a loader's loop", "potluck"
        elif kind == "potluck" and code.co_filename == _RUN:
            call = "potluck.Run()" if code.co_name == "__init__" else f"run.{code.co_name}"
        elif kind == "potluck" and code.co_name == "meet_at_end":
            call = END
        elif code.co_filename == _C10D and kind != "potluck":
            # The innermost call is the one that the backend sees.
            is_world = frame.f_locals.get("group", 0) in (None, dist.group.WORLD) and "tag" not in frame.f_locals
            call, kind = f"dist.{code.co_name}", kind if call else code.co_name if is_world else None
        frame = frame.f_back
    return call, kind


def _abort(message: str) -> None:
    """The main thread is stuck inside the backend, where no exception can reach it."""
    if lifeline.is_held():
        lifeline.tell(lifeline.FAILED, message)
    else:
        say(f"error: {message}")
    sys.stdout.flush()
    os._exit(1)
