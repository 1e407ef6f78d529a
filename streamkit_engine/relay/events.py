"""A stream's bytes as whole events, each exactly as it came."""

import codecs
import re

from ..adapters.formats.dialect import Event
from ..adapters.framing import MAX_EVENT_BYTES, STRAY, SSEParser, event_too_large
from ..runtime.json import loads

# The end of a line, and an empty one. A CR that ends the input may yet be half of a CRLF.
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r\n|\n\r(?=[^\n])|\r\r")
_LONGEST_BLANK_LINE = 3
_NAME_LINE = re.compile(rb"event:[^\r\n]*\r?\n")


class Splitter:
    """Cuts a stream after each blank line, in linear time. Only a byte order mark is left out."""

    __slots__ = ("_at_start", "rest")

    def __init__(self) -> None:
        self.rest = bytearray()
        """The event that has not ended yet."""
        self._at_start = True

    def feed(self, data: bytes) -> list[bytes]:
        rest = self.rest
        searched = max(len(rest) - _LONGEST_BLANK_LINE, 0)
        rest += data
        if self._at_start and len(rest) >= len(codecs.BOM_UTF8):
            self._at_start = False
            if rest.startswith(codecs.BOM_UTF8):  # the SDKs would lose the first event to it
                del rest[: len(codecs.BOM_UTF8)]
        events, start = [], 0
        for end in [found.end() for found in _BLANK_LINE.finditer(rest, searched)]:
            events.append(bytes(rest[start:end]))
            start = end
        del rest[:start]
        self._at_start &= not events
        if len(rest) > MAX_EVENT_BYTES:
            raise event_too_large(MAX_EVENT_BYTES)
        return events


def payload(raw: bytes) -> bytes | None:
    """An event's data. Empty if it has none, as a comment has not, and None if it is not SSE at all."""
    opening, found, rest = raw.partition(b"data: ")
    lines = rest.rstrip(b"\r\n").splitlines()
    if found and len(lines) == 1 and (not opening or _NAME_LINE.fullmatch(opening)):
        return lines[0]
    parser = SSEParser()
    frames = [*parser.feed(raw), *parser.flush()]
    if frames and all(fields is STRAY for _, fields in frames):
        return None
    return b"".join(data for data, fields in frames if fields is not STRAY)


def json_object(data: bytes | None) -> Event | None:
    try:
        value = loads(data) if data and data.lstrip()[:1] == b"{" else None
    except (ValueError, RecursionError):
        return None
    return value


def event_in(raw: bytes) -> Event | None:
    return json_object(payload(raw))
