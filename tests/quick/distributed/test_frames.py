"""Properties of the pool's parsers."""

import contextlib
import itertools

import fuzz
import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.distributed.pool.frames import DTYPE_SIZES, OPERATIONS, FrameParser, Header
from potluck.distributed.pool.invite import Invite
from potluck.distributed.pool.packets import ProtocolError
from potluck.utils.errors import PotluckError

headers = st.builds(
    Header,
    st.sampled_from(OPERATIONS),
    st.sampled_from(list(DTYPE_SIZES)),
    st.lists(st.integers(0, 4), max_size=3).map(tuple),
    st.integers(0, 2**32 - 1),
    st.integers(0, 2**64 - 1),
)
frames = headers.flatmap(lambda h: st.tuples(st.just(h), st.binary(min_size=h.payload_size, max_size=h.payload_size)))
keys = st.binary(min_size=16, max_size=16)
invites = st.builds(Invite, st.sampled_from(["ws://127.0.0.1:1", "wss://example.org/pool", "ws://[::1]:9"]), keys, keys)


@given(st.lists(frames, max_size=4), st.data())
def test_frames_survive_being_cut_anywhere(sent, data):
    stream = b"".join(header.encode() + payload for header, payload in sent)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(stream))))), len(stream)]
    parser = FrameParser()
    received = [frame for start, end in itertools.pairwise(cuts) for frame in parser.feed(stream[start:end])]
    assert [(frame.header, frame.payload) for frame in received] == sent


@given(frames, st.integers(0), st.integers(1, 255), st.binary())
def test_a_damaged_header_is_refused_or_never_read_as_the_original(frame, where, flip, tail):
    header, payload = frame
    raw = bytearray(header.encode())
    raw[where % len(raw)] ^= flip
    with contextlib.suppress(ProtocolError):
        received = FrameParser().feed(bytes(raw) + payload + tail)
        assert all(len(frame.payload) == frame.header.payload_size for frame in received)
        assert not received or received[0].header != header


def test_an_absurd_size_is_refused_before_any_payload():
    raw = Header("send", "float32", (1,), 0, 0).encode()[:-8] + (2**60).to_bytes(8)
    with pytest.raises(ProtocolError, match="too large"):
        FrameParser().feed(raw)


@given(invites)
def test_an_invite_survives_a_chat_program(invite):
    text = invite.encode()
    assert Invite.decode(text) == Invite.decode(f' "{text[:30].upper()}\r\n  {text[30:]}"\n') == invite


@given(invites, st.integers(0), st.booleans())
def test_a_mistyped_or_cut_invite_is_named(invite, where, is_cut):
    text = invite.encode()
    where %= len(text)
    damaged = text[:where] if is_cut else text[:where] + ("a" if text[where] != "a" else "b") + text[where + 1 :]
    with pytest.raises(PotluckError, match=r"damaged|not an invite"):
        Invite.decode(damaged)


@pytest.mark.parametrize("address", [b"PF\x05\x08\x02\x00", b"host\x1b[2J:80", b"user@host", b"a b:80"])
def test_what_fuzzing_found(address):
    fuzz.check(address)
    with pytest.raises(PotluckError, match="damaged"):
        Invite.decode(Invite(f"ws://{address.decode()}", bytes(16), bytes(16)).encode())
