"""Channels, the relay and the host's door, in one process over loopback sockets."""

import asyncio
import contextlib
import random
import struct
from types import SimpleNamespace

import pytest
from support.faults import Line
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from potluck.distributed.pool import channel as channels
from potluck.distributed.pool import handshake_limits, relay, sockets
from potluck.distributed.pool.channel import Channel
from potluck.distributed.pool.dial import channel_to_host
from potluck.distributed.pool.invite import Invite
from potluck.distributed.pool.link import LinkLostError
from potluck.distributed.pool.packets import DATA, HEARTBEAT, MAX_BODY, Packet, control
from potluck.launcher import pooled
from potluck.launcher.endpoint import Endpoint, open_endpoint
from potluck.launcher.host import Host
from potluck.launcher.job import Job
from potluck.utils.errors import PotluckError


@contextlib.asynccontextmanager
async def meeting_place(through_relay):
    """An invite, the host's end of a channel, and its links so far."""
    far, links = Channel(), []

    async def admit(link, greeting):
        links.append(link)
        await link.send(control(welcome=True))
        await far.carry(link)

    async with await relay.Relay().listen("127.0.0.1", 0) as server:
        url = f"ws://127.0.0.1:{sockets.bound_port(server)}"
        venue = Endpoint(relay=url) if through_relay else Endpoint(listen=("127.0.0.1", 0))
        async with open_endpoint(venue, SimpleNamespace(admit=admit, in_doubt=False)) as invite:
            try:
                yield invite, far, links
            finally:
                far.end("the test is over")


async def exchange(near, far):
    near.send(Packet(DATA, body=b"there"))
    far.send(Packet(DATA, body=b"back"))
    assert ((await far.receive()).body, (await near.receive()).body) == (b"there", b"back")


def port_of(invite):
    return int(invite.url.rpartition(":")[2])


@pytest.mark.parametrize("through_relay", [False, True])
def test_packets_arrive_once_and_in_order_over_links_that_break(through_relay):
    chance = random.Random(0)
    bodies = [chance.randbytes(chance.randrange(MAX_BODY)) for _ in range(3000)]

    async def send(channel):
        for body in bodies:
            await channel.wait_for_room()
            channel.send(Packet(DATA, body=body))

    async def receive(channel, links):
        for number, body in enumerate(bodies):
            assert (await channel.receive()).body == body
            if number % 500 == 250:
                links[-1].abort()

    async def main():
        async with meeting_place(through_relay) as (invite, far, links), channel_to_host(invite, {}, 5) as near:
            await asyncio.gather(send(near), send(far), receive(near, links), receive(far, links))
            assert len(links) > 2

    asyncio.run(main())


def test_a_slow_reader_holds_the_sender_to_the_window():
    async def main():
        async with meeting_place(True) as (invite, far, _), channel_to_host(invite, {}, 5) as near:
            sent = 0
            with contextlib.suppress(TimeoutError):
                while sent < 3 * channels.WINDOW_BYTES:
                    await asyncio.wait_for(far.wait_for_room(), 1)
                    far.send(Packet(DATA, body=bytes(MAX_BODY)))
                    sent += MAX_BODY
            assert sent <= channels.WINDOW_BYTES
            assert near.loss is None

    asyncio.run(main())


@pytest.mark.parametrize(
    ("packets", "reason"),
    [
        ([Packet(DATA, body=bytes(MAX_BODY))] * 1100, "more than it may"),
        ([Packet(HEARTBEAT, body=b"short")], "malformed"),
        ([Packet(HEARTBEAT, body=struct.pack("!QQdd?", 5, 5, 0, 0, False))], "miscounts"),
    ],
)
def test_a_member_that_breaks_the_rules_is_dropped(packets, reason):
    async def main():
        async with meeting_place(False) as (invite, far, _), channel_to_host(invite, {}, 5) as near:
            await exchange(near, far)
            with contextlib.suppress(LinkLostError):
                for packet in packets:
                    await near.link.send(packet)
            while far.loss is None:
                await asyncio.sleep(0.02)
            assert reason in far.loss

    asyncio.run(main())


def test_silence_ends_a_channel_at_both_ends(monkeypatch):
    assert channels.SILENCE_SECONDS + 4 * channels.TICK_SECONDS < 10
    monkeypatch.setattr(channels, "SILENCE_SECONDS", 2)

    async def main():
        async with meeting_place(False) as (invite, far, _):
            with Line(port_of(invite)) as line:
                by_line = Invite(f"ws://127.0.0.1:{line.port}", invite.fingerprint, invite.secret)
                async with channel_to_host(by_line, {}, 5) as near:
                    await exchange(near, far)
                    line.cut()
                    for end in (near, far):
                        with pytest.raises(LinkLostError, match="nothing came from it for 2 s"):
                            await end.receive()

    asyncio.run(main())


@pytest.mark.parametrize("through_relay", [False, True])
def test_a_crowd_of_strangers_is_bounded_and_shuts_nobody_out(through_relay):
    async def main():
        async with meeting_place(through_relay) as (invite, far, links), channel_to_host(invite, {}, 5) as near:
            silent = [
                await asyncio.open_connection("127.0.0.1", port_of(invite))
                for _ in range(handshake_limits.MOST_WAITING + 30)
            ]
            for reader, _ in silent[:30]:
                with contextlib.suppress(ConnectionError):
                    assert await asyncio.wait_for(reader.read(), sockets.HANDSHAKE_SECONDS / 2) == b""
            for garbage in (b"\x16\x03\x03" + random.Random(0).randbytes(5000), bytes(3 * MAX_BODY), "text"):
                async with connect(f"{invite.url}/join/{invite.room}", proxy=None) as stranger:
                    with pytest.raises(ConnectionClosed):
                        await stranger.recv()
                        while True:
                            await stranger.send(garbage)
                            await asyncio.sleep(0.01)
            with pytest.raises((WebSocketException, OSError)):
                await connect(invite.url, additional_headers={f"x{n}": "x" * 4000 for n in range(100)}, proxy=None)
            assert len(links) == 1
            links[0].abort()
            await exchange(near, far)
            for _, writer in silent:
                writer.close()

    asyncio.run(main())


def test_the_relay_limits_rooms_and_keeps_each_for_its_host():
    async def main():
        async with await relay.Relay().listen("127.0.0.1", 0) as server, contextlib.AsyncExitStack() as stack:

            async def answer_to(name):
                url = f"ws://127.0.0.1:{sockets.bound_port(server)}/host/{name}"
                host = await stack.enter_async_context(connect(url, proxy=None))
                with contextlib.suppress(ConnectionClosed):
                    return await host.recv()
                return host.close_code

            assert [await answer_to(name) for name in ("a.one", "a.two", "a.one")] == [
                "ready",
                relay.ROOM_TAKEN,
                "ready",
            ]
            answers = [await answer_to(f"room{number}.x") for number in range(relay.MOST_ROOMS_AN_ADDRESS)]
            assert answers == ["ready"] * (relay.MOST_ROOMS_AN_ADDRESS - 1) + [relay.FULL]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("difference", "refusal"),
    [
        ({"protocol": 1, "version": "0.0.1"}, "Upgrade Potluck on the joiner"),
        ({"torch": "2.4.1+cu121"}, "torch 2.4.1"),
        ({"byteorder": "middle"}, "order a number's bytes differently"),
        ({"ranks": 10**6}, "from 1 to 256 devices"),
        ({"wants": "files"}, "does not share its files"),
        ({"torch": "2.10.0+cu126", "system": "Windows"}, None),
    ],
)
def test_which_machines_the_host_takes(difference, refusal):
    async def main():
        invite = asyncio.get_running_loop().create_future()
        host = asyncio.create_task(Host(Job("unused"), 9).run(Endpoint(listen=("127.0.0.1", 0)), invite.set_result))
        try:
            greeting = {**pooled.about_this_machine(), "ranks": 1, **difference}
            async with channel_to_host(Invite.decode(await invite), greeting, 5) as channel:
                return (await channel.receive()).message()["note"]
        except PotluckError as error:
            return str(error)
        finally:
            host.cancel()
            await asyncio.gather(host, return_exceptions=True)

    assert (refusal or "joined the pool: 2 of 9") in asyncio.run(main())
