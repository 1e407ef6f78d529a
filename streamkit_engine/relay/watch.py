"""One attempt at a streamed reply: its bytes go to the gate, event by event, while the decoder watches.

    reading --the decoder's Done, or a finish reason that is the caller's to judge--> whole: all is released
       +-----an error, a cut or a stall-------------------------------------------> failed

The deltas of a run (run.py) pass the decoder and the transcript by. Both get the run's text as one delta,
now and then, before any other event, and when the attempt ends.
"""

import math
from collections.abc import Callable, Iterable

import anyio

from ..adapters.decoder import MAX_REPLY_BYTES
from ..adapters.formats.dialect import Dialect, Event, Reading
from ..chunks import Chunk
from ..errors import ProtocolError, ProviderError, StreamError, Truncated
from ..resume.attempt import LiveAttempt
from .call import Caller
from .events import Splitter, event_in, json_object, payload
from .gate import Gate
from .run import Run
from .splice import Splice
from .transcript import WAITS
from .verdict import ending, failure_in, new_decoder, too_large

# Only a report shows progress, so the idle limit may fire this much early.
_REPORT_EVERY, _SHARE_OF_IDLE = 2.0, 0.02
_MOST_LAST_WORDS, _LAST_WORDS_WAIT = 2**20, 0.25  # bytes and seconds, for what follows an error event
_BLANK_LINE = b"\n\n"


class Watch:
    """Its `feed` takes the body as it comes, and `finish` is told how it ended."""

    __slots__ = (
        "_attempt",
        "_choices",
        "_dialect",
        "_gate",
        "_has_events",
        "_padding",
        "_period",
        "_run",
        "_size",
        "_splice",
        "_splitter",
        "_wanted",
        "decoder",
        "error",
        "is_whole",
        "own_words",
    )

    def __init__(
        self,
        dialect: Dialect,
        gate: Gate,
        attempt: LiveAttempt,
        splice: Splice | None,
        choices: int,
        idle: float | None,
    ) -> None:
        self._dialect, self._gate, self._attempt, self._splice = dialect, gate, attempt, splice
        self._wanted = choices
        self._period = min(_REPORT_EVERY, (idle or math.inf) * _SHARE_OF_IDLE)
        self._choices: dict[object, bool] = {}  # whether each has ended; the decoder follows only the first
        self._splitter = Splitter()
        self._run: Run | None = None
        self._size = 0
        self._has_events = False
        self._padding = b""  # which we added to the last event, and the caller is not to get
        self.decoder = new_decoder(dialect, choices)
        self.is_whole = False
        self.error: StreamError | None = None
        self.own_words: bytes | None = None
        """The provider's error event, and what followed it."""

    def shortcut(self, caller: Caller, otherwise: Callable[[bytes], None]) -> Callable[[bytes], None]:
        """What is to take the next read: a run if there is one, and else `otherwise`, which calls `feed`."""
        run = self._run
        if run is None or self._splitter.rest or self._is_over:
            return otherwise
        run.caller, run.send, run.otherwise = caller, self._gate.send, otherwise
        return run.feed

    def feed(self, data: bytes) -> None:
        if self._is_over:
            self._follow(data)
            return
        try:
            events = iter(self._splitter.feed(data))
            for raw in events:
                self._take(raw)
                if self._is_over:
                    self._follow(b"".join([*events, self._splitter.rest]))
            if self._run and self._run.is_due:
                self._report(self._run)
            if self._size > MAX_REPLY_BYTES and not self._is_over:
                raise too_large()
        except StreamError as error:
            self._fail(error)
        self._gate.flush()

    @property
    def _is_over(self) -> bool:
        return self._attempt.ended or self.error is not None

    def _follow(self, data: bytes) -> None:
        """Bytes after the end belong to it."""
        if self.own_words is not None and len(self.own_words) < _MOST_LAST_WORDS:
            self.own_words += data
        elif self.is_whole and data:
            self._gate.release(data)

    def _take(self, raw: bytes) -> None:
        if self._run and self._run.take(raw):
            self._gate.pass_delta(raw)
            return
        self._end_run()
        self._size += len(raw)
        decoder, before = self.decoder, self.decoder.events
        chunks = decoder.feed(raw)
        if decoder.ended:
            if self._accepts(chunks, raw):
                self._offer(raw)
                self._conclude(chunks, by_marker=True)
            return
        had_all_choices = self._has_all_choices
        if had_all_choices or not decoder.complete:
            self._attempt.push_decoded(decoder, chunks)
        elif decoder.events != before:  # the first choice's end must not start the wait for the trailer
            self._attempt.push(chunks)
        self._offer(raw)
        if decoder.complete and self._has_all_choices and not had_all_choices:
            self._attempt.push_decoded(decoder, [])

    def _end_run(self) -> None:
        if self._run:
            self._report(self._run)
            self._run = None

    def _report(self, run: Run) -> None:
        if run.texts:
            transcript, piece = self._gate.transcript, run.piece
            transcript.texts[piece.place].add(run.texts)
            piece.holder[piece.key] = "".join(run.texts)
            self._dialect.advance(run.event, len(run.texts))
            transcript.last = self._dialect.write(run.event)
            self._attempt.push_decoded(self.decoder, self.decoder.feed(transcript.last))
        self._size += run.size
        run.start_afresh()

    def settle(self) -> None:
        """Bring the transcript up to date."""
        if self._run:
            self._report(self._run)

    def _offer(self, raw: bytes) -> None:
        gate = self._gate
        if gate.calling and not self._splice and self._wanted == 1:
            gate.offer(raw, WAITS)  # whatever it is
            return
        event = event_in(raw)
        if (
            event is None
        ):  # a comment waits too, or it would stand in for an empty event, which counts for more
            gate.offer(raw, WAITS)
            return
        self._has_events = True
        try:
            self._offer_event(raw, event)
        except (AttributeError, LookupError, TypeError) as error:  # a field held something unforeseen
            raise ProtocolError(f"an event cannot be read ({type(error).__name__})") from None

    def _offer_event(self, raw: bytes, event: Event) -> None:
        gate, reading = self._gate, self._dialect.read(event)
        for index, ends in reading.choices.items():
            self._choices[index] = ends or (self._choices.get(index, False) and not reading.pieces)
        if self._splice:
            self._offer_all(self._splice.events(event))
            return
        gate.offer(raw, reading)
        is_plain = len(reading.pieces) == 1 and not (
            reading.facts or gate.is_holding or self.decoder.complete
        )
        if is_plain and self._wanted == 1 and self._attempt.started:
            [piece] = reading.pieces
            skim = self._dialect.skimmer(piece.place)
            self._run = Run(raw, event, piece, skim, self._period) if skim else None

    def _offer_all(self, events: Iterable[tuple[bytes, Reading]]) -> None:
        for raw, reading in events:
            self._gate.offer(raw, reading)

    @property
    def _has_all_choices(self) -> bool:
        return self._wanted == 1 or (len(self._choices) >= self._wanted and all(self._choices.values()))

    # The end.

    def finish(self, *, cleanly: bool) -> None:
        """The body has ended, or was cut or given up. It is whole if no more than its trailer is missing."""
        self._end_run()
        try:
            if not self._is_over and (cleanly or (self.decoder.complete and self._has_all_choices)):
                self._read_rest(bytes(self._splitter.rest), cleanly)
        except StreamError as error:
            self._fail(error)
        self._end_run()
        self._gate.flush()

    def _read_rest(self, rest: bytes, cleanly: bool) -> None:
        """`rest` has no blank line after it."""
        dialect, data = self._dialect, payload(rest)
        if json_object(data) is not None or (data and data.strip() == b"[DONE]"):
            self._padding = _BLANK_LINE if cleanly else b""
            self._take(rest + _BLANK_LINE)
            if self._is_over:
                return
            if dialect.closing:  # its clients would drop the event, which may hold text
                self._padding = b""
            rest = b""
        is_stray, was_complete = self._has_events and data is None, self.decoder.complete
        chunks = self.decoder.feed(rest) + self.decoder.finish()
        if not self._accepts(chunks, rest if is_stray else b""):
            return
        if is_stray and not was_complete:
            raise Truncated("the reply ended inside an event")
        is_marker_missing = not cleanly or dialect.needs_closing
        if not self._has_events:
            self._offer_as_stream(self._gate.take_held() + rest)
            is_marker_missing = True
        elif data == b"" and not is_marker_missing:
            self._gate.offer(rest, WAITS)
        if is_marker_missing:
            self._gate.offer(dialect.closing, WAITS)
        self._conclude(chunks, by_marker=False)

    def _offer_as_stream(self, body: bytes) -> None:
        """The provider did not stream, and a client that asked for a stream would find nothing in it."""
        whole = json_object(body)
        if whole is None:
            raise ProtocolError("the reply is not a stream of the expected format")
        self._gate.present_as_stream()
        try:
            events = list(self._dialect.events_of(whole))
        except (AttributeError, LookupError, TypeError):
            raise ProtocolError("the reply is not a stream, and cannot be read as a whole answer") from None
        for event in events:
            self._offer(self._dialect.write(event))

    def _accepts(self, chunks: list[Chunk], raw: bytes) -> bool:
        """Whether the decoder's last chunks, which `raw` brought, say that the reply is whole."""
        error = failure_in(chunks)
        if error:
            self._fail(error, raw if isinstance(error, ProviderError) and b'"error"' in raw else None)
        return not error

    def _conclude(self, chunks: list[Chunk], *, by_marker: bool) -> None:
        # In a format that has an end marker, only that shows a server to have made fewer choices than asked.
        may_be_fewer = by_marker or not self._dialect.closing
        if not (self._has_all_choices or (may_be_fewer and all(self._choices.values()))):
            raise Truncated("the reply ended before all its choices had finished")
        if self._splice:
            self._offer_all(self._splice.close())
        self.is_whole, self._run = True, None
        self._gate.release(padding=b"" if self._splice else self._padding)
        self._attempt.push(ending(chunks))

    def _fail(self, error: StreamError, own_words: bytes | None = None) -> None:
        self._end_run()
        self.error, self.own_words = error, own_words
        if own_words is None:
            self._attempt.fail(error)
        else:
            self._attempt.scope.deadline = anyio.current_time() + _LAST_WORDS_WAIT
