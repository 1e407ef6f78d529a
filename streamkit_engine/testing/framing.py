"""Events into the pieces of a body, in any of the ways that the standards allow."""

import re
import zlib

from .faults import FaultKind
from .http import Channel

_UNKNOWN_EVENT = b'event: novelty\ndata: {"type":"novelty","novelty":{"seen":false}}\n\n'


class Framing:
    def __init__(self, quirks: frozenset[str], channel: Channel) -> None:
        self._frame = channel.framer(bytewise=FaultKind.SPLIT_BYTES in quirks)
        self._quirks = quirks
        self._start = b"\xef\xbb\xbf" if FaultKind.BOM in quirks else b""
        self._gzip = zlib.compressobj(wbits=31) if FaultKind.GZIP in quirks else None
        self.encode = self._encode if quirks else self._frame
        self.headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        if self._gzip:
            self.headers["content-encoding"] = "gzip"

    def _encode(self, events: bytes) -> bytes:
        if not events:
            return b""
        quirks = self._quirks
        if FaultKind.UNKNOWN_EVENTS in quirks:
            events = _UNKNOWN_EVENT + re.sub(rb'(?m)^data: \{"', b'data: {"novelty":[1],"', events)
        if FaultKind.MULTILINE_DATA in quirks:
            events = re.sub(rb"(?m)^data: \{", b"data: {\ndata: ", events)
        if FaultKind.COMMENTS in quirks:
            events = b": PROCESSING\n\n" + re.sub(rb"(?m)^data:", b": data: {}\ndata:", events)
        if FaultKind.NO_SPACE in quirks:
            events = re.sub(rb"(?m)^(data|event|id): ", rb"\1:", events)
        if FaultKind.CR in quirks or FaultKind.CRLF in quirks:
            events = re.sub(rb"\r?\n", b"\r" if FaultKind.CR in quirks else b"\r\n", events)
        events, self._start = self._start + events, b""
        if self._gzip:
            events = self._gzip.compress(events) + self._gzip.flush(zlib.Z_SYNC_FLUSH)
        return self._frame(events)

    def end(self) -> bytes:
        return self._frame(self._gzip.flush()) if self._gzip else b""
