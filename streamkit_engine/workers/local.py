"""`LocalService`: the `Service` that runs its streams itself, in this process."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self
from weakref import WeakValueDictionary

import anyio
import msgspec
from msgspec.structs import replace

from ..agents.agent import Model
from ..chunks import Error
from ..errors import ConfigError
from ..journal.codec import fingerprint
from ..journal.store import Batch, Store
from ..queue import StreamQueue
from ..queue.journal import Claim, Entry
from ..state import Status
from .following import Feed, Follower
from .service import IdConflict, Job, WorkerInfo, output_tokens
from .sources import SourceFactories, job_source

_PAGE = 1000


class LocalService(anyio.AsyncContextManagerMixin):
    """Entering it takes up the unfinished streams in `store`. Leaving it leaves them for the next time."""

    def __init__(
        self,
        store: Store,
        llm: Model | None = None,
        *,
        sources: SourceFactories | None = None,
        concurrency: int | None = 64,
    ) -> None:
        self.store = store
        self._llm, self._sources = llm, sources or {}
        self._journal = _WatchedJournal(store)
        self._queue = StreamQueue(concurrency, journal=self._journal)
        self._changing: dict[str, anyio.Event] = {}
        self._tokens = 0

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with self._queue as queue:
            for id in await self._unfinished():
                await self._take_up(id)
            yield self
            queue.concurrency = 0
            for stream in queue.streams:
                queue.hand_over(stream.id)

    async def _unfinished(self) -> list[str]:
        ids: list[str] = []
        for status in (Status.STREAMING, Status.RETRYING, Status.PENDING):
            after = None
            while page := await self.store.list(status=status, after=after, limit=_PAGE):
                ids += [summary.id for summary in page]
                after = page[-1].id
        return ids

    async def _take_up(self, id: str) -> None:
        record = await self.store.get(id)
        assert record
        try:
            job = msgspec.convert(record.request, Job)
        except msgspec.ValidationError:
            raise ConfigError(
                f"the journal's unfinished stream {id!r} belongs to a batch or another program; "
                "use a journal of its own"
            ) from None
        await self.store.claim([Claim(id, record.request)])
        try:
            source = job_source(job, self._llm, self._sources)
        except Exception as error:
            await self._journal.amend(id, status=Status.ERROR, chunks=[Error.of(error)])
        else:
            self._queue.enqueue(source, id=id, request=record.request)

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

    async def submit(self, id: str, job: Job) -> bool:
        request = msgspec.to_builtins(job)
        async with self._change(id):
            if record := await self.store.get(id):
                if fingerprint(record.request) != fingerprint(request):
                    raise IdConflict(f"the id {id!r} is already in use for another request")
                return False
            source = job_source(job, self._llm, self._sources)
            await self.store.claim([Claim(id, request)])
            self._queue.enqueue(source, id=id, request=request)
        return True

    async def abort(self, id: str) -> bool:
        async with self._change(id):
            if stream := self._queue.get(id):
                stream.abort()
                await stream.wait()
                # The queue stores nothing of a stream that never had a slot.
                await self._journal.amend(id, status=Status.ABORTED)
        return stream is not None and stream.status is Status.ABORTED

    async def tell(self, id: str, key: str, value: Any) -> bool:
        async with self._change(id):
            if (record := await self.store.get(id)) and key in (memo := record.entry.memo or {}):
                return not record.entry.status.finished and memo[key] == value
            stored = await self._journal.amend(id, memo={key: value})
            if stream := self._queue.get(id):
                stream.tell(key, value)
        return stored

    def follow(self, id: str, after: int = 0) -> AsyncIterator[Sequence[tuple[int, Entry]]]:
        return Follower(self._journal.feeds.setdefault(id, Feed()), id, after, self._read)

    async def _read(self, id: str, after: int) -> tuple[Batch, bool] | None:
        if batch := await self.store.read(id, after):
            return batch, batch[-1][1].status.finished
        record = await self.store.get(id)
        return ([], record.entry.status.finished and record.cursor <= after) if record else None

    async def workers(self) -> Sequence[WorkerInfo]:
        queue, statistics = self._queue, self._queue.statistics()
        running = [stream for stream in queue.streams if stream.status is not Status.PENDING]
        self._tokens = max(self._tokens, output_tokens(statistics, running))  # a counter never goes down
        return [WorkerInfo("local", len(running), queue.concurrency, statistics.retries, self._tokens)]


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

    async def amend(self, id: str, **changes: Any) -> bool:
        """Add an entry to an unfinished stream, between two of the queue's."""
        async with self._one_write:
            record = await self._store.get(id)
            if record is None or record.entry.status.finished:
                return False
            return not await self._write([replace(record.entry, **{"chunks": [], "memo": None, **changes})])

    async def _write(self, entries: Sequence[Entry]) -> Collection[str]:
        refused = await self._store.write(entries)
        for entry in entries:
            if feed := self.feeds.get(entry.id):
                feed.changed()
        return refused
