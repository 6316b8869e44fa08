"""A worker's way from one of a pool's groups to the next."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from potluck.config.process_info import ProcessInfo
from potluck.distributed import launcher_client, process_group
from potluck.distributed.pool.side_line import SideLine
from potluck.utils import log


def report_ready(admits_newcomers: bool) -> None:
    """Leave the group, and ask for a place in the next."""
    process_group.leave_group()
    launcher_client.report(launcher_client.READY, status=admits_newcomers)


def new_side_lines() -> Iterator[SideLine]:
    """On rank 0: one to each machine that has begun to load since the last call."""
    for topic in [topic for topic in list(launcher_client.messages) if topic.startswith(launcher_client.SIDE_LINE)]:
        port, token, ranks = launcher_client.messages.pop(topic)
        # The machine may be gone already.
        with contextlib.suppress(OSError):
            yield SideLine(port, token, 0, ranks)


def await_place(info: ProcessInfo) -> ProcessInfo | None:
    """After `report_ready`, wait until all members are ready. None if the pool restarts instead."""
    if (place := launcher_client.wait_for("place")) is None:
        return None
    info = dataclasses.replace(info, welcome=None, **place)
    os.environ.update(info.as_environment())
    log.prefix = f"rank {info.rank}: "
    return info
