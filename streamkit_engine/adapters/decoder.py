"""What all decoders share: framing, limits, bodies that are not streams, and how a reply ends.

A decoder does no I/O and never raises. Its last chunk is a `Done` or an `Error`, with the reply's
one `Usage` just before it, and `Done` comes only if the provider said that it had finished.
"""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any, ClassVar

import msgspec

from ..chunks import Chunk, Citation, Done, Error, Native, Usage
from ..errors import ConfigError, ProtocolError, StreamError, TooLarge, Truncated
from ..runtime.json import loads, wire_form
from .failures import provider_error, quote
from .framing import MAX_EVENT_BYTES, STRAY, Frame, SSEParser, event_too_large
from .values import Mender

MAX_REPLY_BYTES = 256 * 2**20
_HEAD_BYTES = 512
_STREAM_START = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|\w?):")
_JSON_START = re.compile(rb"\s*[{\[]")
_MALFORMED = (ValueError, RecursionError)


class Decoder:
    """Turns one reply, as bytes or as events, into chunks."""

    __slots__ = (
        "_body",
        "_head",
        "_max_event_bytes",
        "_max_reply_bytes",
        "_mender",
        "_parser",
        "_room",
        "_sources",
        "_usage",
        "complete",
        "ended",
        "events",
    )

    _shape: ClassVar[Any]
    """The struct that an event is read into."""
    _parse: ClassVar[Any]
    """From JSON bytes to that struct."""
    _known: ClassVar[Container[str]] = ()
    """The event types that must parse. Others are skipped if they do not."""

    def __init__(
        self, *, max_event_bytes: int = MAX_EVENT_BYTES, max_reply_bytes: int = MAX_REPLY_BYTES
    ) -> None:
        if max_event_bytes < 1 or max_reply_bytes < 1:
            raise ConfigError("max_event_bytes and max_reply_bytes must be at least 1")
        self.events = 0
        """How many events have shown that the model is working. Keep-alives do not."""
        self.complete = False
        """The provider has said that it finished, and only a trailer may follow."""
        self.ended = False
        """The `Done` or `Error` has been given."""
        self._max_event_bytes = max_event_bytes
        self._max_reply_bytes = max_reply_bytes
        self._mender: Mender | None = None
        self._usage: dict[str, Any] | None = None
        self._sources: dict[str, dict[str, Any]] = {}
        self._expect_body()

    def _expect_body(self) -> None:
        self._parser = SSEParser(self._max_event_bytes)
        self._room = self._max_reply_bytes
        self._head: bytes | None = b""  # the body's start, until it proves to be a stream
        self._body = bytearray()  # JSON outside any event

    @property
    def cursor(self) -> str | None:
        """Where a re-attach would go on, if the format has such a thing."""
        return None

    def reattach(self) -> None:
        """A new connection replays from `cursor`: forget what was half read, and keep the rest."""
        self._expect_body()

    def feed(self, data: bytes) -> list[Chunk]:
        """Decode the next bytes of the body, split anywhere."""
        out: list[Chunk] = []
        if self.ended:
            return out
        try:
            self._room -= len(data)
            if self._room < 0:
                raise TooLarge(
                    f"the reply is over the limit of {self._max_reply_bytes:,} bytes; "
                    "raise max_reply_bytes to accept it"
                )
            if self._head is not None:
                head = (self._head + data[:_HEAD_BYTES])[:_HEAD_BYTES]
                self._head = None if _STREAM_START.match(head) else head
            self._read_frames(self._parser.feed(data), out)
        except Exception as error:
            self._fail(error, out)
        return out if self._mender is None else self._mend(self._mender, out)

    def feed_event(self, event: object) -> list[Chunk]:
        """Decode one event, given as a dict or as an SDK's object."""
        out: list[Chunk] = []
        if self.ended:
            return out
        self._head = None
        mender = self._mender = self._mender or Mender()
        try:
            if (event := self._unwrap(event)) is not None:
                self._value(wire_form(event), out)
        except Exception as error:
            self._fail(error, out)
        return self._mend(mender, out)

    def finish(self) -> list[Chunk]:
        """The input has ended. Gives the last chunks, or nothing if the reply had already ended."""
        out: list[Chunk] = []
        if self.ended:
            return out
        try:
            cut = self._flush(out)
            if not self.ended:
                self._conclude(cut, out)
        except Exception as error:
            self._fail(error, out)
        return out if self._mender is None else self._mend(self._mender, out)

    # What a format provides.

    def _handle(self, event: Any, out: list[Chunk]) -> None:
        """Append one event's chunks; call `_end` or raise if it ends the reply."""
        raise NotImplementedError

    def _close(self, cut: bool, out: list[Chunk]) -> None:
        """No more events will come (`cut`: it stopped inside one). Call `_end` if the reply is whole."""

    def _count(self, usage: dict[str, Any]) -> Usage:
        """Normalize the provider's usage object."""
        raise NotImplementedError

    def _unwrap(self, event: object) -> object:
        """The wire event inside an SDK helper's event, or None if it only repeats one."""
        return event

    def _marker(self, out: list[Chunk]) -> None:
        """`[DONE]` came, which proves nothing by itself: gateways add it to cut streams."""
        self._conclude(False, out)

    # Events.

    def _read_frames(self, frames: Iterable[Frame], out: list[Chunk]) -> None:
        for data, fields in frames:
            if self.ended:
                return
            if fields is not None:
                if fields is STRAY:
                    self._stray(data, out)
                    continue
                if fields.get(b"event") == b"error":
                    raise provider_error(data.decode(errors="replace"))
            try:
                event = self._parse(data)
            except _MALFORMED:
                self._irregular(data, (fields or {}).get(b"event", b""), out)
            else:
                self._handle(event, out)

    def _irregular(self, data: bytes, name: bytes, out: list[Chunk]) -> None:
        if data.strip() == b"[DONE]":
            self._marker(out)
        elif data.strip():
            kind = name.decode(errors="replace")
            try:
                value = self._loads(data)
            except _MALFORMED:
                if self._must_parse(kind):
                    raise ProtocolError(f"an event is not valid JSON: {quote(data)}") from None
            else:
                self._value(value, out, kind)

    def _loads(self, data: bytes | bytearray | str) -> Any:
        self._mender = self._mender or Mender()
        return loads(data)

    def _must_parse(self, kind: object) -> bool:
        return not isinstance(kind, str) or kind in ("", "message") or kind in self._known

    def _value(self, value: Any, out: list[Chunk], kind: str = "") -> None:
        try:
            event = msgspec.convert(value, self._shape)
        except msgspec.ValidationError as error:
            if self._must_parse(value.get("type", kind) if isinstance(value, dict) else kind):
                raise ProtocolError(f"an event cannot be read ({error}): {quote(repr(value))}") from None
        else:
            self._handle(event, out)

    def _stray(self, line: bytes, out: list[Chunk]) -> None:
        if self._body or _JSON_START.match(line):
            self._body += line + b"\n"
            if len(self._body) > self._max_event_bytes:
                raise event_too_large(self._max_event_bytes)
        elif line.startswith(b"error:"):  # older llama.cpp
            raise provider_error(line.removeprefix(b"error:").decode(errors="replace").strip())

    def _cite(self, source: dict[str, Any]) -> None:
        source = {key: value for key, value in source.items() if value is not None}
        self._sources.setdefault(str(source.get("url") or source), source)

    # Endings.

    def _flush(self, out: list[Chunk]) -> bool:
        """Use a last event that lacks only its blank line. Says whether the input stopped inside one."""
        for data, fields in self._parser.flush():
            if fields is not STRAY and data.strip() != b"[DONE]":
                try:
                    if not isinstance(loads(data), dict):
                        return True
                except _MALFORMED:
                    return True
            try:
                self._read_frames([(data, fields)], out)
            except (ProtocolError, *_MALFORMED):
                return True
        return False

    def _conclude(self, cut: bool, out: list[Chunk]) -> None:
        if self._body:
            cut = not self._read_body(out) or cut
        if not self.ended:
            self._close(cut, out)
        if self.ended:
            return
        if self._head is None or (self._body and (cut or self.events)):
            raise self._truncated()
        if not self._head.strip():
            raise ProtocolError("the reply is empty")
        raise ProtocolError(f"the reply is not a stream of the expected format: {quote(self._head)}")

    def _truncated(self) -> Truncated:
        start = f": {quote(self._head)}" if self._head and not self.events else ""
        return Truncated(f"the reply ended before the provider said it had finished{start}")

    def _read_body(self, out: list[Chunk]) -> bool:
        """Read JSON that came outside any event: a whole answer, or an error. Says whether it parsed."""
        try:
            body = self._loads(self._body)
        except _MALFORMED:
            return False
        for value in body if isinstance(body, list) else [body]:
            if isinstance(value, dict) and not self.ended:
                before = self.events
                self._value(value, out)
                if self.events == before and any(map(value.get, ("error", "message", "detail"))):
                    raise provider_error(value)
        return True

    def _end(self, done: Done, out: list[Chunk]) -> None:
        if self._sources:
            out.append(Citation(list(self._sources.values())))
        self._last(done, out)
        self.complete = True

    def _fail(self, error: Exception, out: list[Chunk]) -> None:
        if self.ended:
            return
        if not isinstance(error, StreamError):  # a loosely typed field held something unforeseen
            error = ProtocolError(f"an event cannot be read ({type(error).__name__}: {error})")
        self._last(Error.of(error), out)
        self.complete = False

    def _last(self, end: Done | Error, out: list[Chunk]) -> None:
        if self._usage:
            out.append(self._count(self._usage))
        out.append(end)
        self.ended = True

    def _mend(self, mender: Mender, out: list[Chunk]) -> list[Chunk]:
        try:
            return mender.mend(out)
        except RecursionError:
            self.ended, self.complete = True, False
            return [Error.of(ProtocolError("an event is nested too deeply"))]


def tokens(usage: Any, *path: str) -> int:
    """The count at `path` in a usage object, or 0."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return int(usage) if isinstance(usage, int | float) and 0 < usage < 2**53 else 0


def finished(
    raw: str | None,
    reasons: Mapping[str, str],
    *,
    calls: bool = False,
    refusal: str | None = None,
    native: Native | None = None,
) -> Done:
    """The `Done` for a provider's own finish reason. `calls`: the caller has tools to run."""
    reason = reasons.get(raw, "other") if raw else "stop"
    if reason == "stop":
        reason = "refusal" if refusal else "tool_calls" if calls else reason
    return Done(reason, raw_finish_reason=raw, refusal=refusal or None, native=native)
