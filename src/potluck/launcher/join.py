"""A machine that joins a pool. It only dials out, and comes back by itself after a loss."""

import asyncio
import os
import secrets
from pathlib import Path
from typing import Any

from potluck.config import settings
from potluck.distributed import launcher_client
from potluck.distributed.pool.channel import SILENCE_SECONDS, Channel
from potluck.distributed.pool.dial import channel_to_host
from potluck.distributed.pool.invite import Invite
from potluck.distributed.pool.link import LinkLostError
from potluck.distributed.pool.packets import DATA, EVERYONE, ProtocolError, control
from potluck.distributed.pool.switch import Switch
from potluck.launcher import pooled, program
from potluck.launcher.failures import RestartError, RunFailedError, RunStoppedError
from potluck.launcher.job import Job
from potluck.launcher.supervisor import Supervisor
from potluck.utils import text
from potluck.utils.errors import PotluckError
from potluck.utils.log import debug, say
from potluck.utils.text import printable
from potluck.utils.units import name_ranks

#: Seconds to wait for a host: at first, and once it has been there, since a laptop may sleep.
PATIENCE, _PATIENCE_AFTER_A_LOSS = 60.0, 3600.0


def read_invite(path: str) -> Invite:
    """From a file, or from the invite's own text."""
    if not os.path.isfile(path):
        return Invite.decode(path)
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise PotluckError(f"cannot read {path}: {error.strerror}. Paste the invite itself instead.") from None
    return Invite.decode(text.decode(raw, errors="replace"))


class ProgramChangedError(PotluckError):
    """The fetched files are no longer those that the host runs."""


async def join_pool(job: Job, invite: Invite, patience: float | None) -> None:
    patience, after_a_loss = (PATIENCE, _PATIENCE_AFTER_A_LOSS) if patience is None else (patience, patience)
    greeting = {**pooled.about_this_machine(), "ranks": job.ranks, "identity": secrets.token_hex(8)}
    while True:
        async with channel_to_host(invite, greeting, patience) as channel:
            try:
                return await _Joiner(job, channel).take_part()
            except LinkLostError as reason:
                say(f"lost the host: {reason}. Joining again ...")
                patience = after_a_loss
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
        #: The number of the group that the workers are in. None while they load the script alone.
        self._group: int | None = None
        self._supervisor: Supervisor | None = None
        self._orders: asyncio.Queue[dict[str, Any] | Exception] = asyncio.Queue()
        self._failure: RunFailedError | None = None
        self._has_worked = False
        self._differences: list[str] = []

    async def take_part(self) -> None:
        reading = asyncio.create_task(self._read())
        try:
            while "finished" not in (order := await self._next_order()):
                if "start" in order:
                    await self._work(order)
            if not self._has_worked:
                say("the run ended before this machine could take part.")
        finally:
            reading.cancel()
            if self._switch is not None:
                self._switch.close()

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
        job, self._failure = self._job, None
        self._compare(order["program"])
        place = {key: order[key] for key in ("world_size", "shares", "generation", "first_world_size")}
        place |= {"command_line": {**settings.checked(order["command_line"]), **job.command_line}}
        place |= {"machine": printable(order["name"], 70), "welcome": order.get("welcome")}
        infos = job.process_infos(order["first_rank"], pool_port=await switch.open(), pool_token=switch.token, **place)
        if switch.is_cut:
            return switch.close()
        self._supervisor = supervisor = Supervisor(job, infos, on_report=self._on_report, frozen_after=SILENCE_SECONDS)
        try:
            await supervisor.run()
            await (self._switch or switch).drain()
            self._tell_host(done=True)
        except RestartError:
            pass
        except RunStoppedError:
            raise
        except RunFailedError as failure:
            self._failure = failure
            self._tell_host(failed=pooled.summary(failure), culprit=failure.culprit)
        finally:
            switch.close()

    def _compare(self, hosts: dict[str, Any]) -> None:
        own, is_fetched = program.describe(self._job), self._job.folder is not None
        script = Path(self._job.script)
        if names := [name for name in program.changed_files(hosts, own) if script.parent / name in self._job.fetched]:
            raise ProgramChangedError(f"the fetched {', '.join(names)} is not what the host runs now.")
        # In an environment of its own, the workers have the host's versions, though this process does not.
        found = program.differences(hosts, own | ({"packages": {}} if self._job.python else {}), not is_fetched)
        if found and found != self._differences:
            say(program.warning("this machine", "; ".join(found)))
            self._channel.send(control(differs="; ".join(found)[:1000]))
        self._differences = found

    def _on_report(self, kind: str, text: str, status: int) -> None:
        if kind in (launcher_client.READY, launcher_client.RESTARTING):
            self._tell_host(**{kind: True})

    def _tell_host(self, **news: Any) -> None:
        if self._switch is not None:
            self._channel.send(control(group=self._group, **news))

    async def _read(self) -> None:
        try:
            while True:
                packet = await self._channel.receive()
                if packet.kind != DATA:
                    await self._take(packet.message())
                elif self._switch is not None:
                    await self._switch.route(packet, self._channel)
        except (LinkLostError, ProtocolError, KeyError, TypeError) as error:
            self._stop_workers()
            self._orders.put_nowait(error)

    async def _take(self, order: dict[str, Any]) -> None:
        if "note" in order:
            say(printable(order["note"]))
        elif "regroup" in order:
            await self._regroup(order)
        else:
            self._stop_workers()
            if "start" in order:
                order["switch"] = self._enter_group(order)
            self._orders.put_nowait(order)

    async def _regroup(self, order: dict[str, Any]) -> None:
        if self._switch is None or self._supervisor is None:
            raise ProtocolError("it gave ranks to workers that were never started")
        self._switch.close()
        switch, place = self._enter_group(order), {key: order[key] for key in ("world_size", "shares")}
        self._supervisor.assign(order["first_rank"], pool_port=await switch.open(), pool_token=switch.token, **place)
        if self._failure is not None:
            # The first report crossed this order.
            self._tell_host(failed=pooled.summary(self._failure))

    def _enter_group(self, order: dict[str, Any]) -> Switch:
        """At once, since the other ranks' first packets may be right behind the order."""
        if not 0 < order["first_rank"] < EVERYONE:
            raise ProtocolError("only the host may be rank 0, which writes files")
        ranks = range(order["first_rank"], order["first_rank"] + self._job.ranks)
        self._switch, self._group = Switch(ranks, {self._channel: None}), order.get("group")
        if self._group is not None:
            debug(f"generation {printable(order['generation'], 10)}: this machine has {name_ranks(ranks)}")
            self._has_worked = True
            self._tell_host(started=True)
        return self._switch

    def _stop_workers(self) -> None:
        if self._supervisor is not None:
            self._supervisor.dismiss()
        if self._switch is not None:
            self._switch.close()
        self._switch = None
