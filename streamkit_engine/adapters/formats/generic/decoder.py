"""Any server-sent event stream, read by a mapping of the user's or by a default one."""

import re
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AsyncExitStack
from typing import Any, get_args

import msgspec

from ....chunks import Chunk, Done, Error, Reasoning, Rewind, Text, ToolCallDelta, Usage
from ....errors import ProtocolError, SourceError, StreamError, Truncated
from ....runtime.json import loads
from ...calls import OpenCall, UnendedCalls
from ...decoder import Decoder
from ...failures import provider_error
from ...framing import MAX_EVENT_BYTES, STRAY, Fields, Frame, SSEParser
from ...reading import as_bytes, open_pieces
from ...values import KEEP_ALIVES, Mender, is_keep_alive
from .shapes import KINDS, read_typed, reason_in, text_in

_TEXT_EVENTS = ("message", "text")
_OUR_JSON = re.compile(r'\{\s*"(type|delta|text|content)"\s*:')
_CHUNKS = get_args(Chunk)


class SSEEvent(msgspec.Struct, frozen=True, gc=False):
    """One server-sent event, as `parse_sse` gives it and a `map` gets it."""

    event: str = "message"
    data: str = ""
    id: str | None = None
    """The last id that the server set, on this event or an earlier one."""
    retry: int | None = None
    """Milliseconds."""


EventMap = Callable[[SSEEvent], Chunk | str | Iterable[Chunk] | None]


def _event(data: bytes, fields: Fields | None, last_id: str | None) -> SSEEvent:
    if not fields:
        return SSEEvent("message", data.decode(errors="replace"), last_id)
    retry = fields.get(b"retry", b"")
    return SSEEvent(
        fields.get(b"event", b"").decode(errors="replace") or "message",
        data.decode(errors="replace"),
        (fields[b"id"].decode(errors="replace") or None) if b"id" in fields else last_id,
        int(retry) if retry.isdigit() and len(retry) < 20 else None,
    )


async def parse_sse(
    source: object, *, max_event_bytes: int = MAX_EVENT_BYTES
) -> AsyncGenerator[SSEEvent, None]:
    """The events of a response, or of any iterable of text or bytes. An unfinished last one is dropped."""
    parser, last_id = SSEParser(max_event_bytes), None
    async with AsyncExitStack() as stack:
        async for piece in await open_pieces(source, stack):
            for data, fields in parser.feed(as_bytes(piece)):
                if fields is not STRAY:
                    event = _event(data, fields, last_id)
                    last_id = event.id
                    yield event


class SSEDecoder(Decoder):
    """Decodes any server-sent event stream. It takes the options of `Decoder`, and these.

    Args:
        map: Turns each `SSEEvent` into a chunk, several, a string of text, or None to skip it.
        done_on_close: A server that hangs up between two events has finished.
    """

    __slots__ = (
        "_bare_text",
        "_calls",
        "_cursor",
        "_done_on_close",
        "_first",
        "_heard",
        "_ids",
        "_map",
        "_output",
        "_reason",
        "_rejoining",
        "_spent",
        "_unended",
        "_unmarked",
        "_wrapped_text",
    )

    _parse = bytes  # an event is read only once its name is known

    def __init__(self, map: EventMap | None = None, *, done_on_close: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self._map = map
        self._done_on_close = done_on_close
        self._spent: Usage | None = None
        self._rejoining = False
        self._heard = False  # some event has given a chunk
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._cursor: str | None = None
        self._first: tuple[str | None, int] | None = None  # the first event's id, and its data's hash
        self._ids: set[str] = set()  # those that are not numbers, which can be compared instead
        self._unmarked = False  # chunks have come since the cursor last moved
        self._calls: dict[str, OpenCall] = {}
        self._unended = UnendedCalls()
        self._bare_text = False  # the server has sent text that was not wrapped in JSON
        self._wrapped_text = False  # it has sent text that was
        self._reason: str | None = None  # given by an event before the last
        self._output = [0, 0]  # the characters of the answer, and of the thinking
        self._sources.clear()

    @property
    def cursor(self) -> str | None:
        """The id to send as `Last-Event-ID`, if going on from it would repeat nothing."""
        # A replay from an id would repeat whatever came after it without one.
        return None if self._unmarked else self._cursor

    def reattach(self) -> None:
        """A new connection replays from `cursor`. If the server starts over instead, a `Rewind` says so."""
        super().reattach()
        self._rejoining = self._first is not None

    def _handle(self, data: bytes, out: list[Chunk]) -> None:
        self._dispatch(_event(data, self._parser.usual_fields, self._cursor), None, out)

    def _read_frames(self, frames: Iterable[Frame], out: list[Chunk]) -> None:
        for data, fields in frames:
            if self.ended:
                return
            if fields is STRAY:
                self._stray(data, out)
            else:
                event = _event(data, fields, self._cursor)
                self._dispatch(event, event.id if fields and b"id" in fields else None, out)

    def _value(self, value: Any, out: list[Chunk], kind: str = "") -> None:
        """JSON in place of a stream."""
        if value.get("error"):
            raise provider_error(value)
        if self._map is None and not self.events and (text := text_in(value)):
            self._reason = reason_in(value)
            self._emit([Text(text), Done()], out)

    def _dispatch(self, event: SSEEvent, own_id: str | None, out: list[Chunk]) -> None:
        chunks = self._read(event)
        if self._rejoining and (chunks or own_id):
            ending = bool(chunks) and type(chunks[0]) in (Done, Error)
            if self._starts_over(event, own_id):
                self._start_afresh()
                self._spent = None
                out.append(Rewind(""))
                chunks = chunks if self._map else self._read(event)
            elif not ending:
                if own_id and self._seen(own_id):
                    return
                if not self._follows(event, own_id):
                    # Guessing would either double the text or lose its start.
                    raise ProtocolError("cannot tell whether the server went on from Last-Event-ID")
            self._rejoining = False
        if self._first is None and (chunks or own_id):
            self._first = (own_id, hash(event.data))
        if own_id is not None and own_id != self._cursor:
            self._cursor, self._unmarked = own_id, False
            if not _is_number(own_id):
                self._ids.add(own_id)
        elif chunks:
            self._unmarked = True
        if not chunks:
            self.events += bool(event.data.strip()) and not _keeps_alive(event)
        self._emit(chunks, out)

    def _starts_over(self, event: SSEEvent, id: str | None) -> bool:
        first_id, first_data = self._first or (None, None)
        if id is None:
            return hash(event.data) == first_data
        return id == first_id or (first_id is not None and _steps(first_id, id) < 0)

    def _seen(self, id: str) -> bool:
        return id == self._cursor or id in self._ids or _steps(self._cursor or "", id) < 0

    def _follows(self, event: SSEEvent, id: str | None) -> bool:
        if id is None or self.cursor is None:
            return False
        # The very next number is trusted even with the first event's data, since words repeat.
        return _steps(self.cursor, id) == 1 or (self._first or (None, None))[1] != hash(event.data)

    def _read(self, event: SSEEvent) -> list[Chunk]:
        if event.data == "[DONE]":
            return [Done()]
        if self._map is None:
            return self._read_by_default(event)
        try:
            mapped = self._map(event)
            if isinstance(mapped, str):
                mapped = Text(mapped)
            chunks: list[Any] = [mapped] if isinstance(mapped, _CHUNKS) else list(mapped or ())  # type: ignore[arg-type]
        except StreamError:
            raise
        except Exception as error:
            raise SourceError(f"map raised {type(error).__name__}: {error}") from error
        if not all(isinstance(chunk, _CHUNKS) for chunk in chunks):
            raise SourceError("map must return a chunk, a list of chunks, a string or None")
        self._mender = self._mender or Mender()
        return chunks or ([Error.of(provider_error(event.data))] if event.event == "error" else [])

    def _read_by_default(self, event: SSEEvent) -> list[Chunk]:
        name = event.event
        try:
            value = (self._loads if "\\u" in event.data else msgspec.json.decode)(event.data)
        except (ValueError, RecursionError):
            if _OUR_JSON.match(event.data) and name in _TEXT_EVENTS:
                raise
            value = None
        # Where text comes wrapped in JSON, `{}` is a keep-alive.
        if isinstance(value, dict) and (value or not self._bare_text or name not in _TEXT_EVENTS):
            kind = value.get("type")
            kind = kind if isinstance(kind, str) and kind in KINDS and name != "error" else name
            if kind in KINDS:
                self._wrapped_text |= kind == "text"
                return read_typed(kind, value, self._calls)
            if value.get("error"):
                return [Error.of(provider_error(value))]
            text = None if name in KEEP_ALIVES or value.get("type") in KEEP_ALIVES else text_in(value)
            self._wrapped_text |= bool(text)
            if self._reason or len(value) > 1 or not text:
                self._note_reason(reason_in(value), after_text=bool(text))
        elif name in ("error", "done"):
            return [Done() if name == "done" else Error.of(provider_error(event.data))]
        elif name in _TEXT_EVENTS and not self._is_dressed_keep_alive(event.data, value):
            # A token such as `42` or `true` is text, though it happens to be JSON too.
            text = value if isinstance(value, str) else event.data
            self._bare_text |= bool(text) and not isinstance(value, str)
        else:
            text = None
        return [Text(text)] if text else []

    def _is_dressed_keep_alive(self, data: str, value: Any) -> bool:
        """Where text comes wrapped in JSON, a bare `ping` is not text."""
        return self._wrapped_text and not (self._bare_text or isinstance(value, str)) and is_keep_alive(data)

    def _note_reason(self, word: str | None, *, after_text: bool) -> None:
        if after_text and not self._endings.failed(self._reason):
            self._reason = None
        self._reason = self._endings.graver(self._reason, word)

    def _emit(self, chunks: list[Chunk], out: list[Chunk]) -> None:
        for chunk in chunks:
            self._heard = True
            if type(chunk) is Text or type(chunk) is Reasoning or type(chunk) is ToolCallDelta:
                if not chunk.delta:
                    continue
                self._output[type(chunk) is Reasoning] += len(chunk.delta)
                self.events += not chunk.delta.isspace()
            else:
                self.events += 1
            if type(chunk) is Text or type(chunk) is Reasoning:
                out.append(chunk)
            elif type(chunk) is Done:
                return self._end(chunk, out)
            elif type(chunk) is Error:
                return self._last(chunk, out)
            elif type(chunk) is Usage:
                self._spent = chunk if self._spent is None else self._spent + chunk
            else:
                self._unended.follow(chunk)
                out.append(chunk)
        return None

    def _end(self, done: Done, out: list[Chunk]) -> None:
        endings = self._endings
        word = endings.graver(self._reason, endings.beside(done.finish_reason, done.raw_finish_reason))
        meaning = endings.judge(word, done.summary)
        if word and not word == meaning == done.finish_reason:
            done = msgspec.structs.replace(done, finish_reason=meaning, raw_finish_reason=word)
        out += self._unended.end(cut=meaning not in ("stop", "tool_calls"))
        super()._end(done, out)

    def _written(self) -> tuple[int, int]:
        return self._output[0], self._output[1]

    def _last(self, end: Done | Error, out: list[Chunk]) -> None:
        if self._spent is not None:
            out.append(self._spent)
        super()._last(end, out)

    def _close(self, cut: bool, out: list[Chunk]) -> None:
        if self._done_on_close and (self.events or self._heard) and not (cut or self._rejoining):
            if not self._heard:
                raise ProtocolError(
                    "the stream ended with no event that gave a chunk; check its format, or map"
                )
            self._end(Done(), out)

    def _truncated(self) -> Truncated:
        if self._done_on_close or self._head:
            return super()._truncated()
        return Truncated(
            "the stream ended without [DONE] or a done event; "
            "if this server just hangs up, pass done_on_close=True"
        )


def _is_number(id: str) -> bool:
    return id.isdecimal() and len(id) < 40


def _steps(earlier: str, later: str) -> int:
    """How far apart two ids are, or 0 unless both are numbers."""
    return int(later) - int(earlier) if _is_number(earlier) and _is_number(later) else 0


def _keeps_alive(event: SSEEvent) -> bool:
    if event.event in KEEP_ALIVES:
        return True
    try:
        value = loads(event.data)
    except (ValueError, RecursionError):
        return is_keep_alive(event.data)
    return not value or (
        isinstance(value, dict) and (value.get("type") in KEEP_ALIVES or text_in(value) == "")
    )
