"""Server-sent events, as the WHATWG standard frames them: the same result at any split, in linear time."""

import codecs
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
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
"""What precedes an event's data, what follows it, and its fields."""
_DATA = b"data: "
_ERROR: Fields = {b"event": b"error"}  # never usual, so that no reader need look for it there
_OPENING = re.compile(rb"(?:event: [\w.-]{1,80}\r?\n)?data: ")


@lru_cache(256)
def _form(opening: bytes, crlf: bool) -> _Form:
    closing = b"\r\n\r\n" if crlf else b"\n\n"
    name = opening.removeprefix(b"event: ").removesuffix(_DATA).strip()
    return opening, closing, {b"event": name} if name else None


_UNNAMED = _form(_DATA, False)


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
        "usual_fields",
    )

    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self._limit = max_event_bytes
        self._line = bytearray()
        self._data: bytes | None = None
        self._more_data = bytearray()
        self._fields: Fields | None = None
        self._at_start = True
        self._after_cr = False
        self._unaligned = False  # the next read does not simply begin a line
        self._usual: _Form | None = _UNNAMED  # of the last usual read; None while an event is unfinished
        self.usual_fields: Fields | None = None
        """The fields of the events that `split_usual` finds."""

    def feed(self, piece: bytes) -> Iterable[Frame]:
        """The events that the next bytes complete."""
        payloads = self.split_usual(piece)
        return self.feed_unusual(piece) if payloads is None else zip(payloads, repeat(self.usual_fields))

    def split_usual(self, piece: bytes) -> Sequence[bytes] | None:
        """Most reads hold only whole events of one name, each with one line of data, and need no walk.

        Gives their data, or None for any other read, which must then go to `feed_unusual`.
        """
        if self._usual is None:
            return None
        opening, closing, _ = self._usual
        opened = piece.removeprefix(opening)
        inner = opened.removesuffix(closing)
        if opened == piece or inner == opened or len(piece) > self._limit:
            return self._split_in_its_own_form(piece)
        self._at_start = False
        if _LF not in inner and _CR not in inner:
            return (inner,)
        payloads = inner.split(closing + opening)
        joined = b"".join(payloads)
        return None if _LF in joined or _CR in joined else payloads

    def _split_in_its_own_form(self, piece: bytes) -> Sequence[bytes] | None:
        opening = _OPENING.match(piece)
        form = opening and _form(opening[0], piece[-2:] == b"\r\n")
        if not form or form == self._usual or form[2] == _ERROR:
            return None
        self._usual, self.usual_fields = form, form[2]
        return self.split_usual(piece)

    def feed_unusual(self, piece: bytes) -> list[Frame]:
        frames = self._walk(piece)
        if self._data is not None or self._fields is not None or self._unaligned or self._line:
            self._usual = None
        elif self._usual is None:
            self._usual, self.usual_fields = _UNNAMED, None
        return frames

    def _walk(self, piece: bytes) -> list[Frame]:
        if self._unaligned or self._at_start or not piece or piece[-1] != _LF or len(piece) > self._limit:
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
        return () if self._usual else self.feed_unusual(b"\n\n\n")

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


def event_too_large(limit: int) -> TooLarge:
    return TooLarge(f"an event is over the limit of {limit:,} bytes; raise max_event_bytes to accept it")
