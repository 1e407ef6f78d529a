"""A job's items, each with its key and how far earlier runs got with it.

They wait in a temporary file, a page at a time, so that memory does not grow with the job and the input
is free to change once it has been read. A page is first read, then planned, and only then handed out.

A key is a stored format:

    ID@REQUEST or REQUEST-N    for a row with an id of its own, or for the Nth row with that request
    ...#S                      its sample S, from 2 on
    ...~G                      its answer G, from 2 on, where an earlier answer was set aside; see plan.py
"""

import hashlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import closing
from itertools import product
from queue import Queue
from typing import Any

import anyio
import anyio.lowlevel
import anyio.to_thread

from ..agents.answers import check_for
from ..agents.requested import requested_schemas
from ..errors import ConfigError
from ..journal.codec import encode
from ..runtime.tasks import Signal
from .fingerprints import Fingerprints
from .inputs import Row, Rows
from .inputs.ids import HashTable
from .inputs.records import BadRow
from .items import Item, Stage
from .runner import Runner
from .spool import Spool

_PAGE_ITEMS = 950
_PAGE_CHARACTERS = 2**22
_MOST_SCHEMAS = 100

Planning = Callable[[list[Item]], Awaitable[None]]
"""Sets each item's `stage`, and may change its key."""


class Manifest:
    def __init__(self, rows: Rows, runner: Runner, samples: int) -> None:
        summary = rows.check()
        self._per_row = len(runner.models) * samples
        self.total = None if summary.count is None else summary.count * self._per_row
        """None until a pipe has ended."""
        self.columns = dict.fromkeys(summary.columns)
        self.schemas: dict[object, Any] = {}
        """The first few that rows ask for by their parameters."""
        self.other_model: str | None = None
        """The first model that a row names and the job does not have."""
        self.stages = bytearray()
        """Of each item that is planned."""
        self.requests = hashlib.sha256()
        """A digest of what is asked."""
        self.carried = hashlib.sha256()
        """A digest of the rows' ids and columns."""
        self.fingerprints = Fingerprints(runner)
        self.occurrences = HashTable()
        """Of each request, among the rows that have no id."""
        self._rows, self._runner, self._samples = rows, runner, samples
        self._spool: Spool[Item] = Spool()
        self._names = {
            name for model, _ in runner.models if model for name in (model, model.partition(":")[2])
        }
        self._planned = 0
        self._ended = False
        self._changed = Signal()

    def close(self) -> None:
        self._spool.close()

    @property
    def count(self) -> int:
        """The items that have been read."""
        return len(self._spool)

    @property
    def finished_before(self) -> int:
        return self.stages.count(Stage.DONE)

    async def read(self) -> None:
        """Read an input that is not a pipe, unless that has been done."""
        if self._ended:
            return
        with closing(iter(self._rows)) as rows:
            pages = self._paged(rows)
            while await anyio.to_thread.run_sync(lambda: self._add(next(pages, []))):
                pass
        self._ended = True

    async def read_pipe(self, plan: Planning) -> None:
        """Read and plan the rows as they come."""
        try:
            async for rows in _as_they_come(self._rows):
                for page in self._paged(rows):
                    self._add(page)
                    await self.plan(plan)
            self.total = self.count
        finally:
            self._ended = True
            self._changed.notify()

    def _paged(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        page: list[Row] = []
        size = 0
        for row in rows:
            page.append(row)
            columns = encode([row.id, row.extra])
            self.carried.update(columns)
            size += len(columns) + (len(row.prompt) if type(row.prompt) is str else 0)
            # Each file takes a while to digest, and an interrupt waits for the page.
            size += _PAGE_CHARACTERS // 20 if row.files else 0
            if len(page) * self._per_row >= _PAGE_ITEMS or size > _PAGE_CHARACTERS:
                yield page
                page, size = [], 0
        if page:
            yield page

    def _add(self, rows: list[Row]) -> bool:
        items: list[Item] = []
        for row in rows:
            self._expand(row, items)
            if self.total is None:
                self.columns |= dict.fromkeys(row.extra)
            if row.model and row.model not in self._names:
                self.other_model = self.other_model or row.model
        if items:
            self.requests.update(encode([item.key for item in items]))
            self._spool.add(items)
        return bool(items)

    def _expand(self, row: Row, items: list[Item]) -> None:
        """With the request in the key, a run with a mistyped model or parameter erases no answers."""
        models, samples = range(len(self._runner.models)), range(1, self._samples + 1)
        first = self.count + len(items)
        try:
            asked = [] if row.problem else [self.fingerprints.of(row, model, row.params) for model in models]
            checked = not row.problem and self._note_schemas(row.params)
        except (ConfigError, BadRow) as error:
            if not self._rows.keep_going:
                raise ConfigError(f"{self._rows.where(row.line)}: {error}") from None
            row.problem = str(error)
        if row.problem:
            items += [Item(first + n, row, *which) for n, which in enumerate(product(models, samples))]
            return
        for model, request in enumerate(asked):
            key = (
                f"{row.id}@{request}" if row.id_given else f"{request}-{self.occurrences.increment(request)}"
            )
            for sample in samples:
                number = first + model * self._samples + sample - 1
                own_key = f"{key}#{sample}" if sample > 1 else key
                items.append(Item(number, row, model, sample, request, own_key, checked))

    def _note_schemas(self, params: dict[str, Any]) -> bool:
        """Returns whether the answer must fit any."""
        check = check_for(params) if params else None
        if check and check not in self.schemas and len(self.schemas) < _MOST_SCHEMAS:
            self.schemas[check] = next(requested_schemas(params)).schema
        return bool(check or self._runner.output)

    async def plan(self, plan: Planning) -> None:
        """Plan the pages that have been read since the last call."""
        while self._planned < self._spool.page_count:
            items = self._spool.page(self._planned)
            keys = [item.key for item in items]
            await plan(items)
            if keys != [item.key for item in items]:
                self._spool.replace(self._planned, items)
            self.stages += bytes(item.stage for item in items)
            self._planned += 1
            self._changed.notify()

    async def pages(self) -> AsyncIterator[list[Item]]:
        """From the first page on, waiting for those that are still to come through a pipe."""
        page = 0
        while page < self._planned or not self._ended:
            if page == self._planned:
                await self._changed.wait()
                continue
            await anyio.lowlevel.checkpoint()
            items = self._spool.page(page)
            for item in items:
                item.stage = self.stages[item.number]
            page += 1
            yield items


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
        yield [row for row in come if isinstance(row, Row)]
        if isinstance(come[-1], Exception):
            raise come[-1]
        if come[-1] is None:
            return
