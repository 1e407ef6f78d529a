"""`RedisService`: the `Service` whose streams are run by workers, on any machine."""

from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any, Self

import anyio
import msgspec

from ..journal.codec import encode, fingerprint
from ..journal.redis.items import to_told
from ..journal.redis.journal import RETENTION
from ..journal.redis.link import AT_ONCE
from ..journal.store import Batch, Record
from ..runtime.tasks import task_group
from .fleet import Fleet
from .news import News
from .service import IdConflict, Job, WorkerInfo
from .sources import check_job

_POLL = 0.1
_WAIT_FOR_ROOM = 3.0


class RedisService(anyio.AsyncContextManagerMixin):
    """For asyncio. While Redis is away a call waits, and after `max_wait` seconds raises `JournalError`.

    `retention` is for the streams that are aborted here; workers have their own.
    """

    def __init__(self, url: str, *, retention: float = RETENTION, max_wait: float = 60) -> None:
        self._fleet = Fleet(url, retention=retention, max_wait=max_wait)
        self.store = self._fleet.journal
        self.store.link.max_wait_for_room = _WAIT_FOR_ROOM
        self._news = News(self.store)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with self._fleet, task_group() as tasks:
            tasks.start_soon(self._news.listen)
            tasks.start_soon(self._news.reads.run)
            yield self
            tasks.cancel_scope.cancel()

    async def submit(self, id: str, job: Job) -> bool:
        return bool(await self.submit_many({id: job}))

    async def submit_many(
        self, jobs: Mapping[str, Job], *, retry: bool = False, replace: bool = False
    ) -> list[str]:
        """Returns the ids that were queued, which leaves out those that were submitted before.

        With `retry`, a stream that has failed or was aborted is carried on. With `replace`, an id that is in
        use for another job starts afresh; without, `IdConflict` is raised once the rest are submitted.
        """
        for job in jobs.values():
            check_job(job)
        queued, conflicts = [], []
        requests = ((id, msgspec.to_builtins(job)) for id, job in jobs.items())
        while some := [(id, encode(r).decode(), fingerprint(r)) for id, r in islice(requests, AT_ONCE)]:
            due, outcomes = await self._fleet.call("submit", some, retry, replace)
            new = [job[0] for job, outcome in zip(some, outcomes, strict=True) if outcome == "queue"]
            conflicts += [
                job[0] for job, outcome in zip(some, outcomes, strict=True) if outcome == "conflict"
            ]
            await self._fleet.queue(due, new)
            queued += new
        if conflicts:
            raise IdConflict(f"the id {conflicts[0]!r} is already in use for another request")
        return queued

    def as_finished(self, ids: Iterable[str] = ()) -> "Finishes":
        return Finishes(self._fleet, ids)

    async def abort(self, id: str) -> bool:
        return bool(await self._fleet.call("abort", id, self.store.retention_ms))

    async def tell(self, id: str, key: str, value: Any) -> bool:
        return bool(await self._fleet.call("tell", id, *to_told(key, value)))

    def follow(self, id: str, after: int = 0) -> AsyncIterator[Batch]:
        return self._news.follow(id, after)

    async def workers(self) -> Sequence[WorkerInfo]:
        reports = filter(None, await self._fleet.call("workers"))
        return sorted((msgspec.json.decode(each, type=WorkerInfo) for each in reports), key=lambda w: w.name)


class Finishes:
    """Yields `(id, record)` once for each id, when it has finished; the record is None if Redis has none.

    It ends when no id is left, and goes on after another `add`. A timeout while waiting loses nothing.
    Its cost goes by how many streams finish, not by how many it waits for.
    """

    def __init__(self, fleet: Fleet, ids: Iterable[str]) -> None:
        self._fleet = fleet
        self._awaited: set[str] = set()
        self._unchecked: deque[str] = deque()
        self._rounds: list[str] = []  # all are checked in turn, for those that Redis has lost
        self._candidates: list[str] = []
        self._ready: deque[tuple[str, Record | None]] = deque()
        self._position = ""
        self._poll_at = 0.0
        self.add(ids)

    def add(self, ids: Iterable[str]) -> None:
        """Wait for these too. Submit them first."""
        for id in ids:
            self._awaited.add(id)
            self._unchecked.append(id)

    def __len__(self) -> int:
        return len(self._awaited) + len(self._ready)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Record | None]:
        while not self._ready:
            if not self._awaited:
                raise StopAsyncIteration
            await (self._fetch() if self._candidates else self._poll())
        return self._ready.popleft()

    async def _poll(self) -> None:
        new = list(islice(self._unchecked, 4 * AT_ONCE))
        if not new:
            await anyio.sleep_until(self._poll_at)
        self._rounds = self._rounds or list(self._awaited)
        asked = new + self._rounds[-AT_ONCE:]
        self._position, found = await self._fleet.call("finished", self._position, asked)
        self._poll_at = anyio.current_time() + _POLL
        del self._rounds[-AT_ONCE:]
        for _ in new:
            self._unchecked.popleft()
        self._candidates = [id for id in dict.fromkeys(found) if id in self._awaited]

    async def _fetch(self) -> None:
        ids = self._candidates[:AT_ONCE]
        for id, record in zip(ids, await self._fleet.journal.get_many(ids), strict=True):
            if record is None or record.entry.status.finished:  # or it has been submitted again
                self._awaited.discard(id)
                self._ready.append((id, record))
        del self._candidates[:AT_ONCE]
