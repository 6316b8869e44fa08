"""One machine of a cluster. Its workers talk to the others' directly, over stock NCCL or Gloo."""

import asyncio
import contextlib
import dataclasses
import json
import os
import time
from typing import Any

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from potluck.config import settings
from potluck.distributed.pool import sockets
from potluck.distributed.pool.invite import url_of
from potluck.launcher import pooled
from potluck.launcher.cluster import Cluster
from potluck.launcher.coordinator import Coordinator
from potluck.launcher.failures import RunFailedError, RunStoppedError
from potluck.launcher.job import Job
from potluck.launcher.local import with_restarts
from potluck.launcher.supervisor import Supervisor
from potluck.utils import network
from potluck.utils.errors import PotluckError, SettingError
from potluck.utils.log import Notes


async def run_as_node(job: Job, cluster: Cluster, max_restarts: int) -> None:
    if job.link is not None:
        raise SettingError("--link slows the network between one machine's virtual devices. Drop it or --nodes.")
    async with contextlib.AsyncExitStack() as stack:
        host = cluster.host
        if cluster.node_rank == 0:
            everywhere, loopback = ("::", "::1") if ":" in host else ("0.0.0.0", "127.0.0.1")
            address, host = (host, host) if network.is_loopback(host) else (everywhere, loopback)
            handle = Coordinator(cluster.nodes).handle
            await stack.enter_async_context(await sockets.listen(handle, address, cluster.port, ping=True))
        connection = await stack.enter_async_context(await _dial(host, cluster))
        node = _Node(job, cluster, connection)
        terms = {"shares": job.shares, "command_line": job.command_line, "max_restarts": max_restarts}
        identity = {"protocol": pooled.PROTOCOL, "node": cluster.node_rank, "nodes": cluster.nodes}
        await node.send(hello={**identity, "ranks": job.ranks, "terms": terms})
        start = await node.await_start()
        starts = [start]

        async def attempt() -> None:
            await node.train(starts.pop() if starts else await node.await_start())

        await with_restarts(attempt, start["max_restarts"])


async def _dial(host: str, cluster: Cluster) -> ClientConnection:
    notes, started = Notes(speaks=True), time.monotonic()
    while True:
        try:
            return await sockets.dial(url_of(host, cluster.port), ping=True, direct=True, patience=3)
        except sockets.DIAL_ERRORS as error:
            problem = f"cannot reach the coordinator at {cluster.coordinator}: {sockets.describe_failure(error)}."
        if time.monotonic() - started >= cluster.patience:
            raise PotluckError(
                f"{problem} Check the address, that node 0 is running, and that its port is open. "
                f"To wait longer than {cluster.patience:g} s, pass --wait SECONDS."
            )
        notes.once(f"{problem} Trying for up to {cluster.patience:g} s ...")
        await asyncio.sleep(0.2)


class _Node:
    def __init__(self, job: Job, cluster: Cluster, connection: ClientConnection) -> None:
        self._job = job
        self._cluster = cluster
        self._connection = connection
        self._loss: RunStoppedError | None = None

    async def send(self, **message: Any) -> None:
        # The next read reports a loss.
        with contextlib.suppress(ConnectionClosed):
            await self._connection.send(json.dumps(message))

    async def await_start(self) -> dict[str, Any]:
        if self._loss is not None:
            raise self._loss
        await self.send(ready=True)
        while "start" not in (message := await self._receive()):
            if "refused" in message:
                raise PotluckError(f"the coordinator turned this node away: {pooled.printable(message['refused'])}")
            if "lost" in message:
                raise PotluckError(pooled.printable(message["lost"]))
        return dict(message["start"])

    async def train(self, start: dict[str, Any]) -> None:
        job, sizes = self._job, start["sizes"]
        dataclasses.replace(job, shares=start["shares"]).require_shares_for(sum(sizes), "device")
        command_line = {**settings.checked(start["command_line"]), **job.command_line}
        first_rank = sum(sizes[: self._cluster.node_rank])
        infos = job.process_infos(first_rank, sum(sizes), shares=start["shares"], command_line=command_line)
        supervisor = Supervisor(job, infos, self._environment(start))
        verdict = asyncio.create_task(self._await_verdict(supervisor))
        report = asyncio.create_task(self._report_failure(supervisor))
        try:
            await supervisor.run()
            await self.send(finished=True)
            if (elsewhere := await verdict) is not None:
                raise elsewhere
        finally:
            verdict.cancel()
            await asyncio.wait([verdict, report])

    async def _report_failure(self, supervisor: Supervisor) -> None:
        """At once, before the other nodes can blame the connections that they are about to lose."""
        if (failure := await supervisor.verdict()) is not None:
            await self.send(failed=pooled.summary(failure), stopped=isinstance(failure, RunStoppedError))

    def _environment(self, start: dict[str, Any]) -> dict[str, str]:
        is_first = self._cluster.node_rank == 0
        mine, theirs = self._connection.local_address[0], self._connection.remote_address[0]
        environment = {
            "MASTER_ADDR": start["address"] if is_first else theirs,
            "MASTER_PORT": str(start["store_port"]),
            "GROUP_RANK": str(self._cluster.node_rank),
        }
        if interface := network.interface_with(start["address"] if is_first else mine):
            environment[network.GLOO_INTERFACE] = os.environ.get(network.GLOO_INTERFACE, interface)
        return environment

    async def _await_verdict(self, supervisor: Supervisor) -> RunFailedError | None:
        message = await self._receive()
        if "finished" in message:
            return None
        failure: RunFailedError
        if "lost" in message:
            # No restart can bring a node back.
            failure = self._loss = RunStoppedError(f"error: {pooled.printable(message['lost'])}")
        else:
            kind = RunStoppedError if message["stopped"] else RunFailedError
            failure = kind(pooled.printable(f"on node {message['node']}, {message['failed']}"))
        supervisor.end(failure)
        return failure

    async def _receive(self) -> dict[str, Any]:
        try:
            return dict(json.loads(await self._connection.recv()))
        except ConnectionClosed:
            return {"lost": f"lost the coordinator at {self._cluster.coordinator}. Node 0's output may say why."}
