"""`Worker`: takes streams from Redis and runs them in a `StreamQueue`.

The docket delivers a stream, and the journal says who owns it. With every beat a worker hears which
streams Redis takes to be its own, and settles any difference, whatever caused it.
"""

import math
import os
import socket
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from logging import INFO, WARNING
from typing import Any, Self

import anyio
import msgspec

from ..agents.agent import Model
from ..errors import ConfigError, JournalError, StreamError, TakenOver
from ..journal.codec import fingerprint
from ..journal.redis.items import told_values
from ..journal.redis.journal import RETENTION
from ..journal.store import Record
from ..policies import Limits
from ..queue import Stream, StreamQueue
from ..queue.journal import Claim, Entry
from ..resume.source import Sink, Source
from ..runtime.log import log
from ..runtime.tasks import TICK, task_group
from ..state import Status
from .fleet import Fleet, batched
from .service import Job, WorkerInfo, output_tokens
from .shared_limits import FleetLimits
from .sources import SourceFactories, job_source

LEASE = 3.0
_BEAT = 0.2
_REPORT_EVERY = 1.0
_LAST_WRITES = 2.0


@dataclass(slots=True)
class _Held:
    """A stream from its delivery on."""

    task_key: str
    stream: Stream | None = None
    stored: Entry | None = None
    """What it goes on from, until the queue has claimed that."""
    told: str = ""
    died_at: int | None = None
    """If a worker has died with it: how many text deltas it had then."""
    bounced: bool = False


class Worker(anyio.AsyncContextManagerMixin):
    """Runs streams in the background of its block, on asyncio. Leaving the block hands them over.

    `llm` is a `Client` or an `Agent`. A worker that is silent for `lease` seconds loses its streams.
    """

    def __init__(
        self,
        url: str,
        llm: Model | None = None,
        *,
        sources: SourceFactories | None = None,
        concurrency: int = 64,
        lease: float = LEASE,
        retention: float = RETENTION,
    ) -> None:
        if llm is None and not sources:
            raise ConfigError("a worker needs a model, or sources of your own")
        if not isinstance(concurrency, int) or concurrency < 1:
            raise ConfigError(f"a worker's concurrency must be at least 1; got {concurrency}")
        if not 0.5 <= lease <= 3600:
            raise ConfigError(f"lease is in seconds, from 0.5 to 3600; got {lease}")
        self.name = f"{socket.gethostname()}-{os.getpid()}-{os.urandom(3).hex()}"
        self._llm, self._sources = llm, sources or {}
        self._setup = fingerprint(llm.source([{"role": "user", "content": "?"}]).request) if llm else None
        self._concurrency, self._lease = concurrency, lease
        self._fleet = Fleet(url, retention=retention, max_wait=math.inf)
        self._journal = self._fleet.journal
        self._journal.worker = self.name
        self._queue = StreamQueue(concurrency, journal=_QueueJournal(self))
        self._takes = batched(self._take)
        self._held: dict[str, _Held] = {}
        self._waiting = 0
        self._halted: str | None = None
        self._leaving = False
        self._last_write_begun, self._left = anyio.Event(), anyio.Event()
        self._tokens = 0
        client = getattr(llm, "llm", llm)
        self._limits: Limits | None = getattr(client, "limits", None)
        self._model: str | None = getattr(client, "model", None)
        self._shared = self._limits and FleetLimits(self._fleet, self._model or "", self._limits)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with self._fleet, self._queue:
            try:
                if self._limits:
                    self._limits.shared = self._shared
                await self._beat(self._report())
                log(INFO, "worker.start", worker=self.name, concurrency=self._concurrency)
                async with task_group() as tasks:
                    serve = self._fleet.deliveries.serve
                    tasks.start_soon(serve, self._deliver, self._capacity, self.name, self._lease)
                    for loop in (self._takes.run, self._keep_beating, self._keep_requeueing):
                        tasks.start_soon(loop)
                    yield self
                    tasks.cancel_scope.cancel()
            finally:
                try:
                    with anyio.move_on_after(_LAST_WRITES, shield=True), suppress(JournalError):
                        await self._leave()
                finally:
                    self._left.set()

    async def _leave(self) -> None:
        """Without waiting for sources to clean up. Failing that, the lease runs out."""
        self._leaving, self._queue.concurrency = True, 0
        self._journal.link.max_wait = _LAST_WRITES / 2  # enough to replace connections that were cut
        if self._limits:
            self._limits.shared = None
        streams = self._queue.streams
        for stream in streams:
            self._queue.hand_over(stream.id)
        with anyio.move_on_after(2 * TICK):  # with nothing new, no write comes
            await self._last_write_begun.wait()
        await self._journal.confirm([])  # waits for a write that is under way
        for stream in streams:
            await stream.wait()  # one that has just ended is stored as ended
        await self._fleet.call("leave", self.name)
        if streams:
            await self._fleet.queue_loose()
        log(INFO, "worker.stop", worker=self.name, handed_over=len(streams))

    def _capacity(self) -> int:
        if self._halted and self._limits:  # then one stream at a time finds out whether the endpoint is back
            return self._waiting + (0 if self._limits.halt() else 1)
        return self._waiting + self._concurrency

    async def _deliver(self, id: str, task_key: str) -> bool:
        """Run a stream if it falls to us. Returns whether its task is done with."""
        if held := self._held.get(id):
            return held.task_key != task_key and held.stream is not None and not held.stream.status.finished
        self._held[id] = held = _Held(task_key)
        try:
            taken = await self._takes.ask((id, task_key))
            if isinstance(taken, str) or self._leaving:
                return bool(taken == "drop")
            stream = self._start(held, self._journal.hold(id, *taken[:2]), deaths=taken[2])
            probes = self._halted is not None
            await stream.wait()
            if self._leaving:  # its last tick is still to be written, and the hand-over goes first
                await self._left.wait()
        except JournalError:
            return False
        finally:
            del self._held[id]
            self._journal.let_go(id)
        if probes and stream.status is Status.DONE:
            self._halted = None
        return held.bounced or not (stream.status is Status.ABORTED or isinstance(stream.error, TakenOver))

    async def _take(self, deliveries: Sequence[tuple[str, str]]) -> Sequence[Any]:
        return await self._fleet.call_for_each("take", deliveries, self.name, round(self._lease * 10**6))

    def _start(self, held: _Held, record: Record, deaths: int) -> Stream:
        entry = held.stored = record.entry
        held.died_at = entry.text_deltas if deaths else None
        held.stream = self._queue.enqueue(_JobSource(self, record.request), id=entry.id)
        return held.stream

    async def _run(self, request: Any, sink: Sink) -> None:
        try:
            job = msgspec.convert(request, Job)
        except msgspec.ValidationError as error:
            raise ConfigError(f"this worker cannot read the job: {error}") from None
        try:
            await job_source(job, self._llm, self._sources).run(sink)
        except StreamError as error:
            halted = error.fatal and self._limits and self._limits.halt()
            if sink.stopped or not halted:
                raise
            if not self._halted:
                log(WARNING, "worker.halted", worker=self.name, error=type(error).__name__)
            self._halted = f"{type(error).__name__}: {error}"
            held = self._held[sink.id]
            held.bounced = True
            if not await self._fleet.call("bounce", sink.id, self.name):
                raise
            self._queue.hand_over(sink.id)

    async def _keep_beating(self) -> None:
        report, report_at = "", 0.0
        while True:
            await anyio.sleep(min(_BEAT, self._lease / 8))
            if anyio.current_time() >= report_at:
                report, report_at = self._report(), anyio.current_time() + _REPORT_EVERY
            await self._beat(report)

    def _report(self) -> str:
        statistics, streams = self._queue.statistics(), self._queue.streams
        self._tokens = max(self._tokens, output_tokens(statistics, streams))
        running = sum(not stream.waiting for stream in streams)
        info = WorkerInfo(
            self.name,
            running,
            self._concurrency,
            statistics.retries,
            self._tokens,
            self._halted,
            self._setup,
            self._model,
        )
        return msgspec.json.encode(info).decode()

    async def _beat(self, report: str) -> None:
        if self._limits and not self._limits.troubled:
            self._halted = None
        running = {id: (held, held.stream) for id, held in self._held.items() if held.stream}
        self._waiting = sum(stream.waiting for _, stream in running.values())
        cleared = []
        for id, (held, stream) in running.items():
            if held.died_at is not None and (stream.waiting or stream.state.text_deltas > held.died_at):
                held.died_at = None
                cleared.append(id)
        lease, retention = round(self._lease * 10**6), self._journal.retention_ms
        now, found = await self._fleet.call(
            "beat", self.name, lease, retention, report, not self._halted, cleared
        )
        owned = dict(zip(found[::2], found[1::2], strict=True))
        self._journal.still_ours(owned, now)
        for id, (held, stream) in running.items():
            if owned.get(id, held.told) != held.told:
                held.told = owned[id]
                for key, value in told_values(held.told).items():
                    stream.tell(key, value)
        if strays := [id for id in owned if id not in self._held and id not in running]:
            await self._fleet.call_for_each("release", strays, self.name)
        if doubtful := [id for id in running if id not in owned]:
            for id in self._stop_aborted(await self._journal.confirm(doubtful)):
                self._queue.hand_over(id)

    def _stop_aborted(self, refused: dict[str, Status]) -> list[str]:
        """Returns the others. Only an abort also stops what a source has going at its provider."""
        return [
            id for id, status in refused.items() if not (status is Status.ABORTED and self._queue.abort(id))
        ]

    async def _keep_requeueing(self) -> None:
        while True:
            await self._fleet.queue_loose()
            if self._shared:
                await self._shared.exchange()
            await anyio.sleep(_BEAT)


class _JobSource(Source):
    """Built only when it runs, so that a job that cannot be built fails as any stream does."""

    def __init__(self, worker: Worker, request: Any) -> None:
        self._worker, self._request = worker, request

    async def run(self, sink: Sink) -> None:
        await self._worker._run(self._request, sink)


class _QueueJournal:
    """The journal as the worker's queue sees it: each stream was claimed before it was enqueued."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def claim(self, claims: Sequence[Claim]) -> Sequence[Entry | None]:
        entries = []
        for claim in claims:
            held = self._worker._held.get(claim.id) or _Held("")
            entries.append(held.stored)
            held.stored = None
        return entries

    async def write(self, entries: Sequence[Entry]) -> Collection[str]:
        worker = self._worker
        # Before its claim, an entry can only be the last of an earlier run of the same stream here.
        current = [entry for entry in entries if not ((held := worker._held.get(entry.id)) and held.stored)]
        if worker._leaving:
            worker._last_write_begun.set()
        try:
            refused = await worker._journal.write(current)
        except JournalError:
            if not worker._leaving:
                raise
            return [entry.id for entry in entries]
        aborts = {entry.id for entry in current if entry.status is Status.ABORTED} if refused else ()
        return [id for id in worker._stop_aborted(refused) if id not in aborts]
