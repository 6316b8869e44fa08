"""A machine that joins a pool. It only dials out, and comes back by itself after a loss."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import Any

from potluck.config import settings
from potluck.distributed.pool.channel import SILENCE_SECONDS, Channel
from potluck.distributed.pool.dial import channel_to_host
from potluck.distributed.pool.invite import Invite
from potluck.distributed.pool.link import LinkLostError
from potluck.distributed.pool.packets import DATA, EVERYONE, ProtocolError, control
from potluck.distributed.pool.switch import Switch
from potluck.launcher import pooled
from potluck.launcher.failures import RestartError, RunFailedError, RunStoppedError
from potluck.launcher.job import Job
from potluck.launcher.supervisor import Supervisor
from potluck.utils import text
from potluck.utils.errors import PotluckError
from potluck.utils.log import debug, say
from potluck.utils.text import printable
from potluck.utils.units import name_ranks


def read_invite(path: str) -> Invite:
    """From a file, or from the invite's own text."""
    if not os.path.isfile(path):
        return Invite.decode(path)
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise PotluckError(f"cannot read {path}: {error.strerror}. Paste the invite itself instead.") from None
    return Invite.decode(text.decode(raw, errors="replace"))


async def join_pool(job: Job, invite: Invite, patience: float) -> None:
    greeting = {**pooled.about_this_machine(), "ranks": job.ranks}
    while True:
        async with channel_to_host(invite, greeting, patience) as channel:
            try:
                return await _Joiner(job, channel).take_part()
            except LinkLostError as reason:
                say(f"lost the host: {reason}. Joining again ...")
            except (ProtocolError, KeyError, TypeError) as error:
                raise PotluckError(f"the host makes no sense ({error}). Install the same Potluck on both.") from None
            except BaseException as failure:
                channel.send(control(leaving=pooled.summary(failure)))
                raise


class _Joiner:
    def __init__(self, job: Job, channel: Channel) -> None:
        self._job = job
        self._channel = channel
        self._switch: Switch | None = None
        self._supervisor: Supervisor | None = None
        self._orders: asyncio.Queue[dict[str, Any] | Exception] = asyncio.Queue()
        self._failure: RunFailedError | None = None

    async def take_part(self) -> None:
        reading = asyncio.create_task(self._read())
        try:
            has_worked = False
            while "finished" not in (order := await self._next_order()):
                if "start" in order:
                    has_worked = True
                    await self._work(order)
            if not has_worked:
                say("the run ended before this machine could take part.")
        finally:
            reading.cancel()

    async def _next_order(self) -> dict[str, Any]:
        order = await self._orders.get()
        if isinstance(order, Exception):
            raise self._failure or order
        if "dismissed" in order:
            reason = printable(order["dismissed"])
            raise self._failure or RunFailedError(f"the host turned this machine away: {reason}")
        if "failed" in order:
            raise self._failure or RunFailedError(f"the host ended the pool: {printable(order['failed'])}")
        if "finished" in order and self._failure is not None:
            raise self._failure
        return order

    async def _work(self, order: dict[str, Any]) -> None:
        """A failure is reported, and the host decides: it may be another machine's fault."""
        switch: Switch = order["switch"]
        job, generation, self._failure = self._job, order["generation"], None
        assignment = {key: order[key] for key in ("world_size", "shares", "generation", "first_world_size")}
        command_line = {**settings.checked(order["command_line"]), **job.command_line}
        switch_address: dict[str, Any] = {
            "pool_port": await switch.open(),
            "pool_token": switch.token,
            "machine": printable(order["name"], 70),
        }
        infos = job.process_infos(order["first_rank"], command_line=command_line, **switch_address, **assignment)
        with contextlib.closing(switch):
            if switch.is_cut:
                return
            self._supervisor = supervisor = Supervisor(job, infos, frozen_after=SILENCE_SECONDS)
            try:
                await supervisor.run()
                await switch.drain()
                self._channel.send(control(done=True, generation=generation))
            except RestartError:
                pass
            except RunStoppedError:
                raise
            except RunFailedError as failure:
                self._failure = failure
                self._channel.send(
                    control(failed=pooled.summary(failure), culprit=failure.culprit, generation=generation)
                )

    async def _read(self) -> None:
        try:
            while True:
                packet = await self._channel.receive()
                if packet.kind != DATA:
                    self._take(packet.message())
                elif self._switch is not None:
                    await self._switch.route(packet, self._channel)
        except (LinkLostError, ProtocolError, KeyError, TypeError) as error:
            self._stop_workers()
            self._orders.put_nowait(error)

    def _take(self, order: dict[str, Any]) -> None:
        if "note" in order:
            say(printable(order["note"]))
            return
        self._stop_workers()
        if "start" in order:
            if not 0 < order["first_rank"] < EVERYONE:
                raise ProtocolError("only the host may be rank 0, which writes files")
            # At once, since the other ranks' first packets may be right behind the order.
            ranks = range(order["first_rank"], order["first_rank"] + self._job.ranks)
            debug(f"generation {printable(order['generation'], 10)}: this machine has {name_ranks(ranks)}")
            self._switch = order["switch"] = Switch(ranks, {self._channel: None})
            self._channel.send(control(started=True, generation=order["generation"]))
        self._orders.put_nowait(order)

    def _stop_workers(self) -> None:
        if self._supervisor is not None:
            self._supervisor.dismiss()
        if self._switch is not None:
            self._switch.cut()
        self._switch = None
