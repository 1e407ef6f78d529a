"""Find damage when a journal is opened for writing, and save all that can be read.

- The damaged file is copied before anything changes, and the new one takes its place in one step.
- Only what matches its checksum is believed. A snapshot names its own stream, so it needs no other row.
- The log counts only up to its first gap, since text after a gap would be spliced onto text before it.
- A stream that lost its snapshot or its request is marked as failed, so it runs again only when asked to.
"""

import itertools
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from logging import WARNING
from pathlib import Path
from typing import Any, NamedTuple

from ..chunks import Error
from ..queue.journal import Entry
from ..runtime.log import log
from ..state import Status
from . import sqlite_file
from .codec import decode, decode_entries, decode_snapshot, encode, fingerprint
from .folding import Snapshot, fold, pending
from .sqlite_file import Damaged
from .sqlite_pages import Pages
from .sqlite_tables import Changes, Tables, unseal

_LOST = Error("this stream was lost when the journal was damaged", "StreamError")
_NOT_OURS = (Damaged, ValueError, TypeError, LookupError, AttributeError)  # from decoding another kind of row
# All that was found, in a database of its own, so that memory does not grow with the journal.
_FINDS = """
CREATE TABLE streams (number INTEGER PRIMARY KEY, id, fingerprint, status);
CREATE TABLE requests (number INTEGER PRIMARY KEY, fingerprint, request);
CREATE TABLE snapshots (id PRIMARY KEY, number, snapshot);
CREATE INDEX by_id ON streams (id);
CREATE INDEX by_number ON snapshots (number);
"""
_EACH_STREAM = """
WITH known AS (
    SELECT id, coalesce(streams.number, snapshots.number) AS number, fingerprint, status, snapshot
    FROM snapshots LEFT JOIN streams USING (id)
    UNION ALL SELECT id, number, fingerprint, status, NULL FROM streams
    WHERE id NOT IN (SELECT id FROM snapshots) AND number NOT IN (SELECT number FROM snapshots)
)
SELECT id, known.fingerprint, status, snapshot, requests.fingerprint, request
FROM known LEFT JOIN requests USING (number) GROUP BY id ORDER BY number
"""


class Salvage(NamedTuple):
    """What was done about a damaged journal."""

    copy: str
    """The path of the damaged file, as it was found."""
    done: int
    """How many finished answers were saved."""


@contextmanager
def writing_soundly(on_salvage: Callable[[Salvage], None], path: str) -> Iterator[sqlite3.Connection]:
    with sqlite_file.sole_writer(path):
        if _is_damaged(path):
            on_salvage(_salvage(os.path.realpath(path)))
        with sqlite_file.writing(path) as connection:
            yield connection


def _is_damaged(path: str) -> bool:
    try:
        with closing(sqlite_file.connect(path, "rw")) as connection:
            if not sqlite_file.is_blank(connection, path):
                sqlite_file.check_structure(connection)
                Tables(connection).check_records()
                connection.execute("DELETE FROM notes WHERE 0")  # can it be written?
    except Exception as error:
        if sqlite_file.is_damaged_journal(path, error):
            return True
        raise
    return False


def _salvage(path: str) -> Salvage:
    names = (f"{path}.damaged{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    for side in ("", "-wal"):
        if os.path.exists(path + side):
            sqlite_file.create(copy + side)
            shutil.copyfile(path + side, copy + side)
    draft = f"{path}-salvage"
    _remove(draft, "", "-wal", "-shm")
    sqlite_file.create(draft)
    with closing(sqlite3.connect("")) as scratch, sqlite_file.writing(draft) as connection:
        finds = _Finds(scratch)
        with open(copy, "rb") as file:
            for rowid, values in Pages(file).rows():
                with suppress(*_NOT_OURS):
                    finds.add(rowid, values)
        tables = Tables(connection)
        finds.store(tables)
        done = tables.counts()[Status.DONE]
    _remove(path, "-wal", "-shm")
    os.replace(draft, path)
    log(WARNING, "journal.salvaged", copy=copy, done=done)
    return Salvage(copy, done)


def _remove(path: str, *sides: str) -> None:
    for side in sides:
        Path(path + side).unlink(missing_ok=True)


class _Finds:
    def __init__(self, scratch: sqlite3.Connection) -> None:
        scratch.executescript(_FINDS)
        self._execute = scratch.execute
        self._notes: dict[str, bytes] = {}
        self._log: dict[int, list[Entry]] = {}
        self._cursor = 0

    def add(self, rowid: int, values: list[Any]) -> None:
        """A page does not say which table it belongs to, but each table's rows have their own shape."""
        match values:
            case [None, str(id), str(asked), str(status), int()]:
                self._execute("REPLACE INTO streams VALUES (?, ?, ?, ?)", (rowid, id, asked, status))
            case [str(name), bytes(sealed)]:
                self._notes[name] = unseal(sealed)
            case [None, bytes(sealed)]:
                self._add_record(rowid, unseal(sealed))

    def _add_record(self, rowid: int, data: bytes) -> None:
        with suppress(*_NOT_OURS):
            match decode(data):
                case [[str(), *_], int(cursor), list()]:
                    id = decode_snapshot(data).entry.id
                    self._cursor = max(self._cursor, cursor)
                    self._execute("REPLACE INTO snapshots VALUES (?, ?, ?)", (id, rowid, data))
                    return
                case list():
                    self._log[rowid] = decode_entries(data)
                    return
        self._execute("REPLACE INTO requests VALUES (?, ?, ?)", (rowid, fingerprint(decode(data)), data))

    def _logged(self) -> dict[str, list[tuple[int, Entry]]]:
        logged: dict[str, list[tuple[int, Entry]]] = {}
        cursor = min(self._log, default=0)
        is_the_start = cursor == 1 or not self._log.get(cursor)  # clearing the log leaves an empty row
        while is_the_start and cursor in self._log:
            for entry in self._log[cursor]:
                logged.setdefault(entry.id, []).append((cursor, entry))
            cursor += 1
        return logged

    def store(self, tables: Tables) -> None:
        logged = self._logged()
        cursor = max([self._cursor, *self._log]) + 1
        found = self._execute(_EACH_STREAM)
        numbers = itertools.count(1)
        while some := found.fetchmany(200):
            changes = Changes()
            for id, listed, status, data, asked, request in some:
                snapshot = decode_snapshot(data) if data else Snapshot(pending(id))
                snapshot = fold(snapshot, [pair for pair in logged.get(id, ()) if pair[0] > snapshot.cursor])
                has_request = asked is not None and listed in (None, asked)
                if not snapshot.entry.status.finished and (status in sqlite_file.ENDED or not has_request):
                    last = snapshot.entry
                    ending = Entry(id, [_LOST], Status.ERROR, last.attempts, last.text_deltas)
                    snapshot = fold(snapshot, [(cursor, ending)])
                number, entry = next(numbers), snapshot.entry
                changes.streams.append((number, id, listed or asked or "", str(entry.status), entry.attempts))
                changes.requests[number] = request if has_request else encode(None)
                changes.snapshots[number] = encode(snapshot)
            tables.commit(changes)
        tables.commit(Changes(log=(cursor, encode([]))))
        tables.write_notes(self._notes)
