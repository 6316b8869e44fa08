"""The internals of websockets' connections. Should they go, links only cost more CPU."""

from typing import Any


def holds_part_of_a_frame(connection: Any) -> bool:
    return bool(getattr(connection.protocol.reader, "buffer", None))


def has_paused_reading(connection: Any) -> bool:
    """websockets does that when its queue of messages is full."""
    return bool(getattr(connection.recv_messages, "paused", False))
