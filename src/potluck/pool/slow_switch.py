"""A switch among one machine's ranks that behaves as if each had its own slow connection."""

import asyncio
from collections import defaultdict

from potluck.pool.channel import Channel
from potluck.pool.packets import EVERYONE, Packet
from potluck.pool.switch import Switch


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
        duration = len(raw) / self._rate
        leaves = max(asyncio.get_running_loop().time(), self._up[packet.source])
        self._up[packet.source] = leaves + duration
        for rank, queue in self._queues.items():
            if packet.target in (rank, EVERYONE) and packet.source != rank:
                self._down[rank] = max(leaves + self._delay, self._down[rank]) + duration
                queue.put_nowait((self._down[rank], raw))

    def close(self) -> None:
        for courier in self._couriers:
            courier.cancel()
        super().close()

    async def _carry_to(self, rank: int) -> None:
        while True:
            arrival, raw = await self._queues[rank].get()
            await asyncio.sleep(arrival - asyncio.get_running_loop().time())
            await self._deliver(rank, raw)
