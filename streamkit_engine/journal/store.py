"""What every journal offers its readers, beyond what a queue needs of it."""

from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from ..errors import JournalError
from ..queue.journal import Entry, Journal
from ..state import Status

Batch = Sequence[tuple[int, Entry]]
"""Entries of one stream, each with its cursor."""


class StoreFull(JournalError):
    """The store has no room for more. What it holds is safe."""


class Record(msgspec.Struct, frozen=True):
    """All that is stored of one stream."""

    request: Any
    """What was asked, as JSON data."""
    entry: Entry
    """Its entries, folded into one."""
    cursor: int
    """Give it to `Store.read` for what is stored later."""


class Summary(msgspec.Struct, frozen=True):
    """One line of `Store.list`."""

    id: str
    status: Status
    attempts: int


class Store(Journal, Protocol):
    """A journal that can also be read: `SQLiteJournal` or `RedisJournal`."""

    async def get(self, id: str) -> Record | None:
        """All that is stored of a stream, or None if the id is unknown."""
        ...

    async def read(self, id: str, after: int = 0) -> Sequence[tuple[int, Entry]]:
        """The entries that follow the cursor `after`, each with its own. A stream's cursors only grow.

        Applying their chunks to the state as of `after` gives the present state. Where the entries
        since then have been folded away, or the stream has started afresh, they begin with a `Rewind`.
        """
        ...

    async def list(
        self,
        *,
        status: Status | None = None,
        after: str | None = None,
        limit: int = 100,
        newest_first: bool = False,
        containing: str | None = None,
    ) -> Sequence[Summary]:
        """One page of streams, in order of arrival or the reverse.

        `after` is the last id of the page before. `containing` keeps the ids that hold this exact text.
        """
        ...

    async def counts(self) -> dict[Status, int]:
        """How many streams have each status."""
        ...

    async def label(self, name: str, id: str) -> None:
        """Make `name` stand for a stored stream, in place of any other, for as long as that is kept."""
        ...

    async def labelled(self, name: str) -> str | None:
        """The id that `name` stands for."""
        ...
