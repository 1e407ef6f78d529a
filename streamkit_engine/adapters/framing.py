"""Server-sent events, as the WHATWG standard frames them: the same result at any split, in linear time."""

import codecs
from collections.abc import Iterable
from itertools import repeat

from ..errors import TooLarge

MAX_EVENT_BYTES = 64 * 2**20
_LF, _CR = b"\n\r"

Fields = dict[bytes, bytes]
Frame = tuple[bytes, Fields | None]
"""An event's data, and its `event`, `id` and `retry` fields if it has any."""

STRAY: Fields = {}
"""Stands for the fields of a line that is no part of the standard, such as a bare JSON error."""

_Form = tuple[bytes, bytes, Fields | None]
"""What precedes an event's data, what lies between the data of two such events, and their fields."""
_UNNAMED: _Form = b"data: ", b"\n\ndata: ", None


class SSEParser:
    __slots__ = (
        "_after_cr",
        "_at_start",
        "_data",
        "_fields",
        "_limit",
        "_line",
        "_more_data",
        "_unaligned",
        "_usual",
    )

    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self._limit = max_event_bytes
        self._line = bytearray()
        self._data: bytes | None = None
        self._more_data = bytearray()
        self._fields: Fields | None = None
        self._at_start = True
        self._after_cr = False
        self._unaligned = True  # the next read does not simply begin a line
        self._usual: _Form | None = None  # of the last event; None while one is unfinished

    def feed(self, piece: bytes) -> Iterable[Frame]:
        # Most reads hold only whole events that open as the last one did, and need no walk by the line.
        if self._usual is not None:
            opening, between, fields = self._usual
            inner = piece.removeprefix(opening).removesuffix(b"\n\n")
            if len(inner) + len(between) == len(piece) <= self._limit and _CR not in inner:
                if _LF not in inner:
                    return ((inner, fields),)
                payloads = inner.split(between)
                if _LF not in b"".join(payloads):
                    return zip(payloads, repeat(fields))
        frames = self._walk(piece)
        whole = frames and self._data is None and self._fields is None and not self._unaligned
        self._usual = _form(frames[-1][1]) if whole else None
        return frames

    def _walk(self, piece: bytes) -> list[Frame]:
        if self._unaligned or not piece or piece[-1] != _LF or len(piece) > self._limit:
            lines = self._whole_lines(piece)
        else:
            lines = piece.splitlines()
        frames: list[Frame] = []
        data = self._data
        for line in lines:
            if not line:
                if data is not None:
                    if self._more_data:
                        data += self._more_data
                        self._more_data.clear()
                    frames.append((data, self._fields))
                    data = self._fields = None
                elif self._fields:
                    self._fields.pop(b"event", None)
                continue
            name, _, value = line.partition(b": ")
            if name != b"data":
                if name != b"event":
                    name, _, value = line.partition(b":")
                    value = value.removeprefix(b" ")
                if name != b"data":
                    if name == b"event" or (name == b"id" and 0 not in value) or name == b"retry":
                        self._fields = self._fields or {}
                        self._fields[name] = value
                    elif name:
                        frames.append((line, STRAY))
                    continue
            if data is None:
                data = value
            else:
                self._more_data += b"\n" + value
                self._check(len(data) + len(self._more_data))
        self._data = data
        return frames

    def flush(self) -> Iterable[Frame]:
        """What the input left unfinished, which may have been cut anywhere."""
        return self.feed(b"\n\n\n")

    def _whole_lines(self, piece: bytes) -> list[bytes]:
        if self._at_start:
            piece = bytes(self._line) + piece
            if len(piece) < len(codecs.BOM_UTF8) and codecs.BOM_UTF8.startswith(piece):
                self._line[:] = piece
                return []
            self._line.clear()
            self._at_start = False
            piece = piece.removeprefix(codecs.BOM_UTF8)
        if not piece:
            return []
        lines = piece.splitlines()
        if self._after_cr and piece[0] == _LF:
            del lines[0]
        self._after_cr = piece[-1] == _CR
        rest = b"" if self._after_cr or piece[-1] == _LF else lines.pop()
        if lines and self._line:
            lines[0] = b"".join((self._line, lines[0]))
            self._line.clear()
        self._line += rest
        self._check(max([len(self._line), *map(len, lines)]))
        self._unaligned = self._after_cr or bool(self._line)
        return lines

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise event_too_large(self._limit)


def _form(fields: Fields | None) -> _Form:
    if not fields or len(fields) > 1 or b"event" not in fields:
        return _UNNAMED
    opening = b"event: %b\ndata: " % fields[b"event"]
    return opening, b"\n\n" + opening, fields


def event_too_large(limit: int) -> TooLarge:
    return TooLarge(f"an event is over the limit of {limit:,} bytes; raise max_event_bytes to accept it")
