"""A connection to a journal's file, used from a thread by one caller at a time.

asyncio's own cancellation pierces any shield and abandons a thread in mid-call, or before the call began.
So a lock, and not the awaiting task, keeps calls apart, and closing does not depend on any `await`.
"""

import sqlite3
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from typing import Any, TypeVar

import anyio
import anyio.to_thread

from ..errors import JournalError
from . import sqlite_file
from .sqlite_tables import Tables

T = TypeVar("T")

_NOT_OPEN = "the journal is not open: use `async with SQLiteJournal(path) as journal:`"


class Line:
    def __init__(self, path: str) -> None:
        self._path = path
        self._limiter = anyio.CapacityLimiter(1)  # its own, so that busy tools cannot hold up the journal
        self._in_use = threading.Lock()
        self._closing: ExitStack | None = None
        self._tables: Tables | None = None

    async def _in_thread(self, work: Callable[[], T]) -> T:
        def guarded() -> T:
            with self._in_use, sqlite_file.explained(self._path):
                if self._closing is None:
                    raise JournalError(_NOT_OPEN)
                return work()

        return await anyio.to_thread.run_sync(guarded, limiter=self._limiter)

    async def __call__(self, method: Callable[..., T], *args: Any) -> T:
        """Call a method of `Tables`."""
        if self._tables is None:
            raise JournalError(_NOT_OPEN)
        return await self._in_thread(lambda: method(self._tables, *args))

    def _close(self) -> None:
        with self._in_use, sqlite_file.explained(self._path):
            closing, self._closing, self._tables = self._closing, None, None
            if closing:
                closing.close()

    @asynccontextmanager
    async def opened(
        self, connect: Callable[[str], AbstractContextManager[sqlite3.Connection]]
    ) -> AsyncIterator[None]:
        self._closing = closing = ExitStack()
        try:
            self._tables = Tables(await self._in_thread(lambda: closing.enter_context(connect(self._path))))
            yield
        finally:
            try:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(self._close, limiter=self._limiter)
            finally:
                self._close()
