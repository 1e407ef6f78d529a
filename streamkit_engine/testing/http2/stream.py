"""The sending half of HTTP/2: the frames that wait for a socket, and each stream's share of it.

A stream's bytes become frames at once while both its window and the connection's have room, and the
socket is keeping up. Otherwise they wait in the stream's `unsent`, which holds back its reply, and the
stream is listed in `Outbox.waiting`. A stream is in `Outbox.streams` until it has sent its end, or
either side has reset it.
"""

import asyncio
from collections.abc import Callable, Mapping

from ..http import Channel, HTTPRequest, Link
from .frames import (
    DATA,
    END_STREAM,
    FIRST_WINDOW,
    HEAD,
    LARGEST_PAYLOAD,
    NUMBER,
    RST_STREAM,
    Code,
    frame,
    response_head,
)

_pack_head = HEAD.pack


class Outbox:
    """The frames of one turn of the loop leave in one write, as they do from a real server."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.streams: dict[int, Stream] = {}
        self.waiting: dict[int, Stream] = {}
        self.window = FIRST_WINDOW
        self.blocked = False
        """The socket is behind, or the connection is stalled."""
        self.stalled = False
        self.close_when_idle = False
        self._frames: list[bytes] = []
        self._call_soon = asyncio.get_running_loop().call_soon

    def send(self, frames: bytes) -> None:
        if not self._frames:
            self._call_soon(self.flush)
        self._frames.append(frames)

    def flush(self) -> None:
        transport = self.link.transport
        if self._frames and not self.stalled:
            transport.write(b"".join(self._frames))
            self._frames.clear()
        self.blocked = self.stalled or bool(transport.unsent)
        if self.close_when_idle and not (self.streams or self.stalled or transport.closing):
            transport.close()

    def resume(self) -> None:
        """Let the waiting streams send what now fits."""
        self.flush()
        for stream in list(self.waiting.values()):
            if self.blocked or self.window <= 0:
                break
            stream.drain()


class Stream(Channel):
    """One request and its response. It is its own `transport`."""

    version = "2"

    def __init__(self, outbox: Outbox, id: int, window: int, request: HTTPRequest) -> None:
        super().__init__(outbox.link)
        self.transport = self
        self.window = window
        self.request: HTTPRequest | None = request
        """Until all of it has come."""
        self.received = bytearray()
        self.closing = False
        self.unsent = bytearray()
        self._outbox = outbox
        self._id = id
        self._largest = LARGEST_PAYLOAD
        self._last_frame: bytes | None = None
        """What is to follow `unsent`, once the response is over."""

    def write(self, data: bytes) -> None:
        """The hot path: once per token."""
        outbox, size = self._outbox, len(data)
        if self.closing or not size:
            return
        if (
            self.unsent
            or outbox.blocked
            or size > self._largest
            or size > self.window
            or size > outbox.window
        ):
            self.unsent += data
            self.drain()
        else:
            self.window -= size
            outbox.window -= size
            outbox.send(_pack_head(size << 8, 0, self._id) + data)

    def drain(self) -> None:
        outbox, unsent = self._outbox, self.unsent
        room = 0 if outbox.blocked else max(0, min(len(unsent), self.window, outbox.window))
        for start in range(0, room, self._largest):
            outbox.send(frame(DATA, 0, self._id, bytes(unsent[start : min(start + self._largest, room)])))
        del unsent[:room]
        self.window -= room
        outbox.window -= room
        outbox.waiting.pop(self._id, None)  # if it must wait on, then behind the others
        if unsent:
            outbox.waiting[self._id] = self
        elif self._last_frame:
            outbox.send(self._last_frame)
            self.drop()
        elif self.on_writable:
            asyncio.get_running_loop().call_soon(self.on_writable)
            self.on_writable = None

    def respond(self, status: int, body: bytes, headers: Mapping[str, str]) -> None:
        headers = {"content-type": "application/json", **headers, "content-length": str(len(body))}
        self._outbox.send(response_head(self._id, status, headers))
        self.end(body)

    def framer(self, *, bytewise: bool) -> Callable[[bytes], bytes]:
        if bytewise:
            self._largest = 1
        return bytes  # frames are made on writing, when the windows are known

    def begin(self, headers: Mapping[str, str], framed: bytes, *, end: bool = False) -> None:
        self._outbox.send(response_head(self._id, 200, headers))
        if end:
            self.end(framed)
        else:
            self.write(framed)

    def end(self, framed: bytes) -> None:
        self.write(framed)
        self._finish_with(frame(DATA, END_STREAM, self._id))

    def close(self) -> None:
        """Give up the response, once everything written has been sent."""
        self._finish_with(frame(RST_STREAM, 0, self._id, NUMBER.pack(Code.CANCEL)))

    def refuse(self) -> None:
        self.reset(Code.REFUSED_STREAM)

    def reset(self, code: Code = Code.INTERNAL_ERROR) -> None:
        if self._id in self._outbox.streams:
            self._outbox.send(frame(RST_STREAM, 0, self._id, NUMBER.pack(code)))
            self.drop()

    def drop(self) -> None:
        """Forget the stream, which sends nothing more."""
        self.closing = True
        self.unsent.clear()
        del self._outbox.streams[self._id]
        self._outbox.waiting.pop(self._id, None)
        if self.on_lost:
            self.on_lost()

    def _finish_with(self, last_frame: bytes) -> None:
        if not self.closing:
            self.closing, self._last_frame = True, last_frame
            self.drain()
