"""A loopback port that forwards to a host's as a home link would. All joiners share the host's line, each way."""

import asyncio
import contextlib
import threading


class SlowLine:
    def __init__(self, target: int, bytes_a_second: float, round_trip: float) -> None:
        self._target, self._rate, self._delay = target, bytes_a_second, round_trip / 2
        self._free_at = [0.0, 0.0]
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
        await asyncio.gather(self._carry(reader, far_writer, 0), self._carry(far_reader, writer, 1))

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, way: int) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 15):
                self._free_at[way] = max(self._free_at[way], self._loop.time()) + len(data) / self._rate
                self._loop.call_at(self._free_at[way] + self._delay, writer.write, data)
        self._loop.call_at(max(self._free_at[way], self._loop.time()) + 2 * self._delay, writer.close)
