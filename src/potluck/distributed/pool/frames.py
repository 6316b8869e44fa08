"""Frames: one tensor between two ranks, with the operation, dtype and shape that give it meaning."""

import math
import struct
from dataclasses import dataclass

from potluck.distributed.pool.packets import ProtocolError

# Positions in these two tables are the wire format: only append.
OPERATIONS = (
    "all_reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "barrier",
    "send",
    "gather",
    "scatter",
    "reduce",
    "post",
    "all_to_all",
    "partial_sum",
    "header",
)
DTYPE_SIZES = {
    "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8, "bool": 1,
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16,
}  # fmt: skip
MAX_DIMENSIONS = 16
MAX_PAYLOAD = 1 << 34

_DTYPES = tuple(DTYPE_SIZES)
_MAGIC = b"PF"
_FIXED = struct.Struct("!2sBBBIQ")


@dataclass(frozen=True)
class Header:
    operation: str
    dtype: str
    shape: tuple[int, ...]
    group: int
    #: The collective's number within its group, or a send's tag.
    sequence: int

    @property
    def payload_size(self) -> int:
        return math.prod(self.shape) * DTYPE_SIZES[self.dtype]

    def encode(self) -> bytes:
        if self.dtype not in DTYPE_SIZES or len(self.shape) > MAX_DIMENSIONS or self.payload_size > MAX_PAYLOAD:
            raise ProtocolError(f"a pool cannot carry {self}")
        codes = OPERATIONS.index(self.operation), _DTYPES.index(self.dtype), len(self.shape)
        return _FIXED.pack(_MAGIC, *codes, self.group, self.sequence) + struct.pack(f"!{len(self.shape)}Q", *self.shape)

    def __str__(self) -> str:
        return f"{self.operation} of {self.dtype} {list(self.shape)}"


@dataclass(frozen=True)
class Frame:
    header: Header
    payload: bytearray


class FrameParser:
    """Turns one rank's bytes, cut anywhere, into frames. It holds only bytes that have really arrived."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._header: Header | None = None

    def feed(self, data: bytes) -> list[Frame]:
        self._buffer += data
        frames: list[Frame] = []
        while True:
            self._header = self._header or self._take_header()
            if self._header is None or len(self._buffer) < self._header.payload_size:
                return frames
            size = self._header.payload_size
            payload, self._buffer = self._buffer, self._buffer[size:]
            del payload[size:]
            frames.append(Frame(self._header, payload))
            self._header = None

    def _take_header(self) -> Header | None:
        if len(self._buffer) < _FIXED.size:
            return None
        magic, operation, dtype, dimensions, group, sequence = _FIXED.unpack_from(self._buffer)
        if magic != _MAGIC or operation >= len(OPERATIONS) or dtype >= len(_DTYPES) or dimensions > MAX_DIMENSIONS:
            raise ProtocolError("a frame's header is malformed")
        end = _FIXED.size + 8 * dimensions
        if len(self._buffer) < end:
            return None
        shape = struct.unpack_from(f"!{dimensions}Q", self._buffer, _FIXED.size)
        header = Header(OPERATIONS[operation], _DTYPES[dtype], shape, group, sequence)
        if header.payload_size > MAX_PAYLOAD or any(size > MAX_PAYLOAD for size in shape):
            raise ProtocolError(f"a frame is too large: {header}")
        # A copy, not `del`, so that the payload starts at an aligned address.
        self._buffer = self._buffer[end:]
        return header
