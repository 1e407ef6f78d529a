"""The job queue, which is pydocket's. No other module imports it.

A task holds a stream's id and nothing else, and a stream may have several: the journal decides which
one runs it, and whether it has finished. A task that is not acknowledged is delivered again, ahead of
the backlog.
"""

import asyncio
import itertools
import logging
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Self

import anyio

from ..journal.redis.link import needs_extra

with needs_extra():
    import docket
    from docket.dependencies import AdmissionBlocked
    from redis.exceptions import RedisError

Handler = Callable[[str, str], Awaitable[bool]]
"""Takes a stream's id and the task's key. Returns whether the task is done with."""

# Or, where logging is not set up, it would print a traceback a second through every outage.
logging.getLogger("docket").addHandler(logging.NullHandler())

_POLL = 0.1
_HEARTBEAT = 1.0
_SILENT = 2.5 * _HEARTBEAT
_PATIENCE = 5.0  # pydocket's connections have no timeout of their own
_AT_ONCE = 64  # each task takes a connection as it starts, and as it ends


class _Session:
    """One pydocket worker. Once it has met an error it takes no more tasks, until its last has ended."""

    def __init__(self, worker: docket.Worker) -> None:
        self.worker = worker
        self.checked_at = time.monotonic() + _SILENT
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        async with self.worker:
            await self.worker.run_forever()


class Deliveries(anyio.AsyncContextManagerMixin):
    def __init__(self, url: str) -> None:
        # The pool does not wait for a free connection, so it must never run out.
        url += f"{'&' if '?' in url else '?'}max_connections=100000"
        self._docket = docket.Docket(
            "streamkit:docket",
            url,
            heartbeat_interval=timedelta(seconds=_HEARTBEAT),
            execution_ttl=timedelta(0),
        )
        self._docket.register(self._deliver, names=["stream"])
        self._handle: Handler | None = None
        self._held: Counter[str] = Counter()
        self._ending = asyncio.Semaphore(_AT_ONCE)
        self._draining: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        await self._docket.__aenter__()
        try:
            yield self
        finally:
            with anyio.CancelScope(shield=True):
                while self._draining:  # cancelled once more, a session stops waiting for Redis
                    for late in (await asyncio.wait(self._draining, timeout=1))[1]:
                        late.cancel()
                    self._reap()
                await self._docket.__aexit__(None, None, None)

    async def add(self, ids: Sequence[str]) -> list[str]:
        """Returns the ids that are known to have got a task."""
        calls = [self._docket.call("stream", key=uuid.uuid4().hex)(id) for id in ids]
        with suppress(RedisError, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                added = zip(ids, await self._docket.add_many(calls), strict=True)
                return [id for id, task in added if task.disposition is docket.Disposition.SCHEDULED]
        return []

    async def _deliver(
        self,
        id: str,
        execution: docket.Execution = docket.CurrentExecution(),  # noqa: B008
        worker: docket.Worker = docket.CurrentWorker(),  # noqa: B008
    ) -> None:
        assert self._handle
        self._held[worker.name] += 1
        try:
            done = await self._handle(id, execution.key)
        finally:
            self._held -= Counter([worker.name])
        if not done:
            # Returning would also acknowledge the task for the worker that has taken it from us.
            raise AdmissionBlocked(execution, handled=True)
        await self._ending.acquire()
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: self._ending.release())

    async def serve(self, handle: Handler, capacity: Callable[[], int], name: str, lease: float) -> None:
        """Hold up to `capacity()` tasks. Once cancelled it takes no more, and those it has go on."""
        self._handle = handle
        names = (f"{name}/{number}" for number in itertools.count(1))
        session = None
        try:
            while True:
                self._reap()
                room = capacity() - self._held.total()
                if session:
                    share = room + self._held[session.worker.name]
                    session.worker.concurrency = max(share, 1)  # it cannot take 0
                    if share < 1 or session.task.done() or await self._has_stalled(session):
                        self._retire(session)
                        session = None
                elif room > 0:
                    session = _Session(self._worker(next(names), room, lease))
                await anyio.sleep(_POLL / 2)
        finally:
            if session:
                self._retire(session)

    def _worker(self, name: str, concurrency: int, lease: float) -> docket.Worker:
        return docket.Worker(
            self._docket,
            name=name,
            concurrency=concurrency,
            # Later than the journal gives a dead worker up, or the delivery would be turned away.
            redelivery_timeout=timedelta(seconds=lease * 1.5),
            reconnection_delay=timedelta(seconds=2 * _POLL),
            minimum_check_interval=timedelta(seconds=_POLL),
            scheduling_resolution=timedelta(minutes=1),  # no task is for later
            schedule_automatic_tasks=False,
            message_batch=_AT_ONCE,
        )

    async def _has_stalled(self, session: _Session) -> bool:
        """A session beats only while it takes tasks."""
        if time.monotonic() < session.checked_at + _HEARTBEAT / 2:
            return False
        session.checked_at = time.monotonic()
        with suppress(RedisError, TimeoutError):
            async with asyncio.timeout(_PATIENCE), self._docket.redis() as redis:
                beat = await redis.zscore(self._docket.workers_set, session.worker.name)
                return beat is None or beat < time.time() - _SILENT
        return False

    def _retire(self, session: _Session) -> None:
        session.task.cancel()
        self._draining.add(session.task)

    def _reap(self) -> None:
        for task in [task for task in self._draining if task.done()]:
            self._draining.discard(task)
            if not task.cancelled():
                task.result()
