"""A switch among one machine's ranks that behaves as if each had its own slow connection.

As in a pool, what two other ranks send each other passes through rank 0's connection.
"""

import asyncio
from collections import defaultdict

from potluck.distributed.pool.channel import Channel
from potluck.distributed.pool.packets import EVERYONE, Packet
from potluck.distributed.pool.switch import Switch


class SlowSwitch(Switch):
    def __init__(self, ranks: range, bytes_per_second: float, round_trip: float) -> None:
        super().__init__(ranks, {})
        self._rate = bytes_per_second
        self._delay = round_trip / 2
        #: When each rank's uplink and downlink will next be free.
        self._up: defaultdict[int, float] = defaultdict(float)
        self._down: defaultdict[int, float] = defaultdict(float)
        self._queues: dict[int, asyncio.Queue[tuple[float, bytes]]] = {rank: asyncio.Queue() for rank in ranks}
        self._couriers = [asyncio.create_task(self._carry_to(rank)) for rank in ranks]

    async def route(self, packet: Packet, origin: Channel | None = None) -> None:
        raw = packet.encode()
        now, duration = asyncio.get_running_loop().time(), len(raw) / self._rate
        at_host = self._cross(packet.source, 0, now, duration) if packet.source else now
        for rank, queue in self._queues.items():
            if packet.target in (rank, EVERYONE) and packet.source != rank:
                queue.put_nowait((self._cross(0, rank, at_host, duration) if rank else at_host, raw))

    def _cross(self, source: int, target: int, ready: float, duration: float) -> float:
        """When a packet arrives."""
        leaves = max(ready, self._up[source])
        self._up[source] = leaves + duration
        self._down[target] = max(leaves + self._delay, self._down[target]) + duration
        return self._down[target]

    def close(self) -> None:
        for courier in self._couriers:
            courier.cancel()
        super().close()

    async def _carry_to(self, rank: int) -> None:
        while True:
            arrival, raw = await self._queues[rank].get()
            await asyncio.sleep(arrival - asyncio.get_running_loop().time())
            self._deliver(rank, raw)
