"""A journal's tables, through one connection. Every method blocks, and is called in a thread.

A statement takes many rows at once: each call into SQLite gives up the interpreter's lock, and getting
it back from a busy event loop can take milliseconds.
"""

import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from ..queue.journal import Entry
from ..state import Status
from .codec import decode, decode_entries, decode_snapshot
from .folding import Snapshot, pending
from .sqlite_file import ENDED, Damaged
from .store import Summary

_AT_ONCE = 190  # rows of five values; older SQLites take 999 values in a statement


class Stored(NamedTuple):
    number: int
    fingerprint: str
    snapshot: Snapshot


@dataclass(slots=True)
class Changes:
    """What one transaction writes. Requests and snapshots are encoded, and keyed by stream number."""

    streams: list[tuple[int, str, str, str, int]] = field(default_factory=list)
    requests: dict[int, bytes] = field(default_factory=dict)
    snapshots: dict[int, bytes] = field(default_factory=dict)
    log: tuple[int, bytes] | None = None
    """The cursor, and the entries of all streams packed together. The last row keeps the count."""
    clear_log: bool = False


def _seal(data: bytes) -> bytes:
    """SQLite checks its own structure but not what it holds, and a flipped bit must not pass as an answer."""
    return zlib.crc32(data).to_bytes(4) + data


def unseal(sealed: bytes) -> bytes:
    if type(sealed) is not bytes or zlib.crc32(data := sealed[4:]).to_bytes(4) != sealed[:4]:
        raise Damaged("a record does not match its checksum")
    return data


def _status(word: str) -> Status:
    try:
        return Status(word)
    except ValueError:
        raise Damaged("a stream has no known status") from None


class Tables:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._execute = connection.execute

    def _select(self, query: str, ids: Sequence[str]) -> Iterator[Any]:
        for start in range(0, len(ids), _AT_ONCE):
            some = ids[start : start + _AT_ONCE]
            yield from self._execute(f"{query} WHERE id IN ({','.join('?' * len(some))})", some).fetchall()

    def _insert(self, into: str, rows: Sequence[tuple[Any, ...]], otherwise: str = "") -> None:
        for start in range(0, len(rows), _AT_ONCE):
            some = rows[start : start + _AT_ONCE]
            values = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            self._execute(f"{into} VALUES {values} {otherwise}", list(chain.from_iterable(some)))

    def commit(self, changes: Changes) -> None:
        with self._connection:
            self._execute("BEGIN IMMEDIATE")
            self._insert(
                "INSERT INTO streams",
                changes.streams,
                "ON CONFLICT (number) DO UPDATE SET "
                "fingerprint = excluded.fingerprint, status = excluded.status, attempts = excluded.attempts",
            )
            for table, blobs in (("requests", changes.requests), ("snapshots", changes.snapshots)):
                self._insert(f"REPLACE INTO {table}", [(key, _seal(data)) for key, data in blobs.items()])
            if changes.clear_log:
                self._execute("DELETE FROM log")
            if changes.log:
                self._execute("INSERT INTO log VALUES (?, ?)", (changes.log[0], _seal(changes.log[1])))

    def check_records(self) -> None:
        """Raises unless every record matches its checksum, and every stream has those that it should."""
        for column, table in (
            ("request", "requests"),
            ("snapshot", "snapshots"),
            ("entries", "log"),
            ("value", "notes"),
        ):
            for (sealed,) in self._execute(f"SELECT {column} FROM {table}"):
                unseal(sealed)
        incomplete = (
            "SELECT 1 FROM streams WHERE number NOT IN (SELECT number FROM requests) "
            "OR fingerprint GLOB '*[^0-9a-f]*' "
            f"OR status IN {ENDED} AND number NOT IN (SELECT number FROM snapshots)"
        )
        if self._execute(incomplete).fetchall():
            raise Damaged("a stream is not whole")

    def last_numbers(self) -> tuple[int, int]:
        """The highest stream number and the highest cursor."""
        query = "SELECT (SELECT max(number) FROM streams), (SELECT max(cursor) FROM log)"
        number, cursor = self._execute(query).fetchone()
        return number or 0, cursor or 0

    def load(self, ids: Sequence[str]) -> dict[str, Stored]:
        """The streams as of their snapshots."""
        query = "SELECT id, number, fingerprint, snapshot FROM streams LEFT JOIN snapshots USING (number)"
        return {
            id: Stored(number, fingerprint, decode_snapshot(unseal(data)) if data else Snapshot(pending(id)))
            for id, number, fingerprint, data in self._select(query, ids)
        }

    def load_with_log(self, ids: Sequence[str] | None) -> list[tuple[Stored, list[tuple[int, Entry]]]]:
        """The streams, or all that are in the log, each with the entries that follow its snapshot."""
        with self._connection:
            self._execute("BEGIN")  # or a fold could come between the two reads
            stored = self.load(ids or ())
            logged: dict[str, list[tuple[int, Entry]]] = {}
            # Only unfinished streams are logged, but a finished one may have been run again since.
            after = min((each.snapshot.cursor for each in stored.values()), default=0)
            for cursor, data in self._execute("SELECT * FROM log WHERE cursor > ? ORDER BY 1", (after,)):
                for entry in decode_entries(unseal(data)):
                    if ids is None or entry.id in stored:
                        logged.setdefault(entry.id, []).append((cursor, entry))
            if ids is None:
                stored = self.load(list(logged))
        return [
            (each, [pair for pair in logged.get(id, ()) if pair[0] > each.snapshot.cursor])
            for id, each in stored.items()
        ]

    def request(self, id: str) -> Any:
        found = list(self._select("SELECT request FROM streams JOIN requests USING (number)", [id]))
        return decode(unseal(found[0][0])) if found else None

    def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        return {id: _status(status) for id, status in self._select("SELECT id, status FROM streams", ids)}

    def page(
        self, status: Status | None, after: str | None, limit: int, newest_first: bool, containing: str | None
    ) -> list[Summary]:
        beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
        conditions = {
            "status = :status": status,
            f"number {beyond} (SELECT number FROM streams WHERE id = :after)": after,
            "instr(id, :containing)": containing,
        }
        where = " AND ".join(condition for condition, value in conditions.items() if value is not None)
        rows = self._execute(
            f"SELECT id, status, attempts FROM streams WHERE {where or 1} "
            f"ORDER BY number {order} LIMIT :limit",
            {
                "status": status and str(status),
                "after": after,
                "containing": containing,
                "limit": max(limit, 0),
            },
        )
        return [Summary(id, _status(status), attempts) for id, status, attempts in rows]

    def counts(self) -> dict[Status, int]:
        counts = dict(self._execute("SELECT status, count(*) FROM streams GROUP BY status"))
        return {status: counts.get(status, 0) for status in Status}

    def note(self, name: str) -> Any:
        found = self._execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchall()
        return decode(unseal(found[0][0])) if found else None

    def write_notes(self, notes: Mapping[str, bytes]) -> None:
        self._insert("REPLACE INTO notes", [(name, _seal(value)) for name, value in notes.items()])
