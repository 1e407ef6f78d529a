"""`Worker`: takes streams from Redis and runs them in a `StreamQueue`.

The docket delivers a stream, and the journal says who owns it (see fleet.lua). The rules on this side:

1. A delivery proves nothing. A stream runs here only once `take` has made it ours and fenced its log.
2. We may have lost a stream at any moment, without knowing. That is safe because a stale write is refused,
   and a tool starts only after its intent has been written.
3. With every beat we hear which streams Redis takes to be ours, and settle any difference, whatever caused
   it. One that we do not run is released. One that we run and Redis does not list gets an empty write,
   which either puts it back or is refused, and then we stop it.
4. A task is acknowledged only if its stream has finished here, or it is not needed. Any other comes again.
5. We beat for as long as we hold a stream, also while stopping and after the block has been cancelled.
6. A stream that we give up on purpose is released after its last tick has been written.

A worker that stops takes nothing more, and passes each stream on as soon as that runs no tool.

A worker is unfit while its endpoint is down and holds streams up. They wait, and do not fail. If another
worker is fit, it gives them back: at once under a halt, and otherwise when the other has stayed fit for some
seconds. From then on it takes one stream at a time, to find out when the endpoint works again.
"""

import math
import operator
import os
import socket
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from logging import INFO, WARNING
from typing import Any, Self

import anyio
import msgspec

from ..agents.agent import Model
from ..errors import ConfigError, JournalError, TakenOver
from ..journal.codec import fingerprint
from ..journal.redis.items import told_values
from ..journal.redis.journal import RETENTION
from ..journal.store import Record
from ..messages import ToolStatus
from ..queue import Stream, StreamQueue
from ..queue.journal import Claim, Entry
from ..runtime.log import log
from ..runtime.tasks import TICK, Signal, task_group
from ..state import Status, StreamState
from .fleet import Fleet, batched
from .rules import Setting
from .runner import GRACE, Runner
from .service import Job
from .shared_limits import FleetLimits
from .sources import JobSources, SourceFactories

LEASE = 3.0
_BEAT = 0.2
_REPORT_EVERY = 1.0
_LAST_WRITES = 2.0
_REST = 10.0  # seconds in which an unfit worker that has given streams back takes none
_ALONE_AFTER = 4  # reports. Workers that share an outage find its start, and its end, some seconds apart


@dataclass(slots=True)
class _Held:
    """A stream from its delivery on."""

    task_key: str
    stream: Stream | None = None
    stored: Entry | None = None
    """What it goes on from, until the queue has claimed that."""
    told: str = ""
    died_at: tuple[int, ...] | None = None
    """If a worker has died with it: its progress then."""
    to_pass_on: bool = False
    """We have given it up, or are about to, and have yet to release it."""


class Worker(anyio.AsyncContextManagerMixin):
    """Runs streams from Redis in the background of its `async with` block, on asyncio.

    Leaving the block hands them over to other workers: each at once, or when its running tools have finished.

    Args:
        url: A `redis://`, `rediss://` or `unix://` URL.
        llm: A `Client` or an `Agent`.
        sources: Functions from a `Job` to a source or a factory, by the name that jobs give.
        concurrency: The most streams that run at once. One that waits for an approval does not count.
        allow: Which of the agent's `system`, `tools` and `output` a job may change. By default, none.
        max_tokens: The most that a job may ask for in one reply, and the limit for one that names none.
        grace: Seconds that running tools get to finish when the worker stops.
        lease: A worker that is silent for so many seconds loses its streams.
        retention: Seconds for which a finished stream is kept.
    """

    def __init__(
        self,
        url: str,
        llm: Model | None = None,
        *,
        sources: SourceFactories | None = None,
        concurrency: int = 64,
        allow: Collection[Setting] = (),
        max_tokens: int | None = None,
        grace: float = GRACE,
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
        """How `workers()`, the metrics and the dashboard name it."""
        self._concurrency, self._lease = concurrency, lease
        self._fleet = Fleet(url, retention=retention, max_wait=math.inf)
        self._journal = self._fleet.journal
        self._journal.worker = self.name
        self._queue = StreamQueue(concurrency, journal=_QueueJournal(self), patient=True)
        self._runner = Runner(
            self.name, JobSources(llm, sources or {}, allow, max_tokens), self._queue, grace
        )
        limits = self._runner.limits
        self._shared = FleetLimits(self._fleet, self._runner.model or "", limits) if limits else None
        self._takes = batched(self._take)
        self._held: dict[str, _Held] = {}
        self._waiting = 0
        self._setup: str | None = None
        self._unfit = False
        self._halted: str | None = None
        self._stuck: set[Stream] = set()  # those that were unsent at the last report, in an outage
        self._rests_until: float | None = None
        self._drained = False
        self._write_begun, self._given_up, self._passed_on = Signal(), Signal(), Signal()

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        runner = self._runner
        if runner.sources.llm:
            self._setup = fingerprint(runner.sources.source(Job([{"role": "user", "content": "?"}])).request)
        self._taking, life = anyio.CancelScope(), anyio.CancelScope(shield=True)
        async with self._fleet, self._queue, task_group() as tasks:
            await self._beat(self._report())
            log(INFO, "worker.start", worker=self.name, concurrency=self._concurrency)
            if runner.limits:
                runner.limits.shared = self._shared
            tasks.start_soon(self._work, life)
            try:
                yield self
            finally:
                try:
                    with anyio.CancelScope(shield=True):
                        await self.drain()
                finally:
                    # Without waiting for sources to clean up. If Redis is away, the lease runs out instead.
                    self._drained, life.deadline = True, anyio.current_time() + _LAST_WRITES
                    self._journal.link.max_wait = _LAST_WRITES / 2  # enough to replace cut connections
                    self._given_up.notify()

    async def drain(self) -> None:
        """Stop gracefully now, as leaving the block does. Cancel it to stop waiting for tools."""
        self._taking.cancel()
        if not self._runner.stopping:
            self._give_up(self._held.values())
        await self._runner.drain()

    async def _work(self, life: anyio.CancelScope) -> None:
        limits = self._runner.limits
        try:
            with life:
                async with task_group() as tasks:
                    for loop in (self._keep_taking, self._takes.run, self._keep_beating):
                        tasks.start_soon(loop)
                    await self._keep_passing_on()
                    tasks.cancel_scope.cancel()
                await self._fleet.call("leave", self.name)  # after the last beat, which would undo it
                await self._fleet.queue_loose()
                log(INFO, "worker.stop", worker=self.name)
        except (JournalError, ExceptionGroup) as error:  # several loops may give Redis up together
            if not self._drained or ExceptionGroup("", [error]).split(JournalError)[1]:
                raise
        finally:
            if limits:
                limits.shared = None
            for held in self._held.values():
                held.to_pass_on = False
            self._passed_on.notify()

    # Taking streams.

    async def _keep_taking(self) -> None:
        with self._taking:
            await self._fleet.deliveries.serve(self._deliver, self._capacity, self.name, self._lease)

    def _capacity(self) -> int:
        if self._rests_until is not None:
            return self._waiting + (anyio.current_time() > self._rests_until)
        return self._waiting + self._concurrency

    async def _deliver(self, id: str, task_key: str) -> bool:
        """Run a stream if it falls to us. Returns whether its task is done with."""
        if held := self._held.get(id):
            return held.task_key != task_key and held.stream is not None and not held.stream.status.finished
        self._held[id] = held = _Held(task_key)
        try:
            taken = await self._takes.ask((id, task_key))
            if isinstance(taken, str) or self._runner.stopping:
                return bool(taken == "drop")
            stream = self._start(held, self._journal.hold(id, *taken[:2]), deaths=taken[2])
            await stream.wait()
            while held.to_pass_on:
                await self._passed_on.wait()
        except JournalError:
            return False
        finally:
            del self._held[id]
            self._journal.let_go(id)
        if stream.status is Status.DONE:  # perhaps through a fallback
            self._become_fit()
        return not (stream.status is Status.ABORTED or isinstance(stream.error, TakenOver))

    async def _take(self, deliveries: Sequence[tuple[str, str]]) -> Sequence[Any]:
        return await self._fleet.call_for_each("take", deliveries, self.name, round(self._lease * 10**6))

    def _start(self, held: _Held, record: Record, deaths: int) -> Stream:
        entry = held.stored = record.entry
        held.died_at = _progress(StreamState(entry.chunks), entry.text_deltas) if deaths else None
        held.stream = self._queue.enqueue(self._runner.stored(record.request), id=entry.id)
        return held.stream

    # Keeping them.

    async def _keep_beating(self) -> None:
        report, report_at, alone_for = "", 0.0, 0
        while True:
            await anyio.sleep(min(_BEAT, self._lease / 8))
            if anyio.current_time() < report_at:
                await self._beat(report)
                continue
            stuck = self._check_fitness()
            report, report_at = self._report(), anyio.current_time() + _REPORT_EVERY
            others_are_fit = await self._beat(report) > 0
            alone_for = alone_for + 1 if stuck and others_are_fit else 0
            if alone_for >= (1 if self._halted else _ALONE_AFTER):
                self._give_back(stuck.intersection(self._runner.unsent()))

    def _report(self) -> str:
        return msgspec.json.encode(self._runner.report(self._halted, self._setup)).decode()

    def _check_fitness(self) -> set[Stream]:
        """Returns the streams that an outage has held up since the last time. A fallback may serve all."""
        halt, is_down = self._runner.halt(), self._runner.is_down
        before, self._stuck = self._stuck, set(self._runner.unsent() if is_down else ())
        stuck = before & self._stuck
        if stuck and halt and not self._halted:
            log(WARNING, "worker.halted", worker=self.name, error=halt)
        if stuck:
            self._unfit, self._halted = True, halt
        elif not is_down:
            self._become_fit()
        return stuck

    def _become_fit(self) -> None:
        self._unfit, self._halted, self._rests_until = False, None, None

    async def _beat(self, report: str) -> int:
        """Returns how many workers are fit."""
        running = {id: (held, held.stream) for id, held in self._held.items() if held.stream}
        self._waiting = sum(stream.waiting for _, stream in running.values())
        cleared = []
        for id, (held, stream) in running.items():
            if held.died_at is None:
                continue
            progress = _progress(stream.state, stream.state.text_deltas)
            if stream.waiting or any(map(operator.gt, progress, held.died_at)):
                held.died_at = None
                cleared.append(id)
        lease, retention = round(self._lease * 10**6), self._journal.retention_ms
        is_fit = not (self._unfit or self._runner.stopping)
        now, found, fit = await self._fleet.call("beat", self.name, lease, retention, report, is_fit, cleared)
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
        return int(fit)

    def _stop_aborted(self, refused: dict[str, Status]) -> list[str]:
        """Returns the others. Only an abort also stops what a source has going at its provider."""
        return [
            id for id, status in refused.items() if not (status is Status.ABORTED and self._queue.abort(id))
        ]

    # Giving them up.

    def _give_back(self, streams: Collection[Stream]) -> None:
        self._rests_until = anyio.current_time() + _REST
        self._give_up([self._held[stream.id] for stream in streams])
        for stream in streams:
            self._queue.hand_over(stream.id)

    def _give_up(self, helds: Iterable[_Held]) -> None:
        for held in helds:
            held.to_pass_on = held.stream is not None
        self._given_up.notify()

    async def _keep_passing_on(self) -> None:
        """Release what we have given up, and find tasks for loose streams. Returns after the last of ours."""
        while True:
            is_last = self._drained
            await self._pass_on()
            if is_last:
                return
            if self._shared:
                await self._shared.exchange()
            if not self._drained:
                with anyio.move_on_after(TICK if self._runner.stopping else _BEAT):
                    await self._given_up.wait()

    async def _pass_on(self) -> None:
        given_up = {id: held for id, held in self._held.items() if held.to_pass_on}
        stopped = [id for id, held in given_up.items() if held.stream and held.stream.status.finished]
        if stopped:
            with anyio.move_on_after(2 * TICK):  # with nothing new, no write comes
                await self._write_begun.wait()
            await self._journal.confirm([])  # waits for a write that is under way
            await self._fleet.call_for_each("release", stopped, self.name)
        await self._fleet.queue_loose()
        for id in stopped:  # only now, since ending their tasks would hold the hand-over up
            given_up[id].to_pass_on = False
        self._passed_on.notify()


def _progress(state: StreamState, text_deltas: int) -> tuple[int, ...]:
    """A stream in which any of these grows is not what kills its workers. It may write no text for long."""
    results = sum(call.status is ToolStatus.SUCCESS for call in state.tool_calls)
    return text_deltas, len(state.reasoning), results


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
        worker._write_begun.notify()
        try:
            refused = await worker._journal.write(current)
        except JournalError:
            if not worker._drained:
                raise
            return [entry.id for entry in entries]
        aborts = {entry.id for entry in current if entry.status is Status.ABORTED} if refused else ()
        return [id for id in worker._stop_aborted(refused) if id not in aborts]
