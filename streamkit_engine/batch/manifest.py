"""The input's rows, each with its key and whether an earlier run finished it.

They wait in a temporary file, a page at a time, so that memory does not grow with the job and the input
is free to change once it has been read. The journal gets a list of them, for `streamkit status`.
"""

import hashlib
import pickle
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from queue import Queue
from typing import IO

import anyio
import anyio.lowlevel
import anyio.to_thread

from ..errors import ConfigError
from ..journal import SQLiteJournal
from ..journal.codec import encode, fingerprint
from ..runtime.tasks import Signal
from ..state import Status
from .inputs import Row, Rows
from .inputs.ids import HashTable
from .runner import Item, Runner

MANIFEST_NOTE = "run/plan"
_PAGE_ROWS = 950
_PAGE_CHARACTERS = 2**22


def page_note(number: int) -> str:
    """The name of the note that holds this page's keys and ids."""
    return f"run/page/{number}"


class Manifest:
    def __init__(self, rows: Rows, spool: IO[bytes], journal: SQLiteJournal | None, runner: Runner) -> None:
        summary = rows.check()
        self.total = summary.count
        """None until a pipe has ended."""
        self.columns = dict.fromkeys(summary.columns)
        self.count = 0
        self.finished_before = 0
        self.digest = hashlib.sha256()
        """Of all in the rows that bears on the output."""
        self._rows, self._spool, self._journal, self._runner = rows, spool, journal, runner
        self._occurrences = HashTable()
        self._offsets: list[int] = []
        self._ended = False
        self._changed = Signal()

    async def read(self, on_model: Callable[[str], None]) -> None:
        """Read the input to its end. `on_model` is told of the models that rows name."""
        try:
            if self.total is None:
                async for rows in _as_they_come(self._rows):
                    await self._add(rows, on_model)
                self.total = self.count
                await self._note()
            else:
                for rows in _pages(self._rows):
                    await self._add(rows, on_model)
        finally:
            self._ended = True
            self._changed.notify()

    async def _add(self, rows: list[Row], on_model: Callable[[str], None]) -> None:
        items = []
        for number, row in enumerate(rows, self.count):
            items.append(Item(number, self._key(row), row.id, row.extra, row.prompt, row.params))
            if row.extra and self.total is None:
                self.columns |= dict.fromkeys(row.extra)
            if row.model:
                on_model(row.model)
        self.digest.update(encode([(item.key, item.id, item.extra) for item in items]))
        await anyio.lowlevel.checkpoint()
        statuses = await self._runner.results.statuses([item.key for item in items])
        for item in items:
            if statuses.get(item.key) is Status.DONE:
                item.prompt, item.params = None, {}
                self.finished_before += 1
        self._offsets.append(self._spool.seek(0, 2))
        pickle.dump(items, self._spool)
        self.count += len(items)
        await self._note(**{page_note(len(self._offsets) - 1): [(item.key, item.id) for item in items]})
        self._changed.notify()

    async def _note(self, **notes: object) -> None:
        if self._journal:
            manifest = {"total": self.total, "pages": len(self._offsets)}
            remote = self._runner.results is not self._journal
            await self._journal.write_notes({MANIFEST_NOTE: manifest | {"remote": remote}, **notes})

    def _key(self, row: Row) -> str:
        """With the request in the key, a run with a mistyped model or parameter erases no answers."""
        try:
            asked = fingerprint(self._runner.request(row.prompt, row.params))
        except ConfigError as error:
            raise ConfigError(f"line {row.line}: {error}") from None
        if row.id_given:
            return f"{row.id}@{asked}"
        return f"{asked}-{self._occurrences.increment(asked)}"

    async def pages(self) -> AsyncIterator[list[Item]]:
        """From the first page on, waiting for those that are still to be read."""
        number = 0
        while number < len(self._offsets) or not self._ended:
            if number < len(self._offsets):
                await anyio.lowlevel.checkpoint()
                self._spool.seek(self._offsets[number])
                number += 1
                yield pickle.load(self._spool)
            else:
                await self._changed.wait()


def _pages(rows: Iterable[Row]) -> Iterator[list[Row]]:
    page: list[Row] = []
    size = 0
    for row in rows:
        page.append(row)
        size += len(row.prompt if type(row.prompt) is str and not row.extra else encode(row))
        if len(page) == _PAGE_ROWS or size > _PAGE_CHARACTERS:
            yield page
            page, size = [], 0
    if page:
        yield page


async def _as_they_come(rows: Rows) -> AsyncIterator[list[Row]]:
    arrived: Queue[Row | Exception | None] = Queue(100)

    def read() -> None:
        try:
            for row in rows:
                arrived.put(row)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    # A daemon, since nothing can interrupt its wait for the pipe.
    threading.Thread(target=read, daemon=True).start()
    while True:
        come = [await anyio.to_thread.run_sync(arrived.get, abandon_on_cancel=True)]
        come += [arrived.get() for _ in range(arrived.qsize())]
        for page in _pages(row for row in come if isinstance(row, Row)):
            yield page
        if isinstance(come[-1], Exception):
            raise come[-1]
        if come[-1] is None:
            return
