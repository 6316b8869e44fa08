"""Starts the demo's training script, in either of its two settings."""

import asyncio
import dataclasses
import os
from pathlib import Path

from potluck.distributed.pool import sockets
from potluck.distributed.pool.invite import Invite, url_of
from potluck.distributed.pool.relay import Relay
from potluck.hardware.count import count_cores
from potluck.launcher.endpoint import Endpoint
from potluck.launcher.host import Host
from potluck.launcher.job import Job
from potluck.launcher.join import join_pool
from potluck.launcher.local import run_locally
from potluck.utils.log import say


def _job(ranks: int, cpu: bool) -> Job:
    # More threads only slow a model this small.
    threads = max(1, min(4, count_cores() // 2))
    script = str(Path(__file__).with_name("train.py"))
    return Job(script, ranks=ranks, cpu=cpu, virtual=True, threads=threads, command_line={"sync": "exact"})


async def on_virtual_devices(cpu: bool) -> None:
    await run_locally(_job(2, cpu))


async def through_a_relay(cpu: bool) -> None:
    async with await Relay().listen("127.0.0.1", 0) as relay:
        url = url_of("127.0.0.1", sockets.bound_port(relay))
        say(f"a host and a joiner, both on this machine, meet at the relay {url}")
        joiners: list[asyncio.Task[None]] = []

        def join(invite: str) -> None:
            # Its progress bar would be the host's over again.
            job = dataclasses.replace(_job(1, cpu), output=os.devnull)
            joiners.append(asyncio.create_task(join_pool(job, Invite.decode(invite), patience=10)))

        try:
            await Host(_job(1, cpu), machines=2).run(Endpoint(relay=url), join)
        finally:
            # The host reports the joiner's failures too.
            await asyncio.gather(*joiners, return_exceptions=True)
