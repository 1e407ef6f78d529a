"""A journal's file: making it, owning it, recognising it, and saying what is wrong with it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ..errors import JournalError
from ..state import Status
from .sqlite_pages import PAGE

VERSION = 1
ENDED = tuple(status.value for status in Status if status.finished)
_APPLICATION = int.from_bytes(b"SKJL")
_OWNER_ONLY = 0o600  # SQLite gives its side files the same
# Requests and snapshots are apart from the statuses, or each change of status would rewrite them.
_SCHEMA = f"""
PRAGMA page_size = {PAGE};
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE streams (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, fingerprint TEXT NOT NULL,
    status TEXT NOT NULL, attempts INTEGER NOT NULL
);
CREATE INDEX streams_by_status ON streams (status);
CREATE TABLE requests (number INTEGER PRIMARY KEY, request BLOB NOT NULL);
CREATE TABLE snapshots (number INTEGER PRIMARY KEY, snapshot BLOB NOT NULL);
CREATE TABLE log (cursor INTEGER PRIMARY KEY, entries BLOB NOT NULL);
CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB NOT NULL);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Damaged(Exception):
    """The file holds something that we never wrote."""


class _Foreign(Exception):
    """The file does not say that it is a journal."""


def _is_damage(error: Exception) -> bool:
    """Our SQL is fixed, so if SQLite finds fault with it, the schema is damaged."""
    if isinstance(error, sqlite3.Error):
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
        return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return isinstance(error, Damaged | _Foreign | UnicodeDecodeError)


def is_damaged_journal(path: str, error: Exception) -> bool:
    """Whether that is why checking the file raised `error`. No connection may be open; see `create`."""
    with open(path, "rb") as file:
        page = file.read(PAGE)
    is_ours = page[68:72] == _APPLICATION.to_bytes(4) or b"CREATE INDEX streams_by_status ON" in page
    looks_read_only = page[18:19] > b"\2"  # SQLite will not write a format that it does not know
    return is_ours and (_is_damage(error) or looks_read_only)


@contextmanager
def explained(path: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, Damaged, _Foreign, UnicodeDecodeError) as error:
        raise JournalError(_explain(path, error)) from error


def _explain(path: str, error: Exception) -> str:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_NOTADB or isinstance(error, _Foreign):
        return f"{path} is not a streamkit journal, or its start is damaged. It was left as it is"
    if _is_damage(error):
        return (
            f"the journal {path} is damaged ({error}). The next run that uses it saves all that can be read"
        )
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        cause = "the disk is full" if code == sqlite3.SQLITE_FULL else f"{error}; is the disk full?"
        return f"cannot write the journal {path} ({cause}). What it holds is safe: make room and run again"
    return f"cannot use the journal {path}: {getattr(error, 'strerror', None) or error}"


def connect(path: str, mode: str, timeout: float = 10) -> sqlite3.Connection:
    uri = f"{Path(path).resolve().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, timeout=timeout, uri=True, isolation_level=None, check_same_thread=False)


def create(path: str) -> None:
    # Never opened if it exists: closing any descriptor of a file drops the process's locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, _OWNER_ONLY))


def is_blank(connection: sqlite3.Connection, path: str) -> bool:
    """Raises unless it is blank or a journal that this version can read."""
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    # SQLite takes a file of one byte for an empty database.
    if not (application or version or tables) and os.path.getsize(path) != 1:
        return True
    if application != _APPLICATION:
        raise _Foreign
    if version > VERSION:
        raise JournalError(
            f"the journal {path} was written by a newer streamkit-engine (format {version}; "
            f"this one reads up to {VERSION}). Upgrade to use it"
        )
    return False


def _tables_of(connection: sqlite3.Connection) -> set[tuple[str, ...]]:
    return set(connection.execute("SELECT type, name, tbl_name, sql FROM sqlite_master"))


def check_structure(connection: sqlite3.Connection) -> None:
    """Raises unless the schema, the trees and the indexes are sound. A user may have added others."""
    with closing(sqlite3.connect(":memory:")) as model:
        model.executescript(_SCHEMA)
        if not _tables_of(model) <= _tables_of(connection):
            raise Damaged("its tables are not ours")
    if (verdict := connection.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise Damaged(verdict.splitlines()[-1])


def _lock_file(path: str) -> str:
    return f"{os.path.realpath(path)}-lock"


def has_writer(path: str) -> bool:
    try:
        with closing(connect(_lock_file(path), "ro", timeout=0)) as lock:
            lock.execute("SELECT * FROM sqlite_master")
    except sqlite3.OperationalError as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
    return False


@contextmanager
def sole_writer(path: str) -> Iterator[None]:
    """SQLite's own lock on a side file: it works on every system, and ends with the process."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise JournalError(f"the journal {path} must be an ordinary file")
    name = _lock_file(path)
    busy = JournalError(f"the journal {path} is in use by another run. Wait for that to end, or stop it")
    create(name)
    made = os.stat(name)
    with closing(connect(name, "rw", timeout=0.2)) as lock:  # long enough to outlast `has_writer`
        try:
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise busy from None
            raise
        if not os.path.samestat(made, os.stat(name)):  # its last holder removed it under us
            raise busy
        try:
            create(os.path.realpath(path))
            yield
        finally:
            with suppress(OSError):
                os.unlink(name)


@contextmanager
def writing(path: str) -> Iterator[sqlite3.Connection]:
    """For the `sole_writer`."""
    with closing(connect(path, "rw")) as connection:
        blank = is_blank(connection, path)
        with suppress(PermissionError):  # some file systems have no modes
            os.chmod(path, _OWNER_ONLY)
        if blank:
            connection.executescript(_SCHEMA)
        connection.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = {2**24}"
        )
        try:
            yield connection
        finally:
            # At rest it is one file with no spare room. A reader or a full disk may prevent that.
            with suppress(sqlite3.Error):
                connection.executescript(
                    "PRAGMA busy_timeout = 0; PRAGMA incremental_vacuum; PRAGMA journal_mode = DELETE"
                )


@contextmanager
def reading(path: str) -> Iterator[sqlite3.Connection]:
    if not os.path.isfile(path):
        raise JournalError(f"there is no journal at {path}")
    with closing(connect(path, "ro")) as connection:
        if is_blank(connection, path):
            raise JournalError(f"the journal {path} is empty")
        yield connection
