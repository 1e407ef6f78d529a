"""HTTP/1.1 on httptools, so that a token is one write to the caller's socket, with no task in between.

    idle --a request begins--> reading --it has all come--> answering --the reply ends--> idle

A connection that is idle, or stuck while reading, is closed after a while. One request is answered at a time:
any that a client sends ahead wait their turn, and reading stops meanwhile.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Protocol

import httptools

from ..call import Caller, Headers, header
from .access import Denied

MAX_HEAD_BYTES = 2**16
MAX_BODY_BYTES = 256 * 2**20
_IDLE_SECONDS = 120  # longer than clients keep theirs, so that it is they who close
_UNREAD_BYTES = 2**16  # in our buffer, beyond the kernel's, at which a caller counts as behind
_LINGER_SECONDS = 2  # to take the rest of a refused request, since closing on it would wipe out the refusal
_PHRASES = {status.value: status.phrase for status in HTTPStatus}

Respond = Callable[[bytes, Caller], None]
"""Takes a request's body, and sees to its reply."""


class Site(Protocol):
    """What the connections serve."""

    connections: "set[HTTPConnection]"

    def admit(self, method: str, target: str, headers: Headers) -> Respond:
        """Look at a request's head, before its body is read. It raises `Denied`."""

    def deny(self, method: str, target: str, denied: Denied, caller: Caller) -> None: ...


class Reply(Caller):
    """One reply on a connection. Once it has ended, or the caller has left, it takes nothing more."""

    __slots__ = ("_can_chunk", "_chunks_to", "_connection", "_head", "_is_head", "_plain_to", "keeps_alive")

    def __init__(self, connection: "HTTPConnection", method: str, version: str, keeps_alive: bool) -> None:
        super().__init__()
        self._connection: HTTPConnection | None = connection
        self._is_head, self._can_chunk = method == "HEAD", version == "1.1"
        self.keeps_alive = keeps_alive and self._can_chunk
        self._head = b""  # which goes with the first of the body
        self._chunks_to: Callable[[bytes], None] | None = None
        self._plain_to: Callable[[bytes], None] | None = None

    def begin(self, status: int, headers: Headers, length: int | None = None) -> None:
        if self._connection is None:
            return
        lines = [f"HTTP/1.1 {status} {_PHRASES.get(status, 'Unknown')}", *map(": ".join, headers)]
        has_body = not self._is_head and status not in (204, 304)
        if has_body and length is not None:
            lines.append(f"content-length: {length}")
        if has_body and length is None and self._can_chunk:
            lines.append("transfer-encoding: chunked")
            self._chunks_to = self._write_with_head
        elif has_body:
            self._plain_to = self._write_with_head
        if not self.keeps_alive:
            lines.append("connection: close")
        self._head = "\r\n".join([*lines, "", ""]).encode("latin-1")

    def _write_with_head(self, data: bytes) -> None:
        assert self._connection
        write, head, self._head = self._connection.transport.write, self._head, b""
        self._chunks_to, self._plain_to = self._chunks_to and write, self._plain_to and write
        write(head + data)

    def write(self, data: bytes) -> None:
        self.spoke = True
        try:
            if self._chunks_to and data:
                self._chunks_to(b"%x\r\n%b\r\n" % (len(data), data))
            elif self._plain_to:
                self._plain_to(data)
        except RuntimeError:  # uvloop has closed the socket, and will tell the connection in a moment
            self._chunks_to = self._plain_to = None

    def end(self) -> None:
        self._close(b"0\r\n\r\n" if self._chunks_to else b"")

    def abort(self) -> None:
        self.keeps_alive = False
        self._close(b"")

    def _close(self, last: bytes) -> None:
        connection = self._connection
        if connection:
            self._detach()
            connection.finish(self._head + last, self.keeps_alive)

    def leave(self) -> None:
        self._detach()
        self.scope.cancel()

    def _detach(self) -> None:
        self._connection = self._chunks_to = self._plain_to = None


class HTTPConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, site: Site) -> None:
        self._site = site
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._waiting: deque[tuple[Respond, bytes, Reply]] = deque()
        self._reply: Reply | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_behind = self._is_last = False
        self._received = 0
        self._respond: Respond | None = None  # None until a request's head has been admitted
        self.on_message_begin()
        self._is_reading = False

    # asyncio calls these.

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.set_write_buffer_limits(_UNREAD_BYTES)
        self._site.connections.add(self)
        self._close_if_silent()

    def connection_lost(self, error: Exception | None) -> None:
        self._parser = None
        self._waiting.clear()
        self._set_timer(None)
        if self._reply:
            self._reply.leave()
        self._site.connections.discard(self)

    def pause_writing(self) -> None:
        self._is_behind = True
        if self._reply:
            self._reply.behind = True

    def resume_writing(self) -> None:
        self._is_behind = False
        if self._reply:
            self._reply.catch_up()
        else:
            self._answer_next()

    def data_received(self, data: bytes) -> None:
        self._received += 1
        try:
            self._parse(data)
        except Denied as denied:
            self._refuse(denied)
        self._answer_next()

    def _parse(self, data: bytes) -> None:
        if self._parser is None:
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._parse_without_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, Denied):
                raise error.__context__ from None
            raise Denied(400, "the request is not valid HTTP/1.1") from None
        else:
            # httptools keeps a header to itself until it has all come.
            self._head_bytes += len(data) if self._is_reading and not self._respond else 0
            if self._head_bytes > 8 * MAX_HEAD_BYTES:
                raise _head_too_large()

    def _parse_without_upgrade(self, rest: bytes) -> None:
        """Java's client always offers HTTP/2. We may ignore that, but httptools then skips the body."""
        if self._method == "CONNECT" or "websocket" in (header(self._headers, "upgrade") or "").lower():
            raise Denied(426, "it speaks only plain HTTP/1.1")
        lines = [": ".join(each) for each in self._headers if each[0] != "upgrade"]
        head = "\r\n".join([f"{self._method} {self._target} HTTP/1.1", *lines, "", ""])
        self._parser = httptools.HttpRequestParser(self)
        self._parse(head.encode("latin-1") + rest)

    # httptools calls these.

    def on_message_begin(self) -> None:
        self._method = self._target = ""
        self._headers: Headers = []
        self._body: list[bytes] = []
        self._room, self._head_bytes = MAX_HEAD_BYTES, 0
        self._is_reading = True

    def on_url(self, url: bytes) -> None:
        self._target += url.decode("latin-1")
        self._count_head(len(url))

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._respond:  # or it is a trailer
            self._headers.append((name.decode("latin-1").lower(), value.decode("latin-1").strip()))
        self._count_head(len(name) + len(value))

    def _count_head(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise _head_too_large()

    def on_headers_complete(self) -> None:
        assert self._parser
        self._method = self._parser.get_method().decode()
        if self._parser.should_upgrade():
            return
        self._respond = self._site.admit(self._method, self._target, self._headers)
        self._room = MAX_BODY_BYTES
        if int(header(self._headers, "content-length") or 0) > self._room:
            raise _body_too_large()
        if (header(self._headers, "expect") or "").lower() == "100-continue" and not self._reply:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._body.append(body)
        self._room -= len(body)
        if self._room < 0:
            raise _body_too_large()

    def on_message_complete(self) -> None:
        assert self._parser
        if self._respond:
            reply = Reply(
                self, self._method, self._parser.get_http_version(), self._parser.should_keep_alive()
            )
            self._waiting.append((self._respond, b"".join(self._body), reply))
            self._respond, self._body, self._headers, self._is_reading = None, [], [], False

    # Replies.

    def _refuse(self, denied: Denied) -> None:
        method, target = self._method, self._target
        self._parser, self._body, self._is_reading = None, [], False

        def respond(body: bytes, caller: Caller) -> None:
            self._site.deny(method, target, denied, caller)

        self._waiting.append((respond, b"", Reply(self, method, "1.1", keeps_alive=False)))

    def _answer_next(self) -> None:
        if self._waiting and not (self._reply or self._is_behind):
            respond, body, reply = self._waiting.popleft()
            self._reply = reply
            reply.keeps_alive &= not self._is_last
            self._set_timer(None)
            respond(body, reply)
        if not self.transport.is_closing():
            (self.transport.pause_reading if self._waiting else self.transport.resume_reading)()

    def finish(self, last: bytes, keeps_alive: bool) -> None:
        """The reply in hand has ended."""
        self._reply = None
        if self.transport.is_closing():
            return
        if last:
            self.transport.write(last)
        if keeps_alive and not self._is_last:
            self._close_if_silent()
            if self._waiting:
                asyncio.get_running_loop().call_soon(self._answer_next)
            return
        self._waiting.clear()
        if self._parser is None and not self.transport.is_closing():  # a refused request may still be coming
            self.transport.write_eof()
            self._set_timer(_LINGER_SECONDS, self.transport.close)
        else:
            self.transport.close()

    def close_when_idle(self) -> None:
        """Take no request after any that has begun."""
        self._is_last = True
        if not (self._reply or self._waiting or self._is_reading):
            self.transport.close()

    def _close_if_silent(self, received_before: int = -1) -> None:
        if self._received == received_before:
            self.transport.close()
        else:
            self._set_timer(_IDLE_SECONDS, self._close_if_silent, self._received)

    def _set_timer(self, seconds: float | None, *call: Any) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, *call)


def _head_too_large() -> Denied:
    return Denied(431, f"the request's head is over the limit of {MAX_HEAD_BYTES:,} bytes")


def _body_too_large() -> Denied:
    return Denied(413, f"the request's body is over the limit of {MAX_BODY_BYTES:,} bytes")
