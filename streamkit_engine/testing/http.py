"""A request and the way to answer it, whichever version of HTTP carries them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol
from urllib.parse import parse_qsl, unquote

import msgspec

from .conversation import Refusal
from .transport import Transport

MAX_HEAD = 64 << 10
MAX_BODY = 256 << 20
SERVER = "streamkit-simulator"
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def dump(value: Any) -> bytes:
    """JSON in raw UTF-8, except that a lone surrogate is escaped."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # msgspec is many times faster, but refuses lone surrogates
        return _encode(value).encode(errors="backslashreplace")


def _load(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except ValueError:  # likewise
        return json.loads(body)


class HTTPRequest:
    __slots__ = ("_json", "body", "headers", "method", "path", "target")

    def __init__(self, method: str, target: str, headers: dict[str, str]) -> None:
        self.method = method
        self.target = target
        self.path = unquote(target.partition("?")[0])
        self.headers = headers
        self.body = b""
        self._json: dict[str, Any] | None = None

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    @property
    def json(self) -> dict[str, Any]:
        if self._json is None:
            try:
                body = _load(self.body or b"{}")
            except (ValueError, RecursionError) as error:
                raise Refusal(400, f"The body is not valid JSON: {error}.") from error
            if not isinstance(body, dict):
                raise Refusal(400, "The body must be a JSON object.")
            self._json = body
        return self._json


@dataclass(eq=False, slots=True)
class Link:
    """A TCP connection. It carries one response at a time or, with HTTP/2, many."""

    transport: Transport
    number: int = 0
    """From 1, in the order of connecting. Zero for an observer's, which is not counted."""
    served: bool = False


class Outlet(Protocol):
    """Where one response's bytes go: the socket itself, or a stream of HTTP/2."""

    closing: bool
    unsent: bytearray

    def write(self, data: bytes) -> None: ...
    def close(self) -> None: ...
    def reset(self) -> None: ...


class Channel(ABC):
    """The way back to a client, for one response at a time."""

    version: ClassVar[str]
    transport: Outlet

    def __init__(self, link: Link) -> None:
        self.link = link
        self.on_writable: Callable[[], None] | None = None
        """Called once, when `transport.unsent` has emptied."""
        self.on_lost: Callable[[], None] | None = None

    @abstractmethod
    def respond(self, status: int, body: bytes, headers: Mapping[str, str]) -> None:
        """Send a whole response."""

    @abstractmethod
    def framer(self, *, bytewise: bool) -> Callable[[bytes], bytes]:
        """What each piece of a streamed body must pass through before it is written."""

    @abstractmethod
    def begin(self, headers: Mapping[str, str], framed: bytes, *, end: bool = False) -> None:
        """Start a streamed response with status 200, and perhaps end it in the same packet."""

    @abstractmethod
    def end(self, framed: bytes) -> None:
        """End a streamed response properly."""

    @abstractmethod
    def refuse(self) -> None:
        """Drop the request, in the way that tells the client that it was not processed."""


Handler = Callable[[Channel, HTTPRequest], None]
