"""The frames of HTTP/2, as bytes."""

import struct
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache

import hpack

from ..http import SERVER

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = (
    range(10)
)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = 0x3, 0x4

FIRST_WINDOW = 65_535
LARGEST_WINDOW = 2**31 - 1
LARGEST_PAYLOAD = 16_384  # every peer takes this much

HEAD = struct.Struct(">IBI")
"""The length and the type in one number, then the flags, then the stream."""
NUMBER = struct.Struct(">I")
SETTING = struct.Struct(">HI")

_NO_DYNAMIC_TABLE = b"\x20"


class Code(IntEnum):
    NO_ERROR = 0x0
    PROTOCOL_ERROR = 0x1
    INTERNAL_ERROR = 0x2
    REFUSED_STREAM = 0x7
    CANCEL = 0x8


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def content(flags: int, payload: bytes) -> bytes:
    """The payload of a DATA or HEADERS frame, without its padding and priority."""
    if flags & PADDED:
        if not payload or payload[0] >= len(payload):
            raise ValueError("the padding is longer than its frame")
        payload = payload[1 : len(payload) - payload[0]]
    return payload[5:] if flags & HAS_PRIORITY else payload


def response_head(stream: int, status: int, headers: Mapping[str, str]) -> bytes:
    return frame(HEADERS, END_HEADERS, stream, _header_block(status, *headers.items()))


@lru_cache(maxsize=256)
def _header_block(status: int, *headers: tuple[str, str]) -> bytes:
    """Nothing is indexed, so one block is right on every connection."""
    fields = [(":status", str(status)), ("server", SERVER), *headers]
    unindexed = [hpack.NeverIndexedHeaderTuple(name, value) for name, value in fields]
    return _NO_DYNAMIC_TABLE + hpack.Encoder().encode(unindexed, huffman=False)
