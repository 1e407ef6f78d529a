"""The life of every stream in a queue: waiting, running, ending, and running again.

A stream's end is reported at once (with a journal: once it is stored), but its slot is freed only
when its task has cleaned up.
"""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from logging import DEBUG, WARNING
from typing import Any

from anyio.abc import TaskGroup
from anyio.lowlevel import cancel_shielded_checkpoint

from ..attempts import CallbackFailed
from ..chunks import Chunk, Done, Error, Rewind
from ..collector import fewer_collections
from ..errors import SourceError, TakenOver
from ..log import log
from ..policies.failures import cause_of
from ..source import Turns
from ..status import Status
from ..tasks import Signal, loop_clock
from .budget import Spending
from .journal import Claim, Entry, Journal
from .recorder import Recorder
from .run import Run
from .slots import Slots
from .statistics import Tally
from .stream import Listener, Stream, Timings

_CROWD = 250  # streams; from about here, one tick's objects set off a collection


class Scheduler:
    def __init__(self, tasks: TaskGroup, slots: Slots, tally: Tally, journal: Journal | None) -> None:
        self.slots = slots
        self.tally = tally
        self.clock = loop_clock()
        self.turns = Turns()
        self.recorder = Recorder(journal, tasks, self._lose) if journal is not None else None
        self.spending: Spending | None = None
        self.listeners: tuple[Listener, ...] = (self.recorder.listen,) if self.recorder else ()
        self.on_first_chunk: Callable[[], None] | None = None
        self.on_finished: list[Callable[[Stream], None]] = []
        self.unfinished: dict[str, Stream] = {}
        self.changed = Signal()
        """A stream has left the line, finished or cleaned up."""
        self.open = True
        self._tasks = tasks
        self._runs: set[Run] = set()
        self._starting: deque[Run] = deque()
        self._crowded: ExitStack | None = None

    @property
    def idle(self) -> bool:
        return not (self.unfinished or self._runs)

    def add(self, stream: Stream) -> None:
        self._register(stream)
        self.tally.statuses[Status.PENDING] += 1
        self._line_up(stream)

    def _register(self, stream: Stream) -> None:
        if not self.open:
            raise RuntimeError("the queue's `async with` block has ended")
        if self.unfinished.setdefault(stream.id, stream) is not stream:
            raise ValueError(f"a stream with the id {stream.id!r} is already in the queue")

    def _line_up(self, stream: Stream) -> None:
        stream._place = self.slots.join(partial(self._start, stream), stream._priority)
        self.fill()

    def fill(self) -> None:
        if self.open:
            self.slots.fill()
            self.turns.streams = self.slots.taken
        self.changed.notify()

    def _start(self, stream: Stream) -> None:
        stream._place = None
        stream._run = run = Run(self, stream)
        self._runs.add(run)
        self._starting.append(run)
        if len(self._runs) > _CROWD and not self._crowded:
            self._crowded = ExitStack()
            self._crowded.enter_context(fewer_collections())
        # The task is spawned by whichever stream freed the slot, but belongs to whoever enqueued it.
        stream._context.copy().run(self._tasks.start_soon, self._execute, stream, run)

    async def _execute(self, stream: Stream, run: Run) -> None:
        try:
            while self._starting[0] is not run:  # trio starts tasks in no fixed order
                await cancel_shielded_checkpoint()
            self._starting.popleft()
            with run.scope:
                if self.recorder and not run.stopped and not stream._recorded:
                    claim = Claim(stream.id, stream._request, fresh=stream._restarted)
                    self._restore(stream, run, await self.recorder.claim(claim))
                if self.spending and (spent := self.spending.job_error()):
                    self.fail(stream, spent)
                if not run.stopped:
                    await self._run_source(stream, run)
        except CallbackFailed as failed:
            raise failed.error from failed.error.__cause__
        finally:
            stream._run = None
            self._runs.discard(run)
            self.release(run)
            self._restart_if_asked(stream)

    async def _run_source(self, stream: Stream, run: Run) -> None:
        log(DEBUG, "stream.start", stream=stream.id, attempt=stream.attempts + 1)
        try:
            await stream.source.run(run)
            if not run.stopped:
                raise SourceError("the source returned without finishing the stream")
        except CallbackFailed:
            raise
        except Exception as error:
            if not run.stopped:
                self.fail(stream, error)

    def _restore(self, stream: Stream, run: Run, saved: Entry | None) -> None:
        if run.stopped:
            return
        told = dict(stream._memo)
        if saved:
            stream._memo.update({**(saved.memo or {}), **told})
            stream.attempts = run.attempts = saved.attempts
            run.push([chunk for chunk in saved.chunks if not isinstance(chunk, Done | Error)])
            stream.state.text_deltas = saved.text_deltas
            stream._counted = stream.usage
            if saved.status is Status.DONE:
                run.finish(next(chunk for chunk in reversed(saved.chunks) if type(chunk) is Done))
        stream._recorded = not run.stopped
        for key, value in told.items():
            self.remember(stream, key, value)

    def release(self, run: Run) -> None:
        if run.has_slot:
            run.has_slot = False
            self.slots.taken -= 1
        self.fill()

    def first_chunk(self, stream: Stream) -> None:
        if (started := stream.timings.started) is not None:
            stream.timings.first_chunk = now = self.clock()
            self.tally.first_token(now - started)
        if self.on_first_chunk:
            self.on_first_chunk()

    def remember(self, stream: Stream, key: str, value: Any) -> None:
        stream._memo[key] = value
        if self.recorder and stream._recorded and not stream._ending:
            self.recorder.remember(stream, key, value)
        stream._changed.notify()

    def set_status(self, stream: Stream, status: Status, *chunks: Chunk) -> None:
        self.tally.statuses[stream.status] -= 1
        self.tally.statuses[status] += 1
        stream.status = status
        stream.state.apply(chunks)
        for listener in stream._listeners:
            listener(stream, list(chunks))

    def abort(self, stream: Stream) -> None:
        self._interrupt(stream, Status.ABORTED, None)

    def fail(self, stream: Stream, error: BaseException) -> None:
        self._interrupt(stream, Status.ERROR, error)

    def hand_over(self, stream: Stream) -> None:
        """Abort here, but leave the stream unfinished in the journal."""
        if self.recorder and not stream._ending:
            self.recorder.leave(stream)
        self.abort(stream)

    def _lose(self, stream: Stream) -> None:
        stream._recorded = stream._ending = False
        self.fail(stream, TakenOver(f"another process has taken over stream {stream.id!r}"))

    def _interrupt(self, stream: Stream, status: Status, error: BaseException | None) -> None:
        stream._again = False
        if not (stream.status.finished or stream._ending):
            self._stop(stream)
            self.end(stream, status, Error.of(error) if error else None, error)

    def _stop(self, stream: Stream) -> None:
        if stream._place:
            self.slots.withdraw(stream._place)
            stream._place = None
        if stream._run:
            stream._run.stop()

    def end(
        self, stream: Stream, status: Status, last: Done | Error | None, error: BaseException | None = None
    ) -> None:
        chunks: list[Chunk] = [last] if last else []
        if self.recorder and stream._recorded:
            stream._ending = True
            self.recorder.end(stream, status, chunks, partial(self._report, stream, status, chunks, error))
        else:
            self._report(stream, status, chunks, error)

    def _report(self, stream: Stream, status: Status, last: list[Chunk], error: BaseException | None) -> None:
        stream._recorded = stream._recorded and stream._ending
        stream.error, stream.timings.finished = error, self.clock()
        del self.unfinished[stream.id]
        stream._ending = True  # a callback that restarts it must wait until all have heard of its end
        self.set_status(stream, status, *last)
        self.tally.finished(stream)
        if error:
            log(WARNING, "stream.error", stream=stream.id, attempt=stream.attempts, cause=cause_of(error))
        else:
            log(DEBUG, f"stream.{status}", stream=stream.id, attempt=stream.attempts)
        for callback in tuple(self.on_finished):
            callback(stream)
        stream._ending = False
        stream._changed.notify()
        self.changed.notify()
        self._restart_if_asked(stream)

    def restart(self, stream: Stream) -> None:
        if stream._ending:
            stream._again = True
            return
        self._register(stream)
        self._stop(stream)
        stream._memo = {}
        stream._again = stream._restarted = True
        if self.recorder:
            self.recorder.leave(stream)
        stream.error, stream.attempts, stream.timings = None, 0, Timings()
        self.set_status(stream, Status.PENDING, Rewind(""))
        self._restart_if_asked(stream)

    def _restart_if_asked(self, stream: Stream) -> None:
        if not stream._again or stream._ending or not self.open:
            return
        if stream.status.finished:
            self.restart(stream)
        elif stream._run is None:
            stream._again = False
            self._line_up(stream)

    def close(self) -> None:
        """Stop every stream. No outer cancellation reaches them."""
        self.open = False
        if self._crowded:
            self._crowded.close()
        for stream in list(self.unfinished.values()):
            self.hand_over(stream)
        for run in self._runs:
            run.stop()

    def abort_unstored(self) -> None:
        """After `close`: end the streams whose endings a failed journal will never store."""
        for stream in list(self.unfinished.values()):
            if self.recorder:
                self.recorder.forget(stream)
            stream._recorded = stream._ending = False
            self.abort(stream)

    def crash(self, error: Exception) -> None:
        """Raise a callback's error out of the queue's block, from whichever task it happened in."""

        async def propagate() -> None:
            raise error

        self._tasks.start_soon(propagate)
