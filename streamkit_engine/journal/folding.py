"""A stream's entries folded into one, and the catch-up for a reader whose cursor was folded away."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from ..chunks import NO_USAGE, Chunk, Error, Rewind, Text, Usage
from ..queue.journal import Entry
from ..state import Status, StreamState

_HELD_DELTAS = 64


class Snapshot(msgspec.Struct, frozen=True, array_like=True):
    """A stream as of `cursor`. This is a stored format."""

    entry: Entry
    cursor: int = 0
    spent: list[tuple[int, Usage]] = []
    """The total usage at each cursor where it changed, since a `Rewind` does not take usage back."""

    def catch_up(self, after: int) -> list[tuple[int, Entry]]:
        """What takes a reader from the cursor `after` to this one, without the entries in between."""
        if after == self.cursor:
            return []
        if not after:
            return [(self.cursor, self.entry)]
        seen = next((usage for cursor, usage in reversed(self.spent) if cursor <= after), NO_USAGE)
        total = next((chunk for chunk in self.entry.chunks if type(chunk) is Usage), NO_USAGE)
        chunks: list[Chunk] = [Rewind("")]
        if (unseen := total - seen) != NO_USAGE:
            chunks.append(replace(unseen, raw=total.raw))
        chunks += [chunk for chunk in self.entry.chunks if type(chunk) is not Usage]
        return [(self.cursor, replace(self.entry, chunks=chunks))]

    def afresh(self, cursor: int) -> "Snapshot":
        """The same stream with all that it held discarded."""
        spent = [*self.spent, (cursor, NO_USAGE)] if self.spent else []
        return Snapshot(pending(self.entry.id), cursor, spent)


def pending(id: str) -> Entry:
    """What is stored of a stream that has only been claimed."""
    return Entry(id, [], Status.PENDING, 0, 0)


class Fold:
    """A snapshot that takes further entries, each in time proportional to its own size."""

    __slots__ = ("_deltas", "_memo", "_spent", "_state", "cursor", "last")

    def __init__(self, snapshot: Snapshot) -> None:
        self.last = snapshot.entry
        self.cursor = snapshot.cursor
        # A short reply comes whole in its last entry, and needs no reducer before that.
        self._state = StreamState(snapshot.entry.chunks) if snapshot.entry.chunks else None
        self._deltas: list[str] = []  # nearly every entry is just text, which can wait to be applied in bulk
        self._memo: dict[str, Any] | None = snapshot.entry.memo
        self._spent = list(snapshot.spent)

    def add(self, cursor: int, entry: Entry) -> None:
        self.cursor, self.last = cursor, entry
        if entry.memo:
            self._memo = {**(self._memo or {}), **entry.memo}
        chunks = entry.chunks
        if len(chunks) == 1 and type(only := chunks[0]) is Text and len(self._deltas) < _HELD_DELTAS:
            self._deltas.append(only.delta)
        elif chunks:
            state = self._current_state()
            usage = state.usage
            state.apply(chunks)
            if state.usage is not usage:
                self._spent.append((cursor, replace(state.usage, raw=None)))

    def _current_state(self) -> StreamState:
        self._state = self._state or StreamState()
        if self._deltas:
            self._state.apply([Text("".join(self._deltas))])
            self._deltas.clear()
        return self._state

    def snapshot(self) -> Snapshot:
        last = self.last
        chunks = self._current_state().replay() if self._state or self._deltas else []
        if last.status is not Status.ERROR and chunks and type(chunks[-1]) is Error:
            chunks.pop()  # it failed once, and has been run again since
        memo = self._memo and dict(self._memo)
        entry = Entry(last.id, chunks, last.status, last.attempts, last.text_deltas, memo)
        return Snapshot(entry, self.cursor, self._spent[:])


def fold(snapshot: Snapshot, entries: Iterable[tuple[int, Entry]]) -> Snapshot:
    """`snapshot` after the `entries` that follow it, each with its cursor."""
    folding = Fold(snapshot)
    for cursor, entry in entries:
        folding.add(cursor, entry)
    return folding.snapshot()
