"""Many streams under one cap, and one stream alone."""

import inspect
import itertools
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from contextvars import copy_context
from typing import Any, Self, TypedDict, Unpack

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from ..chunks import Chunk, Usage, join_adjacent
from ..errors import ConfigError
from ..resume.resumable import as_source
from ..resume.source import Factory, Source
from ..runtime.json import snapshot
from ..runtime.tasks import task_group
from ..state import Status
from .budget import Budget, Spending
from .journal import Journal
from .life import QueuedStream
from .recorder import Recorder
from .scheduler import Scheduler
from .slots import Slots
from .statistics import Statistics, Tally
from .stream import Stream, Update
from .tick import Tick

_LAST_FLUSH = 5.0  # seconds that the journal, and then on_flush, may still take once the block has failed


class Options(TypedDict, total=False):
    """What `StreamQueue` and `open_stream` both take."""

    on_flush: Callable[[list[Update]], object] | None
    on_chunk: Callable[[Stream, Chunk], object] | None
    on_done: Callable[[Stream], object] | None
    on_error: Callable[[Stream], object] | None
    journal: Journal | None
    budget: Budget | None
    telemetry: bool


class StreamQueue(anyio.AsyncContextManagerMixin):
    """Runs many sources, at most `concurrency` at a time. Use it with `async with`.

    Leaving the block waits for them; an exception aborts them. One stream's failure never touches another,
    but an exception in a callback leaves the block.

    Args:
        concurrency: The most streams that run at once. None is no cap.
        max_pending: How many may wait for a slot before `submit` waits too.
        on_flush: Called once a tick (33 ms) with an `Update` for each stream that changed.
        on_chunk: Called with the stream and each chunk, as it is read. Unlike the others, it cannot be async.
        on_done: Called with a stream that has finished well.
        on_error: Called with a stream that has failed.
        journal: Stores the streams, so that a later run reuses finished answers and carries on the rest.
        budget: Limits on tokens, for each stream and for all.
        telemetry: Record OpenTelemetry spans and metrics.
        patient: While an endpoint is down or refuses our key, its streams wait for however long that takes,
            and do not fail. This suits a service, whose streams nobody would submit again.
    """

    def __init__(
        self,
        concurrency: int | None = 64,
        *,
        max_pending: int | None = None,
        on_flush: Callable[[list[Update]], object] | None = None,
        on_chunk: Callable[[Stream, Chunk], object] | None = None,
        on_done: Callable[[Stream], object] | None = None,
        on_error: Callable[[Stream], object] | None = None,
        journal: Journal | None = None,
        budget: Budget | None = None,
        telemetry: bool = False,
        patient: bool = False,
    ) -> None:
        if concurrency is not None and concurrency < 1:
            raise ConfigError(f"concurrency must be at least 1, or None for no cap; got {concurrency}")
        if max_pending is not None and max_pending < 0:
            raise ConfigError(f"max_pending cannot be negative; got {max_pending}")
        if inspect.iscoroutinefunction(on_chunk):
            raise ConfigError("on_chunk must be a plain function; to await, use on_flush or `async for`")
        self._slots = Slots(concurrency)
        self._max_pending = max_pending
        self._on_flush, self._on_chunk = on_flush, on_chunk
        self._on_end = {Status.DONE: on_done, Status.ERROR: on_error}
        self._journal, self._budget, self._telemetry = journal, budget, telemetry
        self._patient = patient
        self._draining = False
        self._tally = Tally()
        self._ticks: list[Tick[Any]] = []
        self._numbers = itertools.count(1)
        self._submitters = anyio.Lock(fast_acquire=True)
        self._callbacks_running = 0
        self._unheard: deque[tuple[Stream, list[Chunk]]] = deque()
        self._active: Scheduler[QueuedStream] | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        if self._active:
            raise RuntimeError("a StreamQueue can be entered only once")
        async with task_group() as self._tasks:
            self._active = scheduler = self._assemble(self._tasks)
            for tick in self._ticks:
                self._tasks.start_soon(tick.run)
            try:
                yield self
                await self._wait_for_all()
            finally:
                await self._close(scheduler)

    def _assemble(self, tasks: TaskGroup) -> Scheduler[QueuedStream]:
        recorder = None if self._journal is None else Recorder(self._journal, QueuedStream.taken_over)
        scheduler = Scheduler(tasks, self._slots, self._tally, recorder)
        scheduler.patient = self._patient
        tasks.start_soon(scheduler.watchdog.run)
        scheduler.on_finished.append(self._call_on_end)
        if recorder:
            self._ticks.append(recorder.tick)
            tasks.start_soon(recorder.claims.run)
        if self._on_flush:
            self._ticks.append(flush := Tick(self._flush))
            scheduler.listeners += (flush.add,)
            scheduler.on_first_chunk = flush.hurry
        if self._on_chunk:
            scheduler.listeners += (self._call_on_chunk,)
        if self._budget:
            scheduler.spending = Spending(self._budget)
            scheduler.listeners += (self._check_budget,)
        if self._telemetry:
            from .telemetry import Telemetry

            scheduler.on_finished.append(Telemetry().record)
        return scheduler

    async def _wait_for_all(self) -> None:
        """The last `on_flush` is waited for too, since it may add streams."""
        while True:
            if not self._scheduler.idle or self._callbacks_running:
                await self._scheduler.changed.wait()
            elif busy := [tick for tick in self._ticks if tick.busy]:
                await busy[0].rush()
            else:
                return

    async def _close(self, scheduler: Scheduler[QueuedStream]) -> None:
        """The journal goes first: the endings that it stores are the flush's last updates."""
        try:
            # No outer cancellation reaches a stream's task, so each is stopped here.
            scheduler.open = False
            for stream in list(scheduler.unfinished.values()):
                stream.hand_over()
            for stream in scheduler.working:
                stream.stop_cleaning_up()
            for tick in self._ticks:
                with anyio.move_on_after(_LAST_FLUSH, shield=True):
                    while tick.busy:
                        await tick.rush()
                for stream in list(scheduler.unfinished.values()):
                    if scheduler.recorder:
                        scheduler.recorder.forget(stream)
                    stream.abort_unstored()
        finally:
            scheduler.watchdog.stop()
            if scheduler.recorder:
                scheduler.recorder.claims.close()
            for tick in self._ticks:
                tick.stop()

    @property
    def _scheduler(self) -> Scheduler[QueuedStream]:
        if self._active is None:
            raise RuntimeError("enter the queue first: `async with StreamQueue() as queue:`")
        return self._active

    @property
    def concurrency(self) -> int | None:
        """The cap. Lowering it stops nothing that runs; 0 holds all that waits."""
        return self._slots.limit

    @concurrency.setter
    def concurrency(self, limit: int | None) -> None:
        if limit is not None and limit < 0:
            raise ConfigError(f"concurrency cannot be negative; got {limit}")
        self._slots.limit = limit
        if self._active:
            self._active.fill()

    def enqueue(
        self, source: Source | Factory, *, id: str | None = None, priority: float = 0, request: Any = None
    ) -> Stream:
        """Add a stream, whatever `max_pending` says. Higher priorities start first; equals in order.

        `request` tells a journal what a source of your own asks: its stored answer is reused only
        while that stays equal.
        """
        scheduler, source = self._scheduler, as_source(source)
        if not isinstance(priority, (int, float)) or math.isnan(priority):
            raise ConfigError(f"priority must be a number; got {priority!r}")
        if scheduler.recorder:
            request = source.request if request is None else snapshot(request)
            if request is None and id is None:
                raise ConfigError("with a journal, a source of your own needs an id= to be found again by")
        while id is None:
            id = f"stream-{next(self._numbers)}"
            id = None if id in scheduler.unfinished else id
        stream = QueuedStream(scheduler, id, source, priority, request, copy_context())
        stream.line_up()
        if self._draining:
            stream.hand_over()
        return stream

    async def submit(
        self, source: Source | Factory, *, id: str | None = None, priority: float = 0, request: Any = None
    ) -> Stream:
        """As `enqueue`, but first wait until fewer than `max_pending` streams wait for a slot."""
        scheduler = self._scheduler
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._submitters.locked() or self._is_full:
            async with self._submitters:
                while self._is_full and scheduler.open:
                    await scheduler.changed.wait()
        return self.enqueue(source, id=id, priority=priority, request=request)

    @property
    def _is_full(self) -> bool:
        slots = self._slots
        return self._max_pending is not None and slots.waiting >= self._max_pending + max(slots.free, 0)

    @property
    def streams(self) -> list[Stream]:
        """The streams that have not finished."""
        return list(self._scheduler.unfinished.values())

    def get(self, id: str) -> Stream | None:
        """The unfinished stream with this id."""
        return self._scheduler.unfinished.get(id)

    def abort(self, id: str) -> bool:
        """Stop the stream with this id. Returns whether there was such an unfinished stream."""
        if stream := self.get(id):
            stream.abort()
        return stream is not None

    def abort_all(self) -> None:
        """Stop every unfinished stream, and close their connections."""
        for stream in self.streams:
            stream.abort()

    def hand_over(self, id: str) -> None:
        """Abort a stream here, but leave it unfinished in the journal for a later run to carry on."""
        if stream := self._scheduler.unfinished.get(id):
            stream.hand_over()

    async def drain(self, grace: float = 25) -> None:
        """Stop gracefully: start nothing more, and hand every stream over.

        One that is running tools has up to `grace` seconds to store their results first. A stream that is
        added later is handed over at once.
        """
        self.concurrency, self._draining = 0, True
        streams = list(self._scheduler.unfinished.values())
        try:
            for stream in streams:
                stream.hand_over_gently()
            with anyio.move_on_after(grace):
                for stream in streams:
                    await stream.wait()
        finally:
            for stream in streams:
                stream.hand_over()

    def as_completed(self, streams: Iterable[Stream] | None = None) -> AsyncIterator[Stream]:
        """Each of `streams` once it has finished. By default: all that finish from now until none is left."""
        return _Completions(self._scheduler, streams)

    def statistics(self) -> Statistics:
        """Counts by status, retries by cause, tokens spent and timings, as they stand now."""
        return self._tally.snapshot([lag for tick in self._ticks for lag in tick.lags])

    async def _flush(self, changes: dict[Stream, list[Chunk]]) -> None:
        assert self._on_flush
        flushed = self._on_flush(
            [
                Update(stream.id, chunks if len(chunks) < 2 else join_adjacent(chunks), stream.status)
                for stream, chunks in changes.items()
            ]
        )
        if inspect.isawaitable(flushed):
            await flushed

    def _call_on_chunk(self, stream: Stream, chunks: list[Chunk]) -> None:
        if not (on_chunk := self._on_chunk):
            return
        unheard = self._unheard
        unheard.append((stream, chunks))
        if len(unheard) > 1:  # on_chunk itself caused these, and must first hear the rest of its batch
            return
        try:
            while unheard:
                stream, chunks = unheard[0]
                for chunk in chunks:
                    on_chunk(stream, chunk)
                unheard.popleft()
        except Exception as error:
            self._on_chunk = None
            self._scheduler.crash(error)

    def _call_on_end(self, stream: Stream) -> None:
        if callback := self._on_end.get(stream.status):
            try:
                called = callback(stream)
                if called is not None and inspect.isawaitable(called):
                    self._callbacks_running += 1
                    self._tasks.start_soon(self._await_callback, called)
            except Exception as error:
                self._on_end = {}
                self._scheduler.crash(error)

    async def _await_callback(self, called: Awaitable[object]) -> None:
        await called
        self._callbacks_running -= 1
        self._scheduler.changed.notify()

    def _check_budget(self, stream: Stream, chunks: list[Chunk]) -> None:
        scheduler = self._scheduler
        assert scheduler.spending
        # A reply's usage comes with its end. What is whole and paid for is not thrown away.
        if (error := scheduler.spending.add(stream, chunks)) and not (chunks and type(chunks[-1]) is Usage):
            assert isinstance(stream, QueuedStream)
            stream.fail(error)


class _Completions:
    def __init__(self, scheduler: Scheduler[QueuedStream], streams: Iterable[Stream] | None) -> None:
        given = None if streams is None else list(streams)
        self._scheduler = scheduler
        self._ready = ready = deque(stream for stream in given or () if stream.status.finished)
        self._awaited = awaited = None if given is None else set(given).difference(ready)

        def collect(stream: Stream) -> None:
            if awaited is None or stream in awaited:
                ready.append(stream)
            if awaited:
                awaited.discard(stream)

        self._collect = collect
        scheduler.on_finished.append(collect)

    def __del__(self) -> None:
        self._scheduler.on_finished.remove(self._collect)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Stream:
        while not self._ready:
            if not self._scheduler.unfinished or self._awaited == set():
                raise StopAsyncIteration
            await self._scheduler.changed.wait()
        return self._ready.popleft()


@asynccontextmanager
async def open_stream(
    source: Source | Factory, *, id: str | None = None, **options: Unpack[Options]
) -> AsyncIterator[Stream]:
    """Run one stream. Leaving the block aborts it if it has not finished, so `break` is safe."""
    async with StreamQueue(**options) as queue:
        stream = queue.enqueue(source, id=id)
        yield stream
        stream.abort()
