"""One run of a stream: the sink that its source writes to."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio

from ..chunks import Chunk, Done, Usage
from ..resume.ledger import AttemptRecord
from ..resume.memo import Key
from ..resume.source import Sink
from ..state import Status
from .scheduler import Scheduler
from .stream import Stream

T = TypeVar("T")


class Run(Sink):
    """Once it is stopped, whatever its source still says is dropped."""

    __slots__ = (
        "_acts",
        "_after_acting",
        "_awaits_first",
        "_on_done",
        "_scheduler",
        "_stream",
        "has_slot",
        "left_to_others",
        "scope",
    )

    def __init__(self, scheduler: Scheduler[Any], stream: Stream, on_done: Callable[[Done], None]) -> None:
        super().__init__(stream.id, stream.state, scheduler.slices)
        self.memo = stream.memo
        self.left_to_others = False
        self.patient, self.watchdog = scheduler.patient, scheduler.watchdog
        self._on_done = on_done
        self._acts = 0
        self._after_acting: Callable[[], None] | None = None
        # Only `stop` cancels it, so a source that unwinds can tell a hand-over from an abort.
        self.scope = anyio.CancelScope(shield=True)
        self.has_slot = True
        self._scheduler = scheduler
        self._stream = stream
        self._awaits_first = True

    def stop(self) -> None:
        self.stopped = True
        self.scope.cancel()

    def push(self, chunks: list[Chunk]) -> None:
        if self.stopped:
            return
        stream = self._stream
        self.state.apply(chunks)
        for listener in stream.listeners:
            listener(stream, chunks)
        if self._awaits_first and chunks and type(chunks[0]) is not Usage:
            self._awaits_first = False
            self._scheduler.first_chunk(stream)

    def finish(self, done: Done) -> None:
        if not self.stopped:
            self.stopped = True
            self._on_done(done)

    def under_way(self) -> None:
        if not self.stopped:
            stream = self._stream
            stream.attempts = self.attempts
            if stream.timings.started is None:
                stream.timings.started = self._scheduler.clock()
            self._scheduler.publish(stream, Status.STREAMING)

    def retrying(self, error: BaseException) -> None:
        if not self.stopped:
            self._scheduler.tally.retried(error)
            self._scheduler.publish(self._stream, Status.RETRYING)

    def remember(self, key: Key[T], value: T | None) -> None:
        if self.stopped:
            self.memo = {**self.memo, key.name: value}
        else:
            self._stream.tell(key.name, value)

    def record(self, attempt: AttemptRecord) -> None:
        self._scheduler.tally.attempted(attempt)
        super().record(attempt)

    async def persist(self) -> None:
        if self._scheduler.recorder and not self.stopped:  # or it would mark a stored ending as pending
            await self._scheduler.recorder.persist(self._stream)
        if self.stopped:  # perhaps by the journal itself: the caller must not go on to act
            await anyio.sleep_forever()

    @asynccontextmanager
    async def acting(self) -> AsyncIterator[None]:
        if self._after_acting:
            await anyio.sleep_forever()
        self._acts += 1
        try:
            yield
        finally:
            self._acts -= 1
            if self._after_acting and not (self._acts or self.stopped):
                self._after_acting()

    def after_acting(self, stop: Callable[[], None]) -> None:
        """Call `stop` as soon as the source is in no `acting` block, which may be now."""
        self._after_acting = stop
        if not self._acts:
            stop()

    async def receive(self, key: Key[Any]) -> None:
        if key.name not in self.memo:
            self.release_slot()
            while key.name not in self.memo:
                await self._stream.changed.wait()
        if not self.has_slot:  # another wait may have given it up
            await self._regain_slot()

    def release_slot(self) -> None:
        if self.has_slot:
            self.has_slot = False
            self._scheduler.slots.taken -= 1
        self._scheduler.fill()

    async def _regain_slot(self) -> None:
        granted = anyio.Event()

        def grant() -> None:
            if self.has_slot:  # two waits at once share one slot
                self._scheduler.slots.taken -= 1
            self.has_slot = True
            granted.set()

        place = self._scheduler.slots.join(grant, math.inf)
        try:
            self._scheduler.fill()
            await granted.wait()
        finally:
            self._scheduler.slots.withdraw(place)

    @property
    def is_alone(self) -> bool:
        return not (self.patient or self._scheduler.recorder) and len(self._scheduler.unfinished) == 1

    @property
    def handed_over(self) -> bool:
        return self.left_to_others
