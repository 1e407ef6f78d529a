"""The ledger: an entry for each attempt, and the `Usage` that no provider reports.

A provider reports usage at the end of a reply, so a reply that is cut is paid for but not reported. Its
prompt and its output are estimated, as `unreported_input_tokens` and `unreported_tokens`. Whether that output
was `wasted` or `saved` is known only from the next attempt: a restart wastes it, and a continuation that goes
on to finish has saved it.
"""

import time
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from ..adapters.failures import cause_of, classify
from ..chunks import NO_USAGE, Chunk, Usage
from ..state import StreamState
from .memo import Key, Memo


class AttemptRecord(msgspec.Struct, omit_defaults=True, gc=False):
    """One request of a stream, as `Stream.history` lists it. It is stored with the stream."""

    number: int
    """From 1."""
    started: float
    """Seconds since the epoch, as are the other times."""
    model: str | None = None
    """The `preset:name` that was asked."""
    endpoint: str | None = None
    """Its address, with no password or query."""
    member: int | None = None
    """In a pool, its place in the list, from 1."""
    first_chunk: float | None = None
    ended: float | None = None
    outcome: str = "stopped"
    """`done`, `stopped` (by us, as when a race is lost), or why it failed, such as `HTTP 503`."""
    message: str | None = None
    """The start of the failure's own words."""
    usage: Usage = NO_USAGE
    """What this request cost: as reported or, if it was cut first, by estimate."""


_MESSAGE_LENGTH = 300
_NO_ESTIMATES: dict[str, Any] = {"unreported_tokens": 0, "unreported_input_tokens": 0}


def record_key(number: int) -> Key[AttemptRecord]:
    return Key(f"attempt:{number}", AttemptRecord)


def history(memo: Memo, attempts: int) -> list[AttemptRecord]:
    """A stream's entries in order. An attempt that a crash or an abort cut short has none."""
    return [record for number in range(1, attempts + 1) if (record := record_key(number).get(memo))]


class Books(Protocol):
    """The part of a `Sink` that a ledger writes to."""

    state: StreamState

    def push(self, chunks: list[Chunk]) -> None: ...

    def record(self, attempt: AttemptRecord) -> None: ...


class Ledger:
    """For one run of one stream."""

    __slots__ = ("_carried", "_in_hand", "_metered", "_owed", "_sink")

    def __init__(self, sink: Books, *, metered: bool) -> None:
        self._sink = sink
        self._carried = sink.state.text_tokens  # by failed attempts, and not yet known to be saved or wasted
        # The attempts of a reply that may yet be re-attached, and then report its own usage.
        self._in_hand: list[AttemptRecord] = []
        self._owed = NO_USAGE
        self._metered = metered

    def open(self, number: int, model: str | None, endpoint: str | None) -> AttemptRecord:
        self._metered = model is not None
        return AttemptRecord(number, time.time(), model, endpoint)

    def close(
        self,
        record: AttemptRecord,
        reported: Usage | None,
        prompt: int,
        generated: int,
        error: BaseException | None,
    ) -> None:
        """The attempt has ended unfinished. By estimate, it read `prompt` tokens and `generated` so many."""
        reported = reported or NO_USAGE
        unreported = Usage(
            unreported_tokens=max(generated - reported.output_tokens, 0),
            unreported_input_tokens=0 if reported.input_tokens else prompt,
        )
        self._carried += generated and max(generated, reported.output_tokens)
        if error:
            known = classify(error)
            # Only ours is known to hold no key.
            record.message = str(error)[:_MESSAGE_LENGTH] if known is error else None
            record.outcome = cause_of(error)
        self._enter(record, replace(reported + unreported, raw=None))
        self._in_hand.append(record)

    def finish(self, record: AttemptRecord, reported: Usage | None, *, reattached: bool) -> None:
        """The attempt has ended well."""
        record.outcome = "done"
        self._enter(record, replace(reported, raw=None) if reported else NO_USAGE)
        if reattached:
            self.replayed()
        if self._carried or self._in_hand or self._owed is not NO_USAGE:
            self._charge(Usage(saved_tokens=self._carried))

    def _enter(self, record: AttemptRecord, usage: Usage) -> None:
        record.ended, record.usage = time.time(), usage
        self._sink.record(record)

    def replayed(self) -> None:
        """The reply in hand reports all its tokens after all, so the estimates are withdrawn."""
        for record in self._in_hand:
            self._sink.record(replace(record, usage=replace(record.usage, **_NO_ESTIMATES)))
        self._in_hand = []

    def settle(self, *, wasted: bool = False) -> None:
        """The reply in hand is given up. With `wasted`, so is the text that stands."""
        lost = self._carried if wasted else 0
        self._carried -= lost
        if lost or self._in_hand or self._owed is not NO_USAGE:  # most requests owe nothing
            self._charge(Usage(wasted_tokens=lost))

    def _charge(self, usage: Usage) -> None:
        for record in self._in_hand:
            usage += Usage(**{name: getattr(record.usage, name) for name in _NO_ESTIMATES})
        self._in_hand = []
        if usage != NO_USAGE:
            self._owed += usage
        # A source that says nothing of tokens gets no `Usage` chunks from us either.
        if self._owed is not NO_USAGE and (self._metered or self._sink.state.usage.total_tokens):
            self._sink.push([self._owed])
            self._owed = NO_USAGE
