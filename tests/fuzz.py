"""Fuzzes the parsers that read another machine's bytes: `pip install atheris; python tests/fuzz.py -max_total_time=60`.

test_frames.py runs `check` on the inputs that this has found.
"""

import base64
import contextlib
import sys
import zlib


def check(data):
    """Each parser must accept the bytes, or refuse them with its own error."""
    from potluck.distributed.pool import packets
    from potluck.distributed.pool.frames import FrameParser
    from potluck.distributed.pool.invite import PREFIX, Invite
    from potluck.launcher.fetch import Listing
    from potluck.utils.errors import PotluckError

    with contextlib.suppress(packets.ProtocolError):
        parser = FrameParser()
        for frame in parser.feed(data[:9]) + parser.feed(data[9:]):
            assert len(frame.payload) == frame.header.payload_size
            assert frame.header.encode() in data
    with contextlib.suppress(packets.ProtocolError):
        packets.parse_header(data[: packets.HEADER.size].ljust(packets.HEADER.size))
        packets.Packet(packets.CONTROL, body=data).message()
    with contextlib.suppress(PotluckError):
        Listing.parse(data)
    # With a right checksum too, or nothing would get past it.
    body = bytes(32) + data
    sealed = PREFIX + base64.b32encode(body + zlib.crc32(body).to_bytes(4)).decode().rstrip("=")
    for text in (data.decode(errors="surrogateescape"), sealed):
        with contextlib.suppress(PotluckError):
            invite = Invite.decode(text)
            check_invite(invite)


def check_invite(invite):
    from websockets.uri import parse_uri

    assert invite.url.isprintable()
    assert type(invite).decode(invite.encode()) == invite
    assert parse_uri(f"{invite.url}/join/x").path.endswith("/join/x")


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["potluck", "urllib"]):
        check(b"")
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
