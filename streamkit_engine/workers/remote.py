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
from .rules import STRICTEST, Rules
from .service import BacklogFull, IdConflict, Job, WorkerInfo
from .sources import check_job

_POLL = 0.1
_WAIT_FOR_ROOM = 3.0


class RedisService(anyio.AsyncContextManagerMixin):
    """Submits jobs to the `Worker`s of a Redis, and reads their streams. Use `async with`, on asyncio.

    Args:
        url: A `redis://`, `rediss://` or `unix://` URL.
        retention: Seconds for which a stream that is aborted here is kept. Workers have their own.
        max_wait: Seconds for which a call waits while Redis is away, before it raises `JournalError`.
            If Redis is full, it raises within a few seconds.
    """

    def __init__(self, url: str, *, retention: float = RETENTION, max_wait: float = 60) -> None:
        self._fleet = Fleet(url, retention=retention, max_wait=max_wait)
        self.store = self._fleet.journal
        """Where the streams are stored, to read and list them."""
        self.store.link.max_wait_for_room = _WAIT_FOR_ROOM
        self._news = News(self.store)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with self._fleet, task_group() as tasks:
            tasks.start_soon(self._news.listen)
            tasks.start_soon(self._news.reads.run)
            yield self
            tasks.cancel_scope.cancel()

    async def submit(self, id: str, job: Job, *, max_pending: int | None = None) -> bool:
        """Store a job and have it run. Returns False if this very job was submitted before.

        Raises `IdConflict` if the id has another job, `BacklogFull` if `max_pending` streams wait already,
        and `ConfigError` for a job that is not allowed.
        """
        await self._ask_ahead(id, job)
        return bool(await self._submit({id: job}, False, False, max_pending))

    async def _ask_ahead(self, id: str, job: Job) -> None:
        """The worker that takes a job enforces its own rules. This tells the caller at once."""
        if job.source is None and STRICTEST.refuses(job):
            rules = [Rules(worker.fixed, worker.max_tokens) for worker in await self.workers()]
            if rules and all(each.refuses(job) for each in rules) and not await self.store.get(id):
                rules[0].check(job)

    async def submit_many(
        self, jobs: Mapping[str, Job], *, retry: bool = False, replace: bool = False
    ) -> list[str]:
        """Returns the ids that were queued, which leaves out those that were submitted before.

        With `retry`, a stream that has failed or was aborted is carried on. With `replace`, an id that is in
        use for another job starts afresh; without, `IdConflict` is raised once the rest are submitted.
        """
        return await self._submit(jobs, retry, replace, None)

    async def _submit(
        self, jobs: Mapping[str, Job], retry: bool, replace: bool, max_pending: int | None
    ) -> list[str]:
        for job in jobs.values():
            check_job(job)
        queued, conflicts = [], []
        limit = False if max_pending is None else max_pending
        requests = ((id, msgspec.to_builtins(job)) for id, job in jobs.items())
        while some := [(id, encode(r).decode(), fingerprint(r)) for id, r in islice(requests, AT_ONCE)]:
            due, found = await self._fleet.call("submit", some, retry, replace, limit)
            outcomes = {job[0]: outcome for job, outcome in zip(some, found, strict=True)}
            new = [id for id, outcome in outcomes.items() if outcome == "queue"]
            conflicts += [id for id, outcome in outcomes.items() if outcome == "conflict"]
            await self._fleet.queue(due, new)
            queued += new
            if "full" in found:
                raise BacklogFull(limit)
        if conflicts:
            raise IdConflict(conflicts[0])
        return queued

    def as_finished(self, ids: Iterable[str] = ()) -> "Finishes":
        """Yields `(id, record)` as each of these streams finishes. The record is None if Redis has none."""
        return Finishes(self._fleet, ids)

    async def abort(self, id: str) -> bool:
        """End a stream, wherever it is. Returns whether there was such an unfinished stream."""
        return bool(await self._fleet.call("abort", id, self.store.retention_ms))

    async def retry(self, id: str) -> bool:
        """Carry on a stream that has failed or was aborted. Returns whether there was such a stream."""
        if due := await self._fleet.call("retry", id):
            await self._fleet.queue(due, [id])
        return bool(due)

    async def tell(self, id: str, key: str, value: Any) -> bool:
        """Answer an approval or another wait, on whichever worker has the stream. A key's first value stands.

        Returns False if there is no such unfinished stream, or the key has another value.
        """
        return bool(await self._fleet.call("tell", id, *to_told(key, value)))

    def follow(self, id: str, after: int = 0) -> AsyncIterator[Batch]:
        """Batches of `(cursor, entry)` from the cursor `after` on, until the stream has finished."""
        return self._news.follow(id, after)

    async def workers(self) -> Sequence[WorkerInfo]:
        """The workers that are alive, by name. Each report is up to a second old."""
        reports = filter(None, await self._fleet.call("workers"))
        return sorted((msgspec.json.decode(each, type=WorkerInfo) for each in reports), key=lambda w: w.name)

    async def trouble(self) -> str | None:
        """Why streams that need a request are waiting now, if it is for more than a free slot."""
        workers = [worker for worker in await self.workers() if not worker.stopping]
        if not workers:  # in a full Redis they cannot renew their leases
            return "no worker is running" if await self._fleet.call("has_room") else "Redis is full"
        troubles = [worker.halted or worker.trouble for worker in workers]
        return troubles[0] if all(troubles) else None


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
