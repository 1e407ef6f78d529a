"""The embedded journal: one SQLite file, written by one process and readable by any number.

A tick's entries go into one packed row of the log. A stream gets a snapshot when it finishes, and all
that are running get one whenever the log has grown enough to be cleared. The writer keeps running
streams in memory as well, and changes them only after a commit, so readers see only what is stored.
"""

import os
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

import anyio
import anyio.to_thread
from msgspec.structs import replace

from ..errors import JournalError
from ..queue.journal import Claim, Entry
from ..state import Status
from . import sqlite_file
from .codec import decode, encode, fingerprint
from .folding import Fold, Snapshot, fold, pending
from .sqlite_line import Line
from .sqlite_salvage import Salvage, writing_soundly
from .sqlite_tables import Changes, Stored, Tables
from .store import Record, Summary

_LOG_BYTES = 8 * 2**20
_RECENT_BYTES = 4 * 2**20
_NO_ENTRIES = b"[]"
_UNREAD: Any = object()


class _Live(Fold):
    __slots__ = ("fingerprint", "number", "request", "saved_at", "unstored_request")

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored.snapshot)
        self.number, self.fingerprint = stored.number, stored.fingerprint
        self.request: Any = _UNREAD
        self.saved_at = self.cursor
        """The cursor of its snapshot on disk."""
        self.unstored_request: bytes | None = None
        """After `claim_new`, until its first write."""

    def stored(self) -> Stored:
        return Stored(self.number, self.fingerprint, self.snapshot())


def _detached(entry: Entry) -> Entry:
    """A source may go on changing the very object that it remembered."""
    return replace(entry, memo=decode(encode(entry.memo))) if entry.memo else entry


class SQLiteJournal(anyio.AsyncContextManagerMixin):
    """A `Store` in the file at `path`, which is made if need be. Every failure is a `JournalError`.

    Use it with `async with`. With `read_only` it can be opened while another process writes to it.
    Otherwise a damaged file is copied aside and rebuilt from all that can be read; see `salvage`.
    """

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        self.path = os.fspath(path)
        self.salvage: Salvage | None = None
        """Set if the file was found damaged when it was opened."""
        self._read_only = read_only
        self._writer, self._reader = Line(self.path), Line(self.path)
        self._one_change = anyio.Lock(fast_acquire=True)
        self._live: dict[str, _Live] = {}
        self._number = self._cursor = 0
        self._log_room = _LOG_BYTES
        self._in_step = False
        """Memory is known to agree with the file."""
        self._recent: dict[int, tuple[int, dict[str, tuple[int, Entry]]]] | None = None
        """Once anyone reads: the latest ticks' sizes and entries, each entry with the cursor before it."""
        self._recent_bytes = 0

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        if self._read_only:
            async with self._reader.opened(sqlite_file.reading):
                yield self
            return
        writing = partial(writing_soundly, partial(setattr, self, "salvage"))
        async with self._writer.opened(writing), self._reader.opened(sqlite_file.reading):
            await self._recover()
            try:
                yield self
            finally:
                with anyio.CancelScope(shield=True), suppress(JournalError):  # the log holds it all anyway
                    async with self._changing():
                        await self._clear_log()
                self._live = {}

    async def _recover(self) -> None:
        self._number, self._cursor = await self._writer(Tables.last_numbers)
        live = {}
        for stored, entries in await self._writer(Tables.load_with_log, None):
            if entries:
                live[stored.snapshot.entry.id] = stream = _Live(stored)
                for cursor, entry in entries:
                    stream.add(cursor, entry)
        self._live, self._in_step = live, True

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        if self._read_only:
            raise JournalError(f"the journal {self.path} was opened read-only")
        async with self._one_change:
            with anyio.CancelScope(shield=True):
                if not self._in_step:
                    await self._recover()
                self._in_step = False
                yield
                self._in_step = True

    async def claim(self, claims: Sequence[Claim]) -> Sequence[Entry | None]:
        """For each claim, all that is stored folded into one entry, or None if the stream starts afresh."""
        fingerprints = [fingerprint(claim.request) for claim in claims]
        async with self._changing():
            known = await self._writer(Tables.load, [c.id for c in claims if c.id not in self._live])
            changes, cursor = Changes(), self._cursor + 1
            answers: list[Entry | None] = []
            begun: set[str] = set()
            for claim, asked in zip(claims, fingerprints, strict=True):
                id = claim.id
                old = known.get(id) or (self._live[id].stored() if id in self._live else None)
                if old and old.fingerprint == asked and not claim.fresh:
                    answers.append(old.snapshot.entry)
                    continue
                if old:
                    known[id] = new = Stored(old.number, asked, old.snapshot.afresh(cursor))
                    changes.snapshots[new.number] = encode(new.snapshot)
                    changes.log = (cursor, _NO_ENTRIES)
                else:
                    self._number += 1
                    known[id] = new = Stored(self._number, asked, Snapshot(pending(id)))
                changes.streams.append((new.number, id, asked, Status.PENDING.value, 0))
                changes.requests[new.number] = encode(claim.request)
                answers.append(None)
                begun.add(id)
            if begun:
                await self._writer(Tables.commit, changes)
                self._cursor += changes.log is not None
            for id, stored in known.items():
                if not stored.snapshot.entry.status.finished:
                    self._live[id] = _Live(stored)
            return answers

    def claim_new(self, claim: Claim, asked: str | None = None) -> None:
        """Claim an id that the caller knows to be unused, without waiting: it is stored with its first write.

        `asked` is the request's `fingerprint`, if the caller has it already.
        """
        self._number += 1
        stream = _Live(Stored(self._number, asked or fingerprint(claim.request), Snapshot(pending(claim.id))))
        stream.unstored_request = encode(claim.request)
        self._live[claim.id] = stream

    async def write(self, entries: Sequence[Entry]) -> Collection[str]:
        """Store the entries of claimed streams, all or none. No stream is ever refused."""
        async with self._changing():
            live, cursor, changes = self._live, self._cursor + 1, Changes()
            if absent := [entry.id for entry in entries if entry.id not in live]:
                for id, stored in (await self._writer(Tables.load, absent)).items():
                    live[id] = _Live(stored)
                if unclaimed := [id for id in absent if id not in live]:
                    raise JournalError(f"the stream {unclaimed[0]!r} was written before it was claimed")
            ended = self._note_statuses(entries, cursor, changes)
            logged = [_detached(entry) for entry in entries if entry.id not in ended]
            changes.log = (cursor, packed := encode(logged))
            await self._writer(Tables.commit, changes)

            self._cursor = cursor
            self._log_room -= len(packed) + 16
            if self._recent is not None:
                kept = logged + [_detached(entry) for entry in entries if entry.id in ended]
                self._keep_recent(kept, len(packed) + sum(map(len, changes.snapshots.values())))
            for entry in logged:
                live[entry.id].add(cursor, entry)
            for id in ended:
                del live[id]
            if self._log_room < 0:
                await self._clear_log()
        return ()

    def _note_statuses(self, entries: Sequence[Entry], cursor: int, changes: Changes) -> set[str]:
        """Add the new statuses to `changes`, and the snapshots of the streams that end. Returns those."""
        live, ended, streaming = self._live, set(), Status.STREAMING
        for entry in entries:
            stream = live[entry.id]
            last, status = stream.last, entry.status
            if status is last.status is streaming and entry.attempts == last.attempts:
                continue
            changes.streams.append((stream.number, entry.id, stream.fingerprint, str(status), entry.attempts))
            if stream.unstored_request is not None:
                changes.requests[stream.number], stream.unstored_request = stream.unstored_request, None
            if status.finished:
                changes.snapshots[stream.number] = encode(fold(stream.snapshot(), [(cursor, entry)]))
                ended.add(entry.id)
        return ended

    def _keep_recent(self, entries: Sequence[Entry], size: int) -> None:
        recent, live = self._recent, self._live
        assert recent is not None
        recent[self._cursor] = (size, {entry.id: (live[entry.id].cursor, entry) for entry in entries})
        self._recent_bytes += size
        while self._recent_bytes > _RECENT_BYTES and len(recent) > 1:
            self._recent_bytes -= recent.pop(next(iter(recent)))[0]

    async def _clear_log(self) -> None:
        unsaved = [stream for stream in self._live.values() if stream.cursor != stream.saved_at]
        snapshots = {stream.number: encode(stream.snapshot()) for stream in unsaved}
        changes = Changes(snapshots=snapshots, log=(self._cursor, _NO_ENTRIES), clear_log=True)
        await self._writer(Tables.commit, changes)
        for stream in unsaved:
            stream.saved_at = stream.cursor
        # Long answers are rewritten no more often than the log grows by their size.
        self._log_room = max(_LOG_BYTES, sum(map(len, snapshots.values())))

    async def _snapshots(self, ids: Sequence[str]) -> dict[str, Snapshot]:
        if self._read_only:
            loaded = await self._reader(Tables.load_with_log, ids)
            return {s.snapshot.entry.id: fold(s.snapshot, later) for s, later in loaded}
        found = {id: self._live[id].snapshot() for id in ids if id in self._live}
        if absent := [id for id in ids if id not in found]:
            found |= {id: stored.snapshot for id, stored in (await self._reader(Tables.load, absent)).items()}
        return found

    async def get(self, id: str) -> Record | None:
        """A stream's request and all its entries folded into one, or None if it is unknown."""
        self._recent = self._recent or {}
        stream = self._live.get(id)
        request = stream.request if stream else _UNREAD
        if request is _UNREAD:
            request = await self._reader(Tables.request, id)
            if stream and stream.last.status is not Status.PENDING:  # a backlog stays on disk
                stream.request = request
        snapshot = (await self._snapshots([id])).get(id)
        return Record(request, snapshot.entry, snapshot.cursor) if snapshot else None

    async def read(self, id: str, after: int = 0) -> Sequence[tuple[int, Entry]]:
        """The entries that follow the cursor `after`, each with its own cursor. See `Store.read`."""
        self._recent = self._recent or {}
        if stream := self._live.get(id):
            exact = self._recent_entries(id, after, stream.cursor)
            return stream.snapshot().catch_up(after) if exact is None else exact
        if snapshot := (await self._snapshots([id])).get(id):
            return self._recent_entries(id, after, snapshot.cursor) or snapshot.catch_up(after)
        return []

    def _recent_entries(self, id: str, after: int, cursor: int) -> Sequence[tuple[int, Entry]] | None:
        """The stream's entries between two cursors, if they are all still in memory."""
        recent, found = self._recent or {}, []
        while cursor > after and cursor in recent:
            before, entry = recent[cursor][1][id]
            found.append((cursor, entry))
            cursor = before
        return found[::-1] if cursor == after else None

    async def entries(self, ids: Sequence[str]) -> dict[str, Entry]:
        """All that is stored of each of these streams, folded. Unknown ids are left out."""
        return {id: snapshot.entry for id, snapshot in (await self._snapshots(ids)).items()}

    async def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        """The status of each of these streams. Unknown ids are left out."""
        return await self._reader(Tables.statuses, ids)

    async def counts(self) -> dict[Status, int]:
        """How many streams have each status."""
        return await self._reader(Tables.counts)

    async def in_use(self) -> bool:
        """Some process has the journal open for writing."""
        return await anyio.to_thread.run_sync(sqlite_file.has_writer, self.path)

    async def note(self, name: str) -> Any:
        """What `write_notes` stored under `name`, or None."""
        return await self._reader(Tables.note, name)

    async def write_notes(self, notes: Mapping[str, Any]) -> None:
        """Store JSON data about the job as a whole."""
        async with self._changing():
            await self._writer(Tables.write_notes, {name: encode(value) for name, value in notes.items()})

    async def label(self, name: str, id: str) -> None:
        """Make `name` stand for the stream `id`, in place of any other."""
        await self.write_notes({f"label:{name}": id})

    async def labelled(self, name: str) -> str | None:
        """The id that `name` stands for, or None."""
        id: str | None = await self.note(f"label:{name}")
        return id

    async def list(
        self,
        *,
        status: Status | None = None,
        after: str | None = None,
        limit: int = 100,
        newest_first: bool = False,
        containing: str | None = None,
    ) -> Sequence[Summary]:
        """One page of streams, in the order in which they were first claimed, or the reverse.

        `after` is the last id of the page before. `containing` keeps the ids that hold this exact text.
        """
        return await self._reader(Tables.page, status, after, limit, newest_first, containing)
