"""The receiving half of HTTP/2: read frames, hand over requests, and break down on command.

A connection is open, then perhaps going away (GOAWAY is sent, later streams are ignored, and it closes
after its last stream), then closed. While it is stalled, frames pile up unread and unsent.
Bytes that break the protocol close it with a GOAWAY that says why.
"""

import asyncio
import math
import struct
from time import monotonic

import hpack

from ..http import MAX_BODY, MAX_HEAD, Handler, HTTPRequest, Link
from ..records import Statistics
from . import frames
from .frames import FIRST_WINDOW, HEAD, LARGEST_WINDOW, NUMBER, SETTING, Code, frame
from .stream import Outbox, Stream


class Http2Connection:
    def __init__(self, link: Link, handle: Handler, max_streams: int, counts: Statistics) -> None:
        self.link = link
        self._handle = handle
        self._max_streams = max_streams
        self._counts = counts
        self._outbox = Outbox(link)
        self._streams = self._outbox.streams
        self._buffer = bytearray()
        self._greeted = False
        self._decoder = hpack.Decoder(max_header_list_size=MAX_HEAD)
        self._unfinished_head: tuple[int, int, bytes] | None = None  # the stream, its flags and its block
        self._last_stream = 0
        self._stream_window = FIRST_WINDOW
        self._unacknowledged = 0
        self._refuses_until = 0.0
        self._stall_timer: asyncio.TimerHandle | None = None
        # No body that we take can fill a window of this size, so only the connection's is ever renewed.
        settings = SETTING.pack(frames.MAX_CONCURRENT_STREAMS, max_streams)
        settings += SETTING.pack(frames.INITIAL_WINDOW_SIZE, LARGEST_WINDOW)
        self._outbox.send(frame(frames.SETTINGS, 0, 0, settings))
        self._widen_window(LARGEST_WINDOW - FIRST_WINDOW)

    def go_away(self, code: Code = Code.NO_ERROR, reason: str = "") -> None:
        payload = NUMBER.pack(self._last_stream) + NUMBER.pack(code) + reason.encode()
        self._outbox.send(frame(frames.GOAWAY, 0, 0, payload))
        self._outbox.close_when_idle = True

    def close(self, code: Code = Code.NO_ERROR, reason: str = "") -> None:
        self.go_away(code, reason)
        self._drop_streams()
        self._outbox.stalled = False
        self._outbox.flush()

    def refuse_streams(self, seconds: float) -> None:
        self._refuses_until = monotonic() + seconds

    def stall(self, seconds: float) -> None:
        self._outbox.stalled = self._outbox.blocked = True
        if self._stall_timer:
            self._stall_timer.cancel()
        if seconds < math.inf:
            self._stall_timer = asyncio.get_running_loop().call_later(seconds, self._end_stall)

    def _end_stall(self) -> None:
        self._outbox.stalled = False
        self.data_received(b"")
        self._outbox.resume()

    def resume_writing(self) -> None:
        self._outbox.resume()

    def connection_lost(self) -> None:
        self._drop_streams()

    def _drop_streams(self) -> None:
        for stream in list(self._streams.values()):
            stream.drop()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        if self._outbox.stalled:
            return
        try:
            self._read_frames()
        except (ValueError, struct.error, hpack.HPACKError) as error:
            self.close(Code.PROTOCOL_ERROR, str(error))

    def _read_frames(self) -> None:
        buffer = self._buffer
        if not self._greeted:
            if not frames.PREFACE.startswith(buffer[: len(frames.PREFACE)]):
                raise ValueError("the connection does not open with the preface of HTTP/2")
            if len(buffer) < len(frames.PREFACE):
                return
            del buffer[: len(frames.PREFACE)]
            self._greeted = True
        while len(buffer) >= HEAD.size and not (self.link.transport.closing or self._outbox.stalled):
            length_and_kind, flags, id = HEAD.unpack_from(buffer)
            length, kind = divmod(length_and_kind, 256)
            if length > frames.LARGEST_PAYLOAD:
                raise ValueError("a frame is too large")
            if len(buffer) < HEAD.size + length:
                return
            payload = bytes(buffer[HEAD.size : HEAD.size + length])
            del buffer[: HEAD.size + length]
            self._on_frame(kind, flags, id & LARGEST_WINDOW, payload)

    def _on_frame(self, kind: int, flags: int, id: int, payload: bytes) -> None:
        if (kind == frames.CONTINUATION) != (self._unfinished_head is not None):
            raise ValueError("CONTINUATION must follow unfinished headers, and nothing else may")
        match kind:
            case frames.DATA:
                self._on_data(flags, id, payload)
            case frames.HEADERS:
                self._unfinished_head = (id, flags, b"")
                self._on_head_fragment(flags, frames.content(flags, payload))
            case frames.CONTINUATION:
                self._on_head_fragment(flags, payload)
            case frames.WINDOW_UPDATE:
                self._on_window_update(id, NUMBER.unpack(payload)[0] & LARGEST_WINDOW)
            case frames.RST_STREAM if id in self._streams:
                self._streams[id].drop()
                self._outbox.flush()  # it may have been the last before closing
            case frames.SETTINGS if not flags & frames.ACK:
                self._on_settings(dict(SETTING.iter_unpack(payload)))
            case frames.PING if not flags & frames.ACK:
                self._outbox.send(frame(frames.PING, frames.ACK, 0, payload))

    def _on_head_fragment(self, flags: int, fragment: bytes) -> None:
        assert self._unfinished_head
        id, first_flags, block = self._unfinished_head
        block += fragment
        if len(block) > MAX_HEAD:
            raise ValueError("the headers are too large")
        if not flags & frames.END_HEADERS:
            self._unfinished_head = (id, first_flags, block)
            return
        self._unfinished_head = None
        fields = self._decoder.decode(block, raw=True)  # even for a refused stream: later ones refer to it
        if id > self._last_stream:
            self._open(id, {name.decode("latin-1"): value.decode("latin-1") for name, value in fields})
        if first_flags & frames.END_STREAM and id in self._streams:
            self._hand_over(self._streams[id])

    def _open(self, id: int, fields: dict[str, str]) -> None:
        if self._outbox.close_when_idle:
            self._counts.streams_refused += 1
            return
        if ":method" not in fields or ":path" not in fields:
            raise ValueError("a request needs :method and :path")
        headers = {name: value for name, value in fields.items() if not name.startswith(":")}
        headers.setdefault("host", fields.get(":authority", ""))
        request = HTTPRequest(fields[":method"], fields[":path"], headers)
        self._last_stream = id
        stream = self._streams[id] = Stream(self._outbox, id, self._stream_window, request)
        if len(self._streams) > self._max_streams or monotonic() < self._refuses_until:
            self._counts.streams_refused += 1
            stream.refuse()

    def _on_data(self, flags: int, id: int, payload: bytes) -> None:
        self._unacknowledged += len(payload)
        if self._unacknowledged > LARGEST_WINDOW // 2:
            self._widen_window(self._unacknowledged)
            self._unacknowledged = 0
        stream = self._streams.get(id)
        if stream is None:
            return
        stream.received += frames.content(flags & frames.PADDED, payload)
        if len(stream.received) > MAX_BODY:
            stream.reset(Code.PROTOCOL_ERROR)
        elif flags & frames.END_STREAM:
            self._hand_over(stream)

    def _hand_over(self, stream: Stream) -> None:
        request, stream.request = stream.request, None
        if request is None:
            raise ValueError("a stream has ended twice")
        request.body = bytes(stream.received)
        stream.received.clear()
        self._handle(stream, request)

    def _on_window_update(self, id: int, increment: int) -> None:
        if id == 0:
            self._outbox.window += increment
            self._outbox.resume()
        elif id in self._streams:
            self._streams[id].window += increment
            self._streams[id].drain()

    def _on_settings(self, settings: dict[int, int]) -> None:
        window = settings.get(frames.INITIAL_WINDOW_SIZE, self._stream_window)
        for stream in self._streams.values():
            stream.window += window - self._stream_window
        self._stream_window = window
        self._outbox.send(frame(frames.SETTINGS, frames.ACK, 0))
        self._outbox.resume()

    def _widen_window(self, increment: int) -> None:
        self._outbox.send(frame(frames.WINDOW_UPDATE, 0, 0, NUMBER.pack(increment)))
