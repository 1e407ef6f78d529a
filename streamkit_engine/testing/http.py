"""Just enough of an HTTP/1.1 server."""

import asyncio
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from http.client import responses
from typing import Any, Protocol
from urllib.parse import parse_qsl, unquote

from .conversation import Refusal
from .transport import Transport

_MAX_HEAD = 64 << 10
_MAX_BODY = 256 << 20
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def dump(value: Any) -> bytes:
    """JSON in raw UTF-8, except that a lone surrogate is escaped."""
    return _encode(value).encode(errors="backslashreplace")


@dataclass
class HTTPRequest:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes = b""

    @cached_property
    def path(self) -> str:
        return unquote(self.target.partition("?")[0])

    @cached_property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    @cached_property
    def json(self) -> dict[str, Any]:
        try:
            body = json.loads(self.body or b"{}")
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"The body is not valid JSON: {error}.") from error
        if not isinstance(body, dict):
            raise Refusal(400, "The body must be a JSON object.")
        return body


class Handler(Protocol):
    def connected(self, connection: "Connection") -> None: ...
    def disconnected(self, connection: "Connection") -> None: ...
    def handle(self, connection: "Connection", request: HTTPRequest) -> None: ...


class Connection:
    """Hands over one request at a time, and reads the next once the response has ended."""

    transport: Transport

    def __init__(self, handler: Handler) -> None:
        self.number = 0
        self.served = False
        self.on_writable: Callable[[], None] | None = None
        self.on_lost: Callable[[], None] | None = None
        self._handler = handler
        self._buffer = bytearray()
        self._chunks = bytearray()
        self._request: HTTPRequest | None = None
        self._responding = False
        self._keep_alive = True

    def connection_made(self, transport: Transport) -> None:
        self.transport = transport
        self._handler.connected(self)

    def connection_lost(self) -> None:
        if self.on_lost:
            self.on_lost()
        self._handler.disconnected(self)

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
            self.respond(400, dump({"error": {"message": f"Malformed HTTP: {error}"}}))
            return
        if request:
            self._request, self._responding = None, True
            self._handler.handle(self, request)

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
        end = self._buffer.find(b"\r\n\r\n", 0, _MAX_HEAD)
        if end < 0:
            if len(self._buffer) > _MAX_HEAD:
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

    def head(self, status: int, headers: Mapping[str, str]) -> bytes:
        lines = [f"HTTP/1.1 {status} {responses.get(status, 'Error')}", "server: streamkit-simulator"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        if not self._keep_alive:
            lines.append("connection: close")
        return "\r\n".join([*lines, "", ""]).encode("latin-1")

    def respond(self, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        headers = {"content-type": "application/json", **(headers or {}), "content-length": str(len(body))}
        self.transport.write(self.head(status, headers) + body)
        self.end_response()

    def end_response(self) -> None:
        self._responding = False
        if not self._keep_alive:
            self.transport.close()
        elif self._buffer:
            asyncio.get_running_loop().call_soon(self.data_received, b"")


def _size(text: str, base: int, so_far: int = 0) -> int:
    size = int(text, base)
    if not 0 <= size <= _MAX_BODY - so_far:
        raise ValueError(f"a body must be from 0 to {_MAX_BODY >> 20} MiB")
    return size
