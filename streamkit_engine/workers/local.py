"""`LocalService`: the `Service` that runs its streams itself, in this process.

Every unfinished stream is in the store, and is in one of two places besides:

- The backlog holds its id, in order of arrival. Its job stays on disk until its turn has nearly come.
- The queue holds it from when it gets a slot. Only `_feed` moves a stream there.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from logging import WARNING
from typing import Any, Self
from weakref import WeakValueDictionary

import anyio
import msgspec
from msgspec.structs import replace

from ..agents.agent import Model
from ..errors import ConfigError
from ..journal.codec import fingerprint
from ..journal.store import Batch, Store
from ..queue import StreamQueue
from ..queue.journal import Claim, Entry
from ..resume.source import Source
from ..runtime.log import log
from ..runtime.tasks import Signal, task_group
from ..state import Status
from .following import Feed, Follower
from .rules import Setting
from .runner import GRACE, Runner, read_job
from .service import BacklogFull, IdConflict, Job, WorkerInfo
from .sources import JobSources, SourceFactories

_PAGE = 1000
_UNFINISHED = (Status.STREAMING, Status.RETRYING, Status.PENDING)
_FAILED = (Status.ERROR, Status.ABORTED)
_AT_HAND = 64  # so many jobs at the front of the backlog are in memory


class LocalService(anyio.AsyncContextManagerMixin):
    """Runs submitted jobs in this process. Use it with `async with`, inside the blocks of `store` and `llm`.

    Entering it takes up the unfinished streams in `store`. Leaving it lets running tools finish, and leaves
    the unfinished streams for the next time. While the endpoint is down or refuses the key, streams wait.

    Args:
        store: An `SQLiteJournal` that nothing else uses.
        llm: A `Client` or an `Agent`.
        sources: Functions from a `Job` to a source or a factory, by the name that jobs give.
        concurrency: The most streams that run at once. None is no cap.
        allow: Which of the agent's `system`, `tools` and `output` a job may change. By default, none.
        max_tokens: The most that a job may ask for in one reply, and the limit for one that names none.
        grace: Seconds that running tools get to finish when the service stops.
    """

    def __init__(
        self,
        store: Store,
        llm: Model | None = None,
        *,
        sources: SourceFactories | None = None,
        concurrency: int | None = 64,
        allow: Collection[Setting] = (),
        max_tokens: int | None = None,
        grace: float = GRACE,
    ) -> None:
        self.store = store
        """Where the streams are stored, to read and list them."""
        self._journal = _WatchedJournal(store)
        self._queue = StreamQueue(concurrency, max_pending=0, journal=self._journal, patient=True)
        self._runner = Runner("local", JobSources(llm, sources or {}, allow, max_tokens), self._queue, grace)
        self._backlog: OrderedDict[str, tuple[Any, Source | None] | None] = OrderedDict()
        self._arriving = 0  # accepted for the backlog, and being stored
        self._arrived = Signal()
        self._changing: dict[str, anyio.Event] = {}

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        for status in _UNFINISHED:
            await self._take_up(status)
        async with self._queue, task_group() as tasks:
            tasks.start_soon(self._feed)
            try:
                yield self
            finally:
                with anyio.CancelScope(shield=True):
                    await self.drain()
                tasks.cancel_scope.cancel()

    async def drain(self) -> None:
        """Stop gracefully now, as leaving the block does. Cancel it to stop waiting for tools."""
        await self._runner.drain()

    async def _take_up(self, status: Status) -> None:
        page = await self.store.list(status=status, limit=_PAGE)
        if page and await self._stored_request(page[0].id) is None:
            raise ConfigError(
                f"the journal's unfinished stream {page[0].id!r} belongs to a batch or another program; "
                "use a journal of its own"
            )
        while page:
            self._backlog.update((summary.id, None) for summary in page)
            page = await self.store.list(status=status, after=page[-1].id, limit=_PAGE)

    async def _stored_request(self, id: str) -> Any:
        """None unless it is a job. Any other stream is left as it is."""
        record = await self.store.get(id)
        request = record and record.request
        try:
            read_job(request)
        except ConfigError:
            return None
        return request

    async def _feed(self) -> None:
        backlog = self._backlog
        while True:
            while not backlog:
                await self._arrived.wait()
            id, job = next(iter(backlog.items()))
            if job is None:
                await self._read_ahead()
                continue
            await self._queue.submit(self._runner.stored(*job), id=id, request=job[0])
            if id not in backlog:  # it was aborted while it waited for the slot
                self._queue.hand_over(id)
            backlog.pop(id, None)

    async def _read_ahead(self) -> None:
        """Several at once, since streams that start together share their calls to the journal."""
        for id in [id for id, job in islice(self._backlog.items(), _AT_HAND) if job is None]:
            request = await self._stored_request(id)
            if request is None:
                log(WARNING, "service.not_a_job", stream=id)
                self._backlog.pop(id, None)
            elif id in self._backlog:
                self._backlog[id] = (request, None)

    def _line_up(self, id: str, job: tuple[Any, Source] | None = None) -> None:
        self._backlog[id] = job if len(self._backlog) < _AT_HAND else None
        self._arrived.notify()

    @asynccontextmanager
    async def _change(self, id: str) -> AsyncIterator[None]:
        """One change to a stream at a time, and all of it: the journal and the queue must agree."""
        while other := self._changing.get(id):
            await other.wait()
        self._changing[id] = anyio.Event()
        try:
            with anyio.CancelScope(shield=True):
                yield
        finally:
            self._changing.pop(id).set()

    async def submit(self, id: str, job: Job, *, max_pending: int | None = None) -> bool:
        """Store a job and have it run. Returns False if this very job was submitted before.

        Raises `IdConflict` if the id has another job, `BacklogFull` if `max_pending` streams wait already,
        and `ConfigError` for a job that is not allowed.
        """
        request = msgspec.to_builtins(job)
        async with self._change(id):
            if record := await self.store.get(id):
                if fingerprint(record.request) != fingerprint(request):
                    raise IdConflict(id)
                return False
            source = self._runner.sources.source(read_job(request))
            if max_pending is not None and len(self._backlog) + self._arriving >= max_pending:
                raise BacklogFull(max_pending)
            self._arriving += 1
            try:
                await self.store.claim([Claim(id, request)])
            finally:
                self._arriving -= 1
            self._line_up(id, (request, source))
        return True

    async def abort(self, id: str) -> bool:
        """End a stream, running or not. Returns whether there was such an unfinished stream."""
        async with self._change(id):
            self._backlog.pop(id, None)
            if stream := self._queue.get(id):
                stream.abort()
                await stream.wait()
            # The queue stores nothing of a stream that it has not begun to run.
            stored_here = await self._journal.amend(id, status=Status.ABORTED)
        return stored_here or (stream is not None and stream.status is Status.ABORTED)

    async def retry(self, id: str) -> bool:
        """Carry on a stream that has failed or was aborted. Returns whether there was such a stream."""
        async with self._change(id):
            if reopened := await self._journal.amend(id, _FAILED, status=Status.PENDING):
                self._line_up(id)
        return reopened

    async def tell(self, id: str, key: str, value: Any) -> bool:
        """Answer an approval or another wait, durably. A key's first value stands.

        Returns False if there is no such unfinished stream, or the key has another value.
        """
        async with self._change(id):
            if (record := await self.store.get(id)) and key in (memo := record.entry.memo or {}):
                return not record.entry.status.finished and memo[key] == value
            stored = await self._journal.amend(id, memo={key: value})
            if stream := self._queue.get(id):
                stream.tell(key, value)
        return stored

    def follow(self, id: str, after: int = 0) -> AsyncIterator[Sequence[tuple[int, Entry]]]:
        """Batches of `(cursor, entry)` from the cursor `after` on, until the stream has finished."""
        return Follower(self._journal.feeds.setdefault(id, Feed()), id, after, self._read)

    async def _read(self, id: str, after: int) -> tuple[Batch, bool] | None:
        batch = await self.store.read(id, after)
        # A new reader has no use for an error that the stream has since got over.
        if batch and (after or not any(entry.status.finished for _, entry in batch[:-1])):
            return batch, batch[-1][1].status.finished
        if (record := await self.store.get(id)) is None:
            return None
        if batch:
            return [(record.cursor, record.entry)], record.entry.status.finished
        return [], record.entry.status.finished and record.cursor <= after

    async def workers(self) -> Sequence[WorkerInfo]:
        """One report, of this process, under the name `local`."""
        runner = self._runner
        halt = runner.halt()
        return [runner.report(halt if halt and any(runner.unsent()) else None)]

    async def trouble(self) -> str | None:
        """Why streams that need a request are waiting now, if it is for more than a free slot."""
        return "the server is stopping" if self._runner.stopping else self._runner.trouble


class _WatchedJournal:
    """The store as the queue sees it. It wakes the followers of the streams that are written."""

    def __init__(self, store: Store) -> None:
        self.feeds: WeakValueDictionary[str, Feed] = WeakValueDictionary()
        self._store = store
        self._one_write = anyio.Lock(fast_acquire=True)

    async def claim(self, claims: Sequence[Claim]) -> Sequence[Entry | None]:
        return await self._store.claim(claims)

    async def write(self, entries: Sequence[Entry]) -> Collection[str]:
        async with self._one_write:
            return await self._write(entries)

    async def amend(self, id: str, statuses: Collection[Status] = _UNFINISHED, **changes: Any) -> bool:
        """Add an entry to a stream that has one of these statuses, between two of the queue's."""
        async with self._one_write:
            record = await self._store.get(id)
            if record is None or record.entry.status not in statuses:
                return False
            return not await self._write([replace(record.entry, **{"chunks": [], "memo": None, **changes})])

    async def _write(self, entries: Sequence[Entry]) -> Collection[str]:
        refused = await self._store.write(entries)
        for entry in entries:
            if feed := self.feeds.get(entry.id):
                feed.changed()
        return refused
