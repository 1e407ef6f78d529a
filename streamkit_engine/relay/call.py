"""What passes through a door: a request on its way in, and the caller to whom its reply goes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import anyio
import msgspec

from ..adapters.formats.anthropic.relay import Anthropic
from ..adapters.formats.dialect import Dialect, Failure
from ..adapters.formats.gemini.relay import Gemini
from ..adapters.formats.openai_chat.relay import OpenAIChat
from ..adapters.formats.openai_responses.relay import OpenAIResponses
from ..runtime.json import encode

Headers = list[tuple[str, str]]
"""In order, with names in lower case, and bytes read as Latin-1."""

CHAT, RESPONSES, ANTHROPIC, GEMINI = DIALECTS = OpenAIChat(), OpenAIResponses(), Anthropic(), Gemini()
KEY_HEADERS = "authorization", "x-api-key", "api-key", "x-goog-api-key"
DELIVERIES = "live", "whole"

# These are about one connection, or one way of packing a body, and each side of the relay has its own.
_OF_THE_HOP = {
    *("connection", "keep-alive", "proxy-connection", "proxy-authorization", "proxy-authenticate", "te"),
    *("trailer", "transfer-encoding", "upgrade", "http2-settings", "alt-svc"),
    *("host", "expect", "accept-encoding", "content-length"),
}
NO_RETRY = "x-should-retry", "false"


def dialect_of(method: str, path: str) -> Dialect | None:
    """The format of a request that asks for an answer. None for any other."""
    return next((each for each in DIALECTS if each.path.search(path)), None) if method == "POST" else None


def end_to_end(headers: Iterable[tuple[str, str]]) -> Headers:
    """The headers that are meant for the far end."""
    headers = list(headers)
    named = {
        each.strip() for name, value in headers if name == "connection" for each in value.lower().split(",")
    }
    return [(name, value) for name, value in headers if name not in _OF_THE_HOP and name not in named]


def header(headers: Headers, wanted: str) -> str | None:
    return next((value for name, value in headers if name == wanted), None)


def patience_in(headers: Headers) -> float | None:
    """The time limit that the openai and anthropic SDKs announce, in seconds."""
    try:
        seconds = float(
            header(headers, "x-stainless-read-timeout") or header(headers, "x-stainless-timeout") or 0
        )
    except ValueError:
        return None
    return seconds if seconds > 0 else None


def with_header(headers: Headers, name: str, value: str) -> Headers:
    return [*(each for each in headers if each[0] != name), (name, value)]


class Target(NamedTuple):
    """A request's address at one member of a pool, and the headers that go there."""

    url: str
    headers: Headers
    secret: str = ""
    """A key among them that the caller does not know, and must not learn."""

    def __repr__(self) -> str:
        return "<Target>"


class Call(msgspec.Struct, frozen=True):
    """One request."""

    method: str
    body: bytes
    dialect: Dialect | None
    preset: str | None
    """What the targets are, if that is known."""
    targets: Sequence[Target]
    whole: bool
    """The reply is held until it is whole."""
    patience: float | None = None
    """The seconds of silence after which the caller gives up, if it has said."""

    def __repr__(self) -> str:
        return "<Call>"


class Caller(ABC):
    """Takes one reply: `begin`, any number of `write`, and `end` or `abort`. None of them waits or raises."""

    __slots__ = ("behind", "on_ready", "scope", "spoke")

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        """The door cancels it when the caller leaves."""
        self.behind = False
        """Much that was written is still unread."""
        self.on_ready: Callable[[], None] | None = None
        """The door calls it when the caller is no longer behind."""
        self.spoke = False
        """`write` sets it, and whoever watches for silence clears it."""

    @abstractmethod
    def begin(self, status: int, headers: Headers, length: int | None = None) -> None: ...

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def end(self) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Deliver what was written, and then break off in a way that every client takes for an error."""

    def catch_up(self) -> None:
        self.behind = False
        if self.on_ready:
            self.on_ready()

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        self.begin(status, headers, len(body))
        self.write(body)
        self.end()

    def refuse(self, dialect: Dialect | None, failure: Failure, *more: tuple[str, str]) -> None:
        """Answer with an error of our own."""
        body = encode((dialect or CHAT).error_body(failure))
        self.respond(failure.status, [("content-type", "application/json"), *more], body)
