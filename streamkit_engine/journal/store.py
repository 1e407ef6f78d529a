"""What every journal offers its readers, beyond what a queue needs of it."""

from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from ..queue.journal import Entry, Journal
from ..state import Status

Batch = Sequence[tuple[int, Entry]]
"""Entries of one stream, each with its cursor."""


class Record(msgspec.Struct, frozen=True):
    """All that is stored of one stream."""

    request: Any
    entry: Entry
    """Its entries, folded into one."""
    cursor: int


class Summary(msgspec.Struct, frozen=True):
    id: str
    status: Status
    attempts: int


class Store(Journal, Protocol):
    async def get(self, id: str) -> Record | None: ...

    async def read(self, id: str, after: int = 0) -> Sequence[tuple[int, Entry]]:
        """The entries that follow the cursor `after`, each with its own. A stream's cursors only grow.

        Applying their chunks to the state as of `after` gives the present state. Where the entries
        since then have been folded away, or the stream has started afresh, they begin with a `Rewind`.
        """
        ...

    async def list(
        self, *, status: Status | None = None, after: str | None = None, limit: int = 100
    ) -> Sequence[Summary]:
        """One page of streams. `after` is the last id of the page before."""
        ...

    async def counts(self) -> dict[Status, int]: ...

    async def label(self, name: str, id: str) -> None:
        """Make `name` stand for a stored stream, in place of any other, for as long as that is kept."""
        ...

    async def labelled(self, name: str) -> str | None:
        """The id that `name` stands for."""
        ...
