"""Node 0's meeting point for a cluster's launchers. Gradients never pass through it.

Nodes say `hello`. Each attempt gets its `start` when all are `ready`, and succeeds when all have `finished`. The
first failure is sent to all at once, so that nobody waits for a rank that is gone.
"""

import contextlib
import json
from typing import Any

from websockets.asyncio.server import ServerConnection, broadcast
from websockets.exceptions import ConnectionClosed

from potluck.launcher.pooled import PROTOCOL
from potluck.utils import network
from potluck.utils.log import say


class Coordinator:
    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._members: dict[int, tuple[ServerConnection, dict[str, Any]]] = {}
        self._has_begun = False
        self._ready: set[int] = set()
        self._ended: set[int] = set()
        self._has_failed = False

    async def handle(self, connection: ServerConnection) -> None:
        node = None
        with contextlib.suppress(ConnectionClosed, ValueError, KeyError, TypeError):
            hello = json.loads(await connection.recv())["hello"]
            if refusal := self._why_not(hello):
                await connection.send(json.dumps({"refused": refusal}))
                return
            node = hello["node"]
            self._members[node] = connection, hello
            if missing := [str(other) for other in range(self._nodes) if other not in self._members]:
                say(f"waiting for node {', '.join(missing)} of the cluster's {self._nodes} ...")
            async for raw in connection:
                self._on_message(node, json.loads(raw))
        if node is not None:
            del self._members[node]
            self._ready.discard(node)
            if self._has_begun:
                self._send_to_all(lost=f"lost node {node}. Its own output may say why.")

    def _why_not(self, hello: dict[str, Any]) -> str | None:
        if hello["protocol"] != PROTOCOL:
            return "it has another version of Potluck than node 0. Install the same on all nodes."
        if hello["nodes"] != self._nodes or not 0 <= hello["node"] < self._nodes:
            return f"it has --nodes {hello['nodes']}, and node 0 has --nodes {self._nodes}. Give all the same."
        if hello["node"] in self._members or self._has_begun:
            return f"--node-rank {hello['node']} is taken. Give each machine its own."
        return None

    def _on_message(self, node: int, message: dict[str, Any]) -> None:
        if "ready" in message:
            self._ready.add(node)
            if len(self._ready) == self._nodes:
                self._start()
        elif "failed" in message and not self._has_failed:
            self._has_failed = True
            self._send_to_all(failed=message["failed"], node=node, stopped=message["stopped"])
        elif "finished" in message:
            self._ended.add(node)
            if len(self._ended) == self._nodes:
                self._send_to_all(finished=True)

    def _start(self) -> None:
        self._has_begun, self._has_failed, self._ready, self._ended = True, False, set(), set()
        hellos = [self._members[node][1] for node in range(self._nodes)]
        start = {
            "sizes": [hello["ranks"] for hello in hellos],
            "store_port": network.free_port(),
            # Node 0's address as the others reach it. Its own name may resolve to loopback there.
            "address": self._members[1][0].local_address[0],
            **hellos[0]["terms"],
        }
        self._send_to_all(start=start)

    def _send_to_all(self, **message: Any) -> None:
        broadcast([connection for connection, _ in self._members.values()], json.dumps(message))
