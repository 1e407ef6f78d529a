"""One attempt's way into its stream: chunks pass the time limits and the join, and reach the sink.

    waiting --first chunk--> started --Done--------------> ended, and `on_done` was called
       |                        |
       +------------------------+--fail(), a time limit--> ended, with `error`
                                +--drop()----------------> ended, with neither: it is no longer wanted

It ends once, and whatever is pushed after that is ignored. Usage and errors are not a first chunk.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import anyio

from ..adapters import Decoder
from ..chunks import Chunk, Done, Error, Logprobs, Text, Usage
from ..errors import ProtocolError, StreamTimeout, Truncated
from ..runtime.tasks import loop_clock
from ..state import estimate_tokens
from .joins import Join
from .source import Sink

_ENDINGS = frozenset((Usage, Done, Error))
_TRAILER = 1.0  # for the usage report that follows a finish reason
_DRAIN = 0.25  # for the end of the body, without which the connection is not reused
# Moving a deadline costs as much as decoding a token, so it is set this much late and moved as rarely.
_SLACK = 0.05
# Silence may be thought, but so much blank text over so long is a model that has lost its way.
_BLANK_READS, _BLANK_SECONDS = 10, 15.0


@dataclass(frozen=True, slots=True)
class Attempt:
    """What is known when an attempt is about to begin, as `resume` and `on_retry` are told it."""

    number: int
    """From 1."""
    text_so_far: str
    error: BaseException | None
    """Why the last attempt failed. None if there was none in this process."""
    delay: float = 0
    """The seconds between that failure and this attempt."""
    reasoning_so_far: str = ""


class LiveAttempt:
    """The attempt runs inside `scope`, which ends it when a limit runs out or nothing more is wanted."""

    __slots__ = (
        "_blank",
        "_clock",
        "_deltas",
        "_earlier",
        "_events",
        "_first_chunk",
        "_idle",
        "_join",
        "_on_done",
        "_on_first",
        "_renew_at",
        "deadline",
        "due",
        "ended",
        "error",
        "on_headers",
        "scope",
        "sink",
        "started",
        "usage",
    )

    def __init__(
        self,
        sink: Sink,
        join: Join | None,
        first_chunk: float | None,
        idle: float | None,
        deadline: float,
        on_first: Callable[["LiveAttempt"], None],
        on_done: Callable[["LiveAttempt", Done], None],
    ) -> None:
        self.sink = sink
        self._join = join
        self._first_chunk = first_chunk or math.inf
        self._idle = idle or math.inf
        self.deadline = deadline
        """Of all attempts together."""
        self._on_first = on_first
        self._on_done = on_done
        self.on_headers: Callable[[Mapping[str, str]], None] | None = None
        self._clock = loop_clock()
        self._renew_at = -math.inf
        self._deltas = self._events = 0
        self._blank = (-1, 0.0, 0)  # a run of blank reads: the decoder's events then, its start, its length
        self._earlier = join.characters if join else 0  # with no join, the stream is empty
        self.scope = anyio.CancelScope()
        self._set_due(self._clock() + self._first_chunk)
        self.started = False
        """A chunk has come."""
        self.ended = False
        """Nothing more is taken: the attempt has finished, failed or been dropped."""
        self.error: BaseException | None = None
        self.usage: Usage | None = None

    def _set_due(self, due: float) -> None:
        self.due = due
        watchdog = self.sink.watchdog
        if watchdog is None:
            self.scope.deadline = due
        elif due < watchdog.looks_at:
            watchdog.look_by(due)

    def push(self, chunks: list[Chunk]) -> None:
        """Take a batch, in which `Done` or `Error` can only be last. An empty one is a sign of life."""
        if self.ended:
            return
        now = self._clock()
        if now >= self._renew_at:
            self._renew(now, chunks)
        if not chunks:
            return
        last = type(chunks[-1])
        if last is not Text:
            if last in _ENDINGS:
                self._take_ending(chunks)
                return
            if last is Logprobs:  # they are no tokens of their own
                self._deltas -= sum(type(chunk) is Logprobs for chunk in chunks)
        self._deltas += len(chunks)
        if self._join is None:
            self.sink.push(chunks)
        else:
            self._join.push(chunks)

    def push_decoded(self, decoder: Decoder, chunks: list[Chunk]) -> None:
        """Take a decoder's batch. The decoder knows progress from keep-alives, and when the end is near."""
        if decoder.events == self._events:
            if chunks:
                self._push_without_progress(chunks)
        else:
            self._events = decoder.events
            self.push(chunks)
            if decoder.complete and not self.ended:
                self._renew_at = -math.inf  # if more does come, the idle limit is back
                self._set_due(self._clock() + _TRAILER)

    def _push_without_progress(self, chunks: list[Chunk]) -> None:
        """Blank text is kept, but moves no deadline."""
        if not self.started or self.ended:
            return self.push(chunks)
        now, renew_at, self._renew_at = self._clock(), self._renew_at, math.inf
        self.push(chunks)
        self._renew_at = renew_at
        events, since, reads = self._blank
        self._blank = (events, since, reads + 1) if events == self._events else (self._events, now, 1)
        if events == self._events and reads >= _BLANK_READS and now > since + min(_BLANK_SECONDS, self._idle):
            self.fail(ProtocolError(f"the model has written only blank text for {now - since:.0f} s"))
        return None

    def hold_deadline(self) -> None:
        """We have stopped reading, so silence is no stall. The next push brings the idle limit back."""
        if not self.ended:
            self._renew_at = -math.inf
            self._set_due(math.inf)

    def salvage(self, decoder: Decoder) -> None:
        """The reply was cut or timed out. It is whole only if no more than its trailer was missing."""
        if not (self.ended or self.sink.stopped):
            complete, last = decoder.complete, decoder.finish()
            self.push(last if complete else [chunk for chunk in last if type(chunk) is Usage])

    def _renew(self, now: float, chunks: list[Chunk]) -> None:
        if not self.started:
            is_text = chunks and type(chunks[0]) is Text
            if not is_text and all(isinstance(chunk, (Usage, Error)) for chunk in chunks):
                if now + self._idle < math.inf:
                    self._set_due(max(self.due, now + self._idle))
                return
            self.started = True
            self._on_first(self)
        self._renew_at = now + self._idle * _SLACK
        self._set_due(self._renew_at + self._idle)

    def _take_ending(self, chunks: list[Chunk]) -> None:
        content: list[Chunk] = [chunk for chunk in chunks if type(chunk) not in _ENDINGS]
        if content:
            self.push(content)
        for chunk in chunks:
            if type(chunk) is Usage:
                self.usage = self.usage + chunk if self.usage else chunk
                self.sink.push([chunk])
            elif type(chunk) is Error:
                self.fail(chunk.exception())
            elif type(chunk) is Done:
                self.ended = True
                self._set_due(self._clock() + _DRAIN)
                self._on_done(self, self._join.close(chunk) if self._join else chunk)

    def fail(self, error: BaseException) -> None:
        """End the attempt with `error`, unless it has ended already."""
        if not self.ended:
            self.error = error
            self.drop()

    def drop(self) -> None:
        self.ended = True
        self.scope.cancel()

    def conclude(self) -> None:
        """The attempt's task has come back. If it never said how it ended, say so now."""
        if self.ended:
            return
        if not self.scope.cancel_called:
            self.fail(
                Truncated("the source ended without a Done chunk; yield Done() once the answer is whole")
            )
        elif self.started:
            self.fail(StreamTimeout(f"no progress for {self._idle:g} s", code="idle"))
        else:
            self.fail(StreamTimeout(f"no first chunk within {self._first_chunk:g} s", code="first_chunk"))

    def output_tokens(self) -> int:
        """An estimate of what the attempt has generated."""
        return estimate_tokens(self._deltas, self._characters() - self._earlier)

    def _characters(self) -> int:
        state = self.sink.state
        return self._join.characters if self._join else len(state.text) + len(state.reasoning)
