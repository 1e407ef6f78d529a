"""When a streamed reply's events go to the caller. A wire format cannot take any of them back.

    an event --> held --> committed --> sent

held        Dropped without a trace if the attempt fails. Events that only open or close something wait here
            until content follows them, so no ending gets out before the decoder has accepted it. From the
            first tool call on, everything waits here until the reply is whole.
committed   In the transcript: a later attempt must join on to it. `live` sends it at once. `whole` keeps it
            until the reply is whole, and so can still start over.
sent        The caller has it, after the status line.

Events keep their order, and the caller gets only whole ones.
"""

from collections.abc import Callable

from ..adapters.formats.dialect import Dialect, Event, Failure, Reading, Role
from .call import Caller, Headers, with_header
from .events import event_in
from .transcript import Transcript

_EVENT_STREAM = "content-type", "text/event-stream"


class Gate:
    """For one request, across its attempts."""

    __slots__ = (
        "_caller",
        "_dialect",
        "_held",
        "_opening",
        "_unsent",
        "_whole",
        "begun",
        "calling",
        "headers",
        "send",
        "transcript",
    )

    def __init__(self, caller: Caller, dialect: Dialect, *, whole: bool) -> None:
        self._caller, self._dialect, self._whole = caller, dialect, whole
        self.transcript = Transcript(dialect)
        self.headers: Headers = [_EVENT_STREAM]
        """Those of the latest reply."""
        self.begun = False
        """The status line has gone."""
        self.calling = False
        """A tool call is held."""
        self._held: list[tuple[bytes, Reading | None]] = []
        self._unsent: list[bytes] = []
        self._opening: tuple[bytes, Reading] | None = None  # sent early, to make way for empty events
        self.send: Callable[[bytes], None] = self._unsent.append if whole else caller.write
        """The short way for more deltas, once all before them is committed and flushed."""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def offer(self, raw: bytes, reading: Reading) -> None:
        role = reading.role
        self.calling |= role is Role.CALL
        if self.calling:
            self._held.append((raw, None))
            return
        if role is Role.CONTENT:
            self._commit(len(self._held))
        self._held.append((raw, reading))
        passes_by = role is Role.IDLE and len(self._held) == 1 and self.transcript.has_content
        if passes_by or (role is Role.CONTENT and not reading.ends):
            self._commit(1)

    def pass_delta(self, raw: bytes) -> None:
        """As `send`, but in turn with the other events of its read."""
        self._unsent.append(raw)

    def _commit(self, count: int) -> None:
        for raw, reading in self._held[:count]:
            assert reading
            self.transcript.add(raw, reading)
            self._unsent.append(raw)
        del self._held[:count]

    def flush(self) -> None:
        """All events of one read have been offered."""
        if self._unsent and not self._whole:
            self._send(len(self._unsent))

    def _send(self, count: int, more: bytes = b"") -> None:
        if not self.begun:
            self.begun = True
            self._caller.begin(200, self.headers)
        self._caller.write(b"".join([*self._unsent[:count], more]))
        del self._unsent[:count]

    def take_held(self) -> bytes:
        held, self._held, self.calling = self._held, [], False
        return b"".join(raw for raw, _ in held)

    def release(self, more: bytes = b"", *, padding: bytes = b"") -> None:
        """The reply is whole. `padding` is what we added to its last event."""
        self._send(len(self._unsent), self.take_held().removesuffix(padding) + more)

    def present_as_stream(self) -> None:
        self.headers = with_header(self.headers, *_EVENT_STREAM)

    def start_over(self) -> None:
        """Forget all that the caller has not been sent. For `whole` only."""
        self._unsent.clear()
        self.transcript = Transcript(self._dialect)
        if self._opening:
            self.transcript.add(*self._opening)

    def keep_alive(self, model: str) -> None:
        dialect = self._dialect
        if dialect.opens_first and not (self._last_sent() or self._send_opening()):
            self._send(0, b": waiting for the provider\n\n")
        else:
            self._send(0, dialect.write(dialect.empty_event(model, self._last_sent())))

    def _send_opening(self) -> bool:
        if not self.transcript.notable:
            with_facts = (at for at, (_, reading) in enumerate(self._held, 1) if reading and reading.facts)
            self._commit(next(with_facts, 0))
        if not self.transcript.notable:
            return False
        raw = self.transcript.notable[0]
        self._opening = raw, self._dialect.read(event_in(raw) or {})
        self._send(self._unsent.index(raw) + 1)
        return True

    def _last_sent(self) -> Event | None:
        if self._whole:
            return event_in(self._opening[0]) if self._opening else None
        return event_in(self.transcript.last)

    def fail(self, failure: Failure, own_words: bytes | None) -> None:
        """End in an error event, the provider's own if there is one, and a broken connection."""
        if own_words is None:
            last = self._last_sent()
            first = self.transcript.events()[:1] if last else []
            events = self._dialect.error_events(failure, first[0] if first else None, last)
            own_words = b"".join(map(self._dialect.write, events))
        elif not (self.calling or (self._whole and self.transcript.has_content)):
            own_words = self.take_held() + own_words
        self._send(0, own_words)
        self._caller.abort()
