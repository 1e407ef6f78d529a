"""What all decoders share: framing, limits, bodies that are not streams, and how a reply ends.

A decoder does no I/O and never raises. Its last chunk is a `Done` or an `Error`, with the reply's
one `Usage` just before it, and `Done` comes only if the provider said that it had finished.
"""

import re
from collections.abc import Container, Iterable
from typing import Any, ClassVar

import msgspec

from ..chunks import Chunk, Citation, Done, Error, Text, Usage
from ..errors import ProtocolError, StreamError, TooLarge, Truncated
from ..runtime.json import encode, loads, wire_form
from .endings import USUAL_ENDINGS, Endings
from .failures import provider_error
from .framing import STRAY, Fields, Frame, SSEParser, event_too_large
from .logprobs import Speller
from .options import MAX_REPLY_BYTES as MAX_REPLY_BYTES
from .options import Options
from .think_tags import ThinkTags
from .values import Mender, convert_loosely, is_keep_alive, quote

_HEAD_BYTES = 512
_STREAM_START = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|\w?):")
_JSON_START = re.compile(rb"\s*[{\[]")
_MALFORMED = (ValueError, RecursionError)
_to_json = msgspec.json.Encoder(enc_hook=wire_form).encode

# Output has run away once it is this long for its `max_tokens`. A token is some 4 bytes.
_BYTES_PER_TOKEN = 20
_SPARE_BYTES = 4096
_SPARE_THINKING_BYTES = 2**20  # some vendors do not count thinking against the limit
_MEASURE_EVERY = 2**14  # bytes of input, so that a token pays nothing for it


class Decoder:
    """Turns one reply, as bytes or as events, into chunks. Each format has a subclass, with these options.

    Args:
        finish_reasons: The meanings of a server's own finish reasons, such as `{"their_word": "stop"}`.
        max_tokens: The request's limit. A reply that runs far beyond it is given up, and may be retried.
        one_choice: Only one choice was asked for, so whatever comes belongs to it, under any index.
        think_tags: False leaves an opening `<think>...</think>` in the text.
        max_event_bytes: The largest event, 64 MiB by default.
        max_reply_bytes: The largest reply, 256 MiB by default.
    """

    __slots__ = (
        "_body",
        "_endings",
        "_granted",
        "_head",
        "_mender",
        "_options",
        "_parser",
        "_room",
        "_sources",
        "_speller",
        "_tags",
        "_usage",
        "_verbatim",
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

    def __init__(self, **options: Any) -> None:
        self._options = Options(**options)
        own_reasons = self._options.finish_reasons
        self._endings = Endings(own_reasons) if own_reasons else USUAL_ENDINGS
        self.events = 0
        """How many events have shown that the model is working. Keep-alives and blank deltas do not."""
        self.complete = False
        """The provider has said how the reply ends, and only a trailer may follow. An `Error` clears it."""
        self.ended = False
        """The `Done` or `Error` has been given."""
        self._tags: ThinkTags | bool = self._options.think_tags  # True until the first text comes
        self._speller: Speller | None = None
        self._verbatim = False  # neither of those needs to see the text
        self._mender: Mender | None = None
        self._usage: dict[str, Any] | None = None
        self._sources: dict[str, dict[str, Any]] = {}
        self._expect_body()

    def _expect_body(self) -> None:
        self._parser = SSEParser(self._options.max_event_bytes)
        # The bytes that may come before the next check of sizes, and all that were allowed up to it.
        self._room = self._granted = min(_MEASURE_EVERY, self._options.max_reply_bytes)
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
                self._check_sizes()
            payloads = self._parser.split_usual(data)
            if self._head is not None:
                head = (self._head + data[:_HEAD_BYTES])[:_HEAD_BYTES]
                self._head = None if _STREAM_START.match(head) else head
            if payloads is None:
                self._read_frames(self._parser.feed_unusual(data), out)
                payloads = ()
            for payload in payloads:  # as `_read_frames` would, less what these events cannot need
                try:
                    event = self._parse(payload)
                except _MALFORMED:
                    self._irregular(payload, self._parser.usual_fields, out)
                else:
                    self._handle(event, out)
                if self.ended:
                    break
        except Exception as error:
            self._fail(error, out)
        return out if self._mender is None else self._mend(self._mender, out)

    def feed_event(self, event: object) -> list[Chunk]:
        """Decode one event, given as a dict or as an SDK's object."""
        out: list[Chunk] = []
        if self.ended:
            return out
        self._head = None
        try:
            event = self._unwrap(event)
            if event is not None:
                self._read_frames(((self._as_json(event), None),), out)
        except Exception as error:
            self._fail(error, out)
        return out if self._mender is None else self._mend(self._mender, out)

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

    def _written(self) -> tuple[int, int]:
        """About how many bytes the answer has so far, tool arguments included, and how many the thinking."""
        raise NotImplementedError

    def _unwrap(self, event: object) -> object:
        """The wire event inside an SDK helper's event, or None if it only repeats one."""
        return event

    def _marker(self, out: list[Chunk]) -> None:
        """`[DONE]` came, which proves nothing by itself: gateways add it to cut streams."""
        self._conclude(False, out)

    # Sizes.

    def _as_json(self, event: Any) -> bytes:
        """An event that was given as an object, as it would have come on the wire."""
        if type(event) is not dict or "snapshot" in event:
            event = wire_form(event)
            if isinstance(event, dict):
                event.pop("snapshot", None)  # all the text so far, which an SDK's helper adds to each delta
        try:
            data = _to_json(event)
        except UnicodeEncodeError:  # half a surrogate pair
            data = encode(wire_form(event))
        size = len(data)
        if size > self._options.max_event_bytes:
            raise event_too_large(self._options.max_event_bytes)
        self._room -= size
        if self._room < 0:
            self._check_sizes()
        return data

    def _check_sizes(self) -> None:
        received, limit = self._granted - self._room, self._options.max_reply_bytes
        if received > limit:
            raise TooLarge(
                f"the reply is over the limit of {limit:,} bytes; raise max_reply_bytes to accept it"
            )
        if self._options.max_tokens and not self.complete:
            self._check_output(self._options.max_tokens)
        self._granted = min(received + max(_MEASURE_EVERY, received // 8), limit)
        self._room = self._granted - received

    def _check_output(self, max_tokens: int) -> None:
        answer, thinking = self._written()
        tagged = self._tags.thought if isinstance(self._tags, ThinkTags) else 0
        most = max_tokens * _BYTES_PER_TOKEN + _SPARE_BYTES
        if answer - tagged > most or thinking + tagged > most + _SPARE_THINKING_BYTES:
            message = f"the output has run far beyond its limit of {max_tokens:,} tokens"
            raise TooLarge(message, code="max_tokens", retryable=True)

    # Text.

    def _say(self, text: str, out: list[Chunk]) -> None:
        """More of the answer. While `_verbatim` is set, appending a `Text` does the same."""
        if self._tags is True:
            self._tags = ThinkTags() if text[0] == "<" or text[0].isspace() else False
        if isinstance(self._tags, ThinkTags):
            self._tags.read(text, out)
            if self._tags.absent:
                self._tags = False
        else:
            out.append(Text(text))
        if self._speller:
            self._speller.add_text(text)
            self._spell(self._speller, out)
        self._verbatim = not (self._tags or self._speller)

    def _need_speller(self) -> Speller:
        self._speller, self._verbatim = self._speller or Speller(), False
        return self._speller

    def _spell(self, speller: Speller, out: list[Chunk]) -> None:
        if not isinstance(self._tags, ThinkTags) or self._tags.absent:
            speller.spell(out)
        elif not self._tags.undecided:
            speller.spell(out, self._tags.shown)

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
                self._irregular(data, fields, out)
            else:
                self._handle(event, out)

    def _irregular(self, data: bytes, fields: Fields | None, out: list[Chunk]) -> None:
        if data.strip() == b"[DONE]":
            self._marker(out)
        elif data.strip() and not is_keep_alive(data.decode(errors="replace")):
            kind = (fields or {}).get(b"event", b"").decode(errors="replace")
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
            event = convert_loosely(value, self._shape)
        except msgspec.ValidationError as error:
            if self._must_parse(value.get("type", kind) if isinstance(value, dict) else kind):
                raise ProtocolError(f"an event cannot be read ({error}): {quote(repr(value))}") from None
        else:
            self._handle(event, out)

    def _stray(self, line: bytes, out: list[Chunk]) -> None:
        if self._body or _JSON_START.match(line):
            self._body += line + b"\n"
            if len(self._body) > self._options.max_event_bytes:
                raise event_too_large(self._options.max_event_bytes)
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
        if isinstance(self._tags, ThinkTags):
            self._tags.flush(out)
            if self._speller:
                self._spell(self._speller, out)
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
