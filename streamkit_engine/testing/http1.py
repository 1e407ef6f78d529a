"""Just enough of an HTTP/1.1 server."""

import asyncio
from collections.abc import Callable, Mapping
from http.client import responses

from .http import MAX_BODY, MAX_HEAD, SERVER, Channel, Handler, HTTPRequest, Link, dump

_LAST_CHUNK = b"0\r\n\r\n"


class Http1Connection(Channel):
    """Hands over one request at a time, and reads the next once the response has ended."""

    version = "1.1"

    def __init__(self, link: Link, handle: Handler) -> None:
        super().__init__(link)
        self.transport = link.transport
        self._handle = handle
        self._buffer = bytearray()
        self._chunks = bytearray()
        self._request: HTTPRequest | None = None
        self._responding = False
        self._keep_alive = True

    def connection_lost(self) -> None:
        if self.on_lost:
            self.on_lost()

    def resume_writing(self) -> None:
        waiting, self.on_writable = self.on_writable, None
        if waiting:
            asyncio.get_running_loop().call_soon(waiting)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        if self._responding or self.transport.closing:
            return
        try:
            request = self._read_request()
        except ValueError as error:
            self._keep_alive = False
            self.respond(400, dump({"error": {"message": f"Malformed HTTP: {error}"}}), {})
            return
        if request:
            self._request, self._responding = None, True
            self._handle(self, request)

    def _read_request(self) -> HTTPRequest | None:
        request = self._request = self._request or self._read_head()
        if request is None:
            return None
        if request.headers.get("transfer-encoding", "").lower() == "chunked":
            body = self._read_chunks()
        else:
            body = self._take(_size(request.headers.get("content-length", "0"), 10))
        if body is None:
            return None
        request.body = body
        return request

    def _read_head(self) -> HTTPRequest | None:
        end = self._buffer.find(b"\r\n\r\n", 0, MAX_HEAD)
        if end < 0:
            if len(self._buffer) > MAX_HEAD:
                raise ValueError("the headers are too large")
            if self._buffer[:1] == b"\x16":
                raise ValueError("this port does not speak TLS")
            return None
        start, *lines = self._buffer[:end].decode("latin-1").split("\r\n")
        del self._buffer[: end + 4]
        method, target, version = start.split(" ")
        headers = {name.lower(): value.strip() for name, value in (line.split(":", 1) for line in lines)}
        self._keep_alive = version == "HTTP/1.1" and headers.get("connection", "").lower() != "close"
        if headers.get("expect", "").lower() == "100-continue":
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return HTTPRequest(method, target, headers)

    def _read_chunks(self) -> bytes | None:
        while (line_end := self._buffer.find(b"\r\n")) >= 0:
            size = _size(self._buffer[:line_end].partition(b";")[0].decode(), 16, len(self._chunks))
            if (chunk := self._take(line_end + size + 4)) is None:
                break
            self._chunks += chunk[line_end + 2 : -2]
            if not size:
                body, self._chunks = bytes(self._chunks), bytearray()
                return body
        return None

    def _take(self, size: int) -> bytes | None:
        if len(self._buffer) < size:
            return None
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken

    def respond(self, status: int, body: bytes, headers: Mapping[str, str]) -> None:
        headers = {"content-type": "application/json", **headers}
        self.transport.write(self._head(status, headers, f"content-length: {len(body)}") + body)
        self._await_next_request()

    def framer(self, *, bytewise: bool) -> Callable[[bytes], bytes]:
        return _chunk_each_byte if bytewise else _chunk

    def begin(self, headers: Mapping[str, str], framed: bytes, *, end: bool = False) -> None:
        opening = self._head(200, headers, "transfer-encoding: chunked") + framed
        if end:
            self.end(opening)
        else:
            self.transport.write(opening)

    def end(self, framed: bytes) -> None:
        self.transport.write(framed + _LAST_CHUNK)
        self._await_next_request()

    def refuse(self) -> None:
        self.transport.close()

    def _head(self, status: int, headers: Mapping[str, str], length: str) -> bytes:
        lines = [f"HTTP/1.1 {status} {responses.get(status, 'Error')}", f"server: {SERVER}", length]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        if not self._keep_alive:
            lines.append("connection: close")
        return "\r\n".join([*lines, "", ""]).encode("latin-1")

    def _await_next_request(self) -> None:
        self._responding = False
        if not self._keep_alive:
            self.transport.close()
        elif self._buffer:
            asyncio.get_running_loop().call_soon(self.data_received, b"")


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def _chunk_each_byte(data: bytes) -> bytes:
    return b"".join(b"1\r\n%c\r\n" % byte for byte in data)


def _size(text: str, base: int, so_far: int = 0) -> int:
    size = int(text, base)
    if not 0 <= size <= MAX_BODY - so_far:
        raise ValueError(f"a body must be from 0 to {MAX_BODY >> 20} MiB")
    return size
