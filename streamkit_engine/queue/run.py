"""One run of a stream: the sink that its source writes to."""

import math
from typing import TYPE_CHECKING, Any

import anyio

from ..chunks import Chunk, Done, Usage
from ..source import Sink
from ..status import Status
from .stream import Stream

if TYPE_CHECKING:
    from .scheduler import Scheduler


class Run(Sink):
    """Once it is stopped, whatever its source still says is dropped."""

    __slots__ = ("_awaits_first", "_scheduler", "_stream", "has_slot", "scope")

    def __init__(self, scheduler: "Scheduler", stream: Stream) -> None:
        super().__init__(stream.id, stream.state, scheduler.turns)
        self.memo = stream._memo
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
        for listener in stream._listeners:
            listener(stream, chunks)
        if self._awaits_first and chunks and type(chunks[0]) is not Usage:
            self._awaits_first = False
            self._scheduler.first_chunk(stream)

    def finish(self, done: Done) -> None:
        if not self.stopped:
            self.stopped = True
            self._scheduler.end(self._stream, Status.DONE, done)

    def under_way(self) -> None:
        if not self.stopped:
            stream = self._stream
            stream.attempts = self.attempts
            if stream.timings.started is None:
                stream.timings.started = self._scheduler.clock()
            self._scheduler.set_status(stream, Status.STREAMING)

    def retrying(self, error: BaseException) -> None:
        if not self.stopped:
            self._scheduler.tally.retried(error)
            self._scheduler.set_status(self._stream, Status.RETRYING)

    def remember(self, key: str, value: Any) -> None:
        if self.stopped:
            self.memo = {**self.memo, key: value}
        else:
            self._scheduler.remember(self._stream, key, value)

    async def persist(self) -> None:
        if self._scheduler.recorder and not self.stopped:  # or it would mark a stored ending as pending
            await self._scheduler.recorder.persist(self._stream)
        if self.stopped:  # perhaps by the journal itself: the caller must not go on to act
            await anyio.sleep_forever()

    async def receive(self, key: str) -> Any:
        scheduler = self._scheduler
        if key not in self.memo:
            scheduler.release(self)
            while key not in self.memo:
                await self._stream._changed.wait()
        if not self.has_slot:  # another wait may have given it up
            await self._regain_slot()
        return self.memo[key]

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
    def handed_over(self) -> bool:
        stream = self._stream
        return self._scheduler.recorder is not None and not (stream._recorded or stream._again)
