"""Routes packets between a machine's workers and its channels. The pool is a star, with the host in the middle."""

import asyncio
import contextlib
import hmac
import secrets

from potluck.distributed.pool.channel import Channel
from potluck.distributed.pool.packets import EVERYONE, Packet, loss_of, read_packet


class Switch:
    """Serves one set of workers. Once it is closed, it passes nothing on, and they find that the pool has ended."""

    def __init__(self, local_ranks: range, channels: dict[Channel, range | None]) -> None:
        """`channels` gives the ranks behind each. None stands for every rank that is not local."""
        self.token = secrets.token_hex(16)
        self._channels = channels
        self._workers: dict[int, asyncio.StreamWriter] = {}
        # Packets for a worker that is still starting. Its peers soon wait for its answer, so they stay few.
        self._early: dict[int, list[bytes]] = {rank: [] for rank in local_ranks}
        self._local_ranks = local_ranks
        self._serving: set[asyncio.Task[object]] = set()
        self._server: asyncio.Server | None = None
        self.is_cut = False

    async def open(self) -> int:
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        return int(self._server.sockets[0].getsockname()[1])

    async def drain(self) -> None:
        """Wait until all that the finished workers sent has been passed on."""
        if self._serving:
            await asyncio.wait(self._serving)

    def cut(self) -> None:
        """A worker that is still starting can connect after this, and is then told at once."""
        self.is_cut = True
        for task in self._serving:
            task.cancel()
        for writer in self._workers.values():
            writer.transport.abort()

    def close(self) -> None:
        self.cut()
        if self._server is not None:
            self._server.close()

    def drop(self, channel: Channel) -> None:
        """Go on without its ranks. All the others have had the same packets from them when they hear of it."""
        for rank in self._channels.pop(channel) or ():
            self._pass_on(loss_of(rank), channel)

    async def route(self, packet: Packet, origin: Channel | None = None) -> None:
        for rank in self._ranks_for(packet):
            if (writer := self._workers.get(rank)) is not None and not writer.is_closing():
                with contextlib.suppress(ConnectionError):
                    await writer.drain()
        for channel in self._channels_for(packet, origin):
            await channel.wait_for_room()
        # Only now, and to all at once. Meanwhile the sender may have been dropped, or new workers been ordered.
        if origin is None or origin in self._channels:
            self._pass_on(packet, origin)

    def _ranks_for(self, packet: Packet) -> list[int]:
        return [rank for rank in self._local_ranks if packet.target in (rank, EVERYONE) and packet.source != rank]

    def _channels_for(self, packet: Packet, origin: Channel | None) -> list[Channel]:
        if packet.target in self._local_ranks:
            return []
        return [
            channel
            for channel, ranks in self._channels.items()
            if channel is not origin and (ranks is None or packet.target == EVERYONE or packet.target in ranks)
        ]

    def _pass_on(self, packet: Packet, origin: Channel | None) -> None:
        if not self.is_cut:
            for rank in self._ranks_for(packet):
                self._deliver(rank, packet.encode())
            for channel in self._channels_for(packet, origin):
                channel.send(packet)

    def _deliver(self, rank: int, raw: bytes) -> None:
        if rank in self._early:
            self._early[rank].append(raw)
        elif not (writer := self._workers[rank]).is_closing():
            writer.write(raw)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError, ValueError, asyncio.CancelledError):
            hello = await asyncio.wait_for(read_packet(reader.readexactly), 10)
            is_ours = hmac.compare_digest(hello.body, self.token.encode()) and hello.source in self._early
            if not is_ours or self.is_cut:
                return
            task = asyncio.current_task()
            assert task is not None
            self._serving.add(task)
            self._workers[hello.source] = writer
            writer.write(b"".join(self._early.pop(hello.source)))
            while (packet := await read_packet(reader.readexactly)).body:
                await self.route(packet)
