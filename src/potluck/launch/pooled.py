"""What a host and a joiner have in common: the messages between them, and running workers behind a switch."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

from potluck.launch.job import Job
from potluck.launch.supervisor import RunFailedError, Supervisor
from potluck.pool.link import Link, LinkLostError
from potluck.pool.packets import control
from potluck.pool.switch import Switch

#: Raise it with any change to what launchers or ranks send each other.
PROTOCOL = 1


def printable(text: object, limit: int = 2000) -> str:
    """Another machine's words, made safe for this one's terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text)[:limit])


def summary(failure: BaseException) -> str:
    """A failure without its traceback, whose paths are nobody else's business."""
    first, *rest = str(failure).splitlines() or ["it was stopped."]
    raised = [line for line in rest if line and not line.startswith((" ", "Traceback", "potluck: "))]
    return printable(f"{first} {raised[-1]}" if raised else first)


async def tell(links: Iterable[Link], **message: Any) -> None:
    """Send to all who can still hear. A link's reader reports its loss."""

    async def send(link: Link) -> None:
        with contextlib.suppress(LinkLostError):
            await link.send(control(**message))

    await asyncio.gather(*map(send, links))


async def tell_failure(links: Iterable[Link], text: str) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(tell(links, failed=text), 3)


async def run_workers(
    job: Job, switch: Switch, first_rank: int, world_size: int, lost: "asyncio.Future[RunFailedError]", **common: Any
) -> None:
    """Run this machine's ranks to their end, unless `lost` brings word of a failure elsewhere."""
    places = job.places(first_rank, world_size, pool_port=await switch.open(), pool_token=switch.token, **common)
    supervisor = Supervisor(job, places)
    lost.add_done_callback(lambda future: supervisor.end(future.result()))
    try:
        await supervisor.run()
        await switch.drain()
    finally:
        switch.close()
