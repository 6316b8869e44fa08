"""What a process group can declare that it does beyond torch's collectives."""

from typing import Any


class BytesBackend:
    """A process group that carries messages of any length. The pool's is one; Gloo's is not."""

    def all_gather_bytes(self, message: bytes, messages: list[bytes], is_header: bool = False) -> Any:
        """Start an all-gather of messages that may differ in length. They are appended to `messages`.

        It fails unless `is_header` is the same on all ranks, so that a header is never taken for data.
        """
        raise NotImplementedError

    def receive_bytes(self, size: int, source: int) -> bytearray:
        """A `recv` on the caller's thread, so that one slow rank does not hold up another's."""
        raise NotImplementedError
