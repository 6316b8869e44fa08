"""A channel: packets between two launchers, in order and once each, over whichever link is up.

Each end keeps what it sent until the other has taken it, so a new link goes on where a broken one stopped. That window
also bounds what a slow reader costs. Heartbeats carry the counts, from launcher to launcher.
"""

import asyncio
import contextlib
import os
import struct
import time
from collections import deque

from potluck.distributed.pool.link import Link, LinkLostError
from potluck.distributed.pool.packets import HEARTBEAT, Packet

#: After this long without a packet, the other end is gone. The variable lets tests wait less.
SILENCE_SECONDS = float(os.environ.get("POTLUCK_TEST_SILENCE", "9"))
#: After this long, the link is in doubt, and a new one is dialled.
DOUBT_SECONDS = 1.5
WINDOW_BYTES = 16 << 20
# No more than TCP's least retransmission time, so that the connection never counts as idle between two steps
# and keeps its congestion window.
TICK_SECONDS = 0.2
_BEAT = struct.Struct("!QQdd?")
_PACKET_COST = 128


def _cost(packet: Packet) -> int:
    return len(packet.body) + _PACKET_COST


class Channel:
    def __init__(self) -> None:
        #: Why the channel has ended, once it has.
        self.loss: str | None = None
        self.ended = asyncio.Event()
        self.quiet = 0.0
        self.round_trip = 0.0
        self.bytes_sent = self.bytes_received = 0
        self.link: Link | None = None
        self._pumps: list[asyncio.Task[None]] = []
        self._outbox: dict[int, Packet] = {}
        self._inbox: deque[Packet] = deque()
        self._outbox_bytes = self._inbox_bytes = self._taken_since_beat = 0
        self._queued = self._delivered = self._released = self._received = self._taken = 0
        #: None until the other end has said, on this link, how many packets it has.
        self._next: int | None = None
        #: Their clock less ours, as of their last heartbeat.
        self._their_lead: float | None = None
        self._to_send, self._has_room, self._has_news = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._clock = asyncio.create_task(self._count_silence())

    async def carry(self, link: Link) -> None:
        """Use this link from now on. Returns when it breaks or is replaced, or the channel ends."""
        self._stop_pumps()
        if self.loss is None:
            self.link, self._next, self.quiet = link, None, 0.0
            self._pumps = pumps = [asyncio.create_task(self._read(link)), asyncio.create_task(self._write(link))]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for pump in pumps:
                    pump.cancel()

    async def wait_for_room(self) -> None:
        """Call it before sending data."""
        while self._outbox_bytes >= WINDOW_BYTES and self.loss is None:
            self._has_room.clear()
            await self._has_room.wait()

    def send(self, packet: Packet) -> None:
        """After the end, packets are dropped: `receive` reports that."""
        if self.loss is None:
            self._outbox[self._queued] = packet
            self._queued += 1
            self._outbox_bytes += _cost(packet)
            self._to_send.set()

    async def receive(self) -> Packet:
        while not self._inbox:
            if self.loss is not None:
                raise LinkLostError(self.loss)
            self._has_news.clear()
            await self._has_news.wait()
        packet = self._inbox.popleft()
        self._taken += 1
        self._inbox_bytes -= _cost(packet)
        self._taken_since_beat += _cost(packet)
        if self._taken_since_beat >= WINDOW_BYTES // 8:
            self._to_send.set()
        return packet

    async def close(self, patience: float = SILENCE_SECONDS) -> None:
        """Deliver what is left, and say goodbye."""
        try:
            with contextlib.suppress(TimeoutError, LinkLostError):
                async with asyncio.timeout(patience):
                    while self.loss is None and self._delivered < self._queued:
                        await asyncio.sleep(0.02)
                    if self.loss is None and self.link is not None:
                        await self.link.send(self._heartbeat(is_last=True))
        finally:
            self.end("it was closed")

    def end(self, reason: str) -> None:
        self.loss = self.loss or reason
        self.ended.set()
        self._outbox.clear()
        self._stop_pumps()
        self._clock.cancel()
        self._has_room.set()
        self._has_news.set()

    def _stop_pumps(self) -> None:
        for pump in self._pumps:
            pump.cancel()

    async def _count_silence(self) -> None:
        while self.quiet < SILENCE_SECONDS:
            before = time.monotonic()
            await asyncio.sleep(TICK_SECONDS)
            # Time that this machine spent asleep or suspended is not the other's silence.
            self.quiet += min(time.monotonic() - before, 3 * TICK_SECONDS)
        self.end(f"nothing came from it for {SILENCE_SECONDS:g} s")

    async def _read(self, link: Link) -> None:
        with contextlib.suppress(LinkLostError):
            while self.loss is None:
                packet = await link.receive()
                self.quiet = 0.0
                self.bytes_received += len(packet.body)
                if packet.kind == HEARTBEAT:
                    self._on_heartbeat(packet.body)
                elif self._inbox_bytes > 2 * WINDOW_BYTES:
                    self.end("it sent more than it may")
                else:
                    self._inbox.append(packet)
                    self._inbox_bytes += _cost(packet)
                    self._received += 1
                    self._has_news.set()

    def _on_heartbeat(self, beat: bytes) -> None:
        if len(beat) != _BEAT.size:
            return self.end("its heartbeat is malformed")
        received, taken, their_time, echo, is_last = _BEAT.unpack(beat)
        if is_last:
            return self.end("it left")
        if not self._released <= taken <= received <= (self._queued if self._next is None else self._next):
            return self.end("it miscounts packets")
        now, self._delivered = time.monotonic(), received
        self._their_lead = their_time - now
        if echo and 0 <= now - echo < 60:
            self.round_trip += (0.1 if self.round_trip else 1) * (now - echo - self.round_trip)
        if self._next is None:
            self._next = received
            self._to_send.set()
        while self._released < taken:
            self._outbox_bytes -= _cost(self._outbox.pop(self._released))
            self._released += 1
        self._has_room.set()

    def _heartbeat(self, is_last: bool = False) -> Packet:
        now, self._taken_since_beat = time.monotonic(), 0
        echo = 0.0 if self._their_lead is None else now + self._their_lead
        return Packet(HEARTBEAT, body=_BEAT.pack(self._received, self._taken, now, echo, is_last))

    async def _write(self, link: Link) -> None:
        beat_due = 0.0
        with contextlib.suppress(LinkLostError):
            while self.loss is None:
                self._to_send.clear()
                if time.monotonic() >= beat_due or self._taken_since_beat >= WINDOW_BYTES // 8:
                    beat_due = time.monotonic() + TICK_SECONDS
                    await link.send(self._heartbeat())
                elif self._next is not None and self._next < self._queued:
                    packet, self._next = self._outbox[self._next], self._next + 1
                    self.bytes_sent += len(packet.body)
                    await link.send(packet)
                else:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(beat_due - time.monotonic()):
                            await self._to_send.wait()
