"""A machine that joins a pool. It only dials out."""

import asyncio
import socket
from typing import Any

import potluck
from potluck import settings
from potluck.errors import PotluckError, say
from potluck.launch import pooled
from potluck.launch.job import Job
from potluck.launch.supervisor import RunFailedError
from potluck.pool.dial import call_host
from potluck.pool.invite import Invite
from potluck.pool.link import Link, LinkLostError
from potluck.pool.packets import DATA, ProtocolError
from potluck.pool.switch import Switch


async def join_pool(job: Job, invite: Invite, patience: float) -> None:
    name = socket.gethostname()
    greeting = {"protocol": pooled.PROTOCOL, "version": potluck.__version__, "name": name, "ranks": job.ranks}
    link, answer = await call_host(invite, greeting, patience)
    try:
        if "refused" in answer:
            raise PotluckError(f"the host turned this machine away: {pooled.printable(answer['refused'])}")
        say(pooled.printable(f"joined the pool: {answer.get('present')} of {answer.get('machines')} machines are in."))
        await _train(job, link)
    except (LinkLostError, ProtocolError) as reason:
        raise _host_lost(reason) from None
    except BaseException as failure:
        await pooled.tell_failure([link], pooled.summary(failure))
        raise
    finally:
        await link.close()


async def _train(job: Job, link: Link) -> None:
    terms = (await link.receive()).message()
    if "failed" in terms:
        raise _host_stopped(terms)
    first_rank, world_size = terms["first_rank"], terms["world_size"]
    command_line = {**settings.checked(terms["command_line"]), **job.command_line}
    switch = Switch(range(first_rank, first_rank + job.ranks), {link: None})
    lost: asyncio.Future[RunFailedError] = asyncio.get_running_loop().create_future()
    reader = asyncio.create_task(_read_until_finished(link, switch, lost))
    try:
        await pooled.run_workers(
            job, switch, first_rank, world_size, lost, shares=terms["shares"], command_line=command_line
        )
        await pooled.tell([link], done=True)
        await reader
    finally:
        reader.cancel()
    if lost.done():
        raise lost.result()


async def _read_until_finished(link: Link, switch: Switch, lost: "asyncio.Future[RunFailedError]") -> None:
    try:
        while (packet := await link.receive()).kind == DATA:
            await switch.route(packet, link)
        if "failed" in (message := packet.message()):
            lost.set_result(_host_stopped(message))
    except (LinkLostError, ProtocolError) as reason:
        lost.set_result(_host_lost(reason))


def _host_stopped(message: dict[str, Any]) -> RunFailedError:
    return RunFailedError(f"the host ended the pool: {pooled.printable(message['failed'])}")


def _host_lost(reason: Exception) -> RunFailedError:
    return RunFailedError(f"lost the host: {reason}. Check the host, the relay and the network, and join again.")
