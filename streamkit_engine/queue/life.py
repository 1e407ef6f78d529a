"""The life of a stream in a queue. All of its transitions are in this file, in the table below.

    WAITING -> CLAIMING -> RUNNING -> STORING -> REPORTING -> ENDED
       ^                                                        |
       +---------------------- DRAINING <-----------------------+   restart(), from any phase

WAITING     It is in line for a slot.
CLAIMING    It has a slot and a task, and asks the journal what an earlier run left.
RUNNING     Its source runs. In this phase alone the journal takes its changes.
STORING     Its end is decided, and on the way to the journal. `status` does not show it yet.
REPORTING   Listeners and callbacks are hearing of its end.
ENDED       Its task may still be cleaning up, and holds the slot until it has.
DRAINING    It was restarted, and waits for the old task to clean up.

With no journal, CLAIMING and STORING are passed at once.

An end, once decided, stands: it is stored, and everyone hears of it. So a restart that comes in STORING or
REPORTING, as from a callback, is put off (the two _THEN_AGAIN phases), and an abort calls off only that
restart. An end that comes before RUNNING is not stored, since the stream has claimed nothing.

The user's callbacks run inside these transitions and may cause others. So the phase always changes first, and
what follows a callback looks at the phase again.
"""

from contextvars import Context
from enum import IntEnum, auto
from functools import partial
from logging import DEBUG, WARNING
from typing import Any

from ..adapters.failures import cause_of
from ..chunks import NO_USAGE, Chunk, Done, Error, Rewind
from ..errors import SourceError, TakenOver
from ..resume.loop import CallbackFailed
from ..resume.source import Source
from ..runtime.log import is_logged, log
from ..state import Status
from .journal import Claim, Entry
from .run import Run
from .scheduler import Scheduler
from .slots import Place
from .stream import Stream, Timings


class Phase(IntEnum):  # a plain Enum is slow to hash
    WAITING = auto()
    CLAIMING = auto()
    RUNNING = auto()
    STORING = auto()
    STORING_THEN_AGAIN = auto()
    REPORTING = auto()
    REPORTING_THEN_AGAIN = auto()
    ENDED = auto()
    DRAINING = auto()


WAITING, CLAIMING, RUNNING, STORING, STORING_THEN_AGAIN, REPORTING, REPORTING_THEN_AGAIN, ENDED, DRAINING = (
    Phase
)

# The events:
#   start        it has been given a slot
#   claimed      the journal has answered
#   end          it is done, has failed or is aborted
#   leave        it stops here, and stays unfinished in the journal
#   lose         the journal will take no more of it: another process owns it, or the journal has failed
#   stored       its end is in the journal
#   reported     everyone has heard of its end
#   restart      the user wants a new answer
#   cleaned_up   it has no task
# An event that a phase does not list changes nothing.
_UNCLAIMED = {"end": REPORTING, "leave": REPORTING, "lose": REPORTING, "restart": DRAINING}
TRANSITIONS: dict[Phase, dict[str, Phase]] = {
    WAITING: {**_UNCLAIMED, "start": CLAIMING},
    CLAIMING: {**_UNCLAIMED, "claimed": RUNNING},
    RUNNING: {"end": STORING, "leave": REPORTING, "lose": REPORTING, "restart": DRAINING},
    STORING: {"stored": REPORTING, "lose": REPORTING, "restart": STORING_THEN_AGAIN},
    STORING_THEN_AGAIN: {"stored": REPORTING_THEN_AGAIN, "end": STORING, "leave": STORING, "lose": REPORTING},
    REPORTING: {"reported": ENDED, "restart": REPORTING_THEN_AGAIN},
    REPORTING_THEN_AGAIN: {"reported": ENDED, "end": REPORTING, "leave": REPORTING},
    ENDED: {"restart": DRAINING},
    DRAINING: {**_UNCLAIMED, "cleaned_up": WAITING},
}


class QueuedStream(Stream):
    """A stream, with the methods that move it through its life."""

    def __init__(
        self,
        scheduler: Scheduler["QueuedStream"],
        id: str,
        source: Source,
        priority: float,
        request: Any,
        context: Context,
    ) -> None:
        super().__init__(id, source, context, scheduler.listeners)
        self._scheduler = scheduler
        self._priority = priority
        self._claim = Claim(id, request)
        self._phase = WAITING
        self._place: Place | None = None  # while it is in line
        self._run: Run | None = None  # while it has a task
        self._counted = self.usage  # the part that is in the statistics already, or was spent by another run
        scheduler.register(self)
        scheduler.tally.statuses[Status.PENDING] += 1

    def _move(self, event: str) -> bool:
        """Returns whether the phase lists the event."""
        before = self._phase
        after = TRANSITIONS[before].get(event)
        if after is None:
            return False
        self._phase = after
        if recorder := self._scheduler.recorder:
            take: Any = recorder.tick.add
            if after is RUNNING:
                self.listeners = (take, *self.listeners)  # first, as a later one may end the stream
            elif before is RUNNING:
                self.listeners = tuple(each for each in self.listeners if each != take)
                if after is not STORING:
                    recorder.leave(self)
        return True

    # From the line to the source.

    def line_up(self) -> None:
        self._place = self._scheduler.slots.join(self._start, self._priority)
        self._scheduler.fill()

    def _start(self) -> None:
        self._move("start")
        self._place, self._run = None, Run(self._scheduler, self, self._finish)
        self._scheduler.start(self, partial(self._work, self._run))

    async def _work(self, run: Run) -> None:
        scheduler = self._scheduler
        try:
            with run.scope:
                if scheduler.recorder and not run.stopped:
                    self._restore(run, await scheduler.recorder.claim(self._claim))
                elif not run.stopped:
                    self._move("claimed")
                if not run.stopped:
                    await self._run_source(run)
        except CallbackFailed as failed:
            raise failed.error from failed.error.__cause__
        finally:
            self._run = None
            scheduler.retire(self)
            run.release_slot()
            self._line_up_if_drained()

    def _restore(self, run: Run, saved: Entry | None) -> None:
        if run.stopped:
            return
        told = dict(self.memo)
        if saved:
            self.memo.update({**(saved.memo or {}), **told})
            self.attempts = run.attempts = saved.attempts
            run.push([chunk for chunk in saved.chunks if not isinstance(chunk, Done | Error)])
            self.state.text_deltas = saved.text_deltas
            self._counted = self.usage
            if saved.status is Status.DONE:
                run.finish(next(chunk for chunk in reversed(saved.chunks) if type(chunk) is Done))
        if not run.stopped:
            self._move("claimed")
            for key, value in told.items():
                self.tell(key, value)

    async def _run_source(self, run: Run) -> None:
        spending = self._scheduler.spending
        try:
            if spending and (spent := spending.job_error()):
                raise spent
            if is_logged(DEBUG):
                log(DEBUG, "stream.start", stream=self.id, attempt=self.attempts + 1)
            await self.source.run(run)
            if not run.stopped:
                raise SourceError("the source returned without finishing the stream")
        except CallbackFailed:
            raise
        except Exception as error:
            if not run.stopped:
                self.fail(error)

    def tell(self, key: str, value: Any) -> None:
        self.memo[key] = value
        if self._scheduler.recorder and self._phase is RUNNING:
            self._scheduler.recorder.remember(self, key, value)
        self.changed.notify()

    @property
    def waiting(self) -> bool:
        return self._run is not None and not self._run.has_slot

    # The ways to end.

    def _finish(self, done: Done) -> None:
        self._end("end", Status.DONE, [done], None)

    def fail(self, error: BaseException) -> None:
        self._end("end", Status.ERROR, [Error.of(error)], error)

    def abort(self) -> None:
        self._end("end", Status.ABORTED, [], None)

    def hand_over(self) -> None:
        """Abort here, but leave the stream unfinished in the journal."""
        self._end("leave", Status.ABORTED, [], None)

    def hand_over_gently(self) -> None:
        """As `hand_over`, once the tools that are running have stored their results."""
        if self._run and self._phase is RUNNING:
            self._run.after_acting(self.hand_over)
        else:
            self.hand_over()

    def taken_over(self) -> None:
        error = TakenOver(f"another process has taken over stream {self.id!r}")
        self._end("lose", Status.ERROR, [Error.of(error)], error)

    def abort_unstored(self) -> None:
        """The journal has failed, so an end that waits to be stored never will be."""
        self._end("lose", Status.ABORTED, [], None)

    def _end(self, event: str, status: Status, last: list[Chunk], error: BaseException | None) -> None:
        only_calls_off = self._phase in (STORING_THEN_AGAIN, REPORTING_THEN_AGAIN) and event != "lose"
        if not self._move(event) or only_calls_off:
            return
        recorder = self._scheduler.recorder
        if self._run and recorder and event != "end":
            self._run.left_to_others = True
        self._stop()
        if self._phase is REPORTING:
            self._report(status, last, error)
        elif recorder:
            recorder.end(self, status, last, partial(self._stored, status, last, error))
        else:
            self._stored(status, last, error)

    def _stop(self) -> None:
        if self._place:
            self._scheduler.slots.withdraw(self._place)
            self._place = None
        if self._run and not self._run.stopped:  # one that has finished is left to clean up
            self._run.stop()

    def _stored(self, status: Status, last: list[Chunk], error: BaseException | None) -> None:
        if self._move("stored"):
            self._report(status, last, error)

    def _report(self, status: Status, last: list[Chunk], error: BaseException | None) -> None:
        scheduler = self._scheduler
        self.error, self.timings.finished = error, scheduler.clock()
        del scheduler.unfinished[self.id]
        scheduler.publish(self, status, *last)
        scheduler.tally.finished(
            self, self.usage if self._counted is NO_USAGE else self.usage - self._counted
        )
        self._counted = self.usage
        if error:
            log(WARNING, "stream.error", stream=self.id, attempt=self.attempts, cause=cause_of(error))
        elif is_logged(DEBUG):
            log(DEBUG, f"stream.{status}", stream=self.id, attempt=self.attempts)
        for callback in tuple(scheduler.on_finished):
            callback(self)
        again = self._phase is REPORTING_THEN_AGAIN and scheduler.open
        self._move("reported")
        self.changed.notify()
        scheduler.changed.notify()
        if again:
            self.restart()

    def stop_cleaning_up(self) -> None:
        if self._run:
            self._run.stop()

    # Again.

    def restart(self) -> None:
        if TRANSITIONS[self._phase].get("restart") is not DRAINING:
            self._move("restart")
            return
        self._scheduler.register(self)
        self._move("restart")
        self._stop()
        self.stop_cleaning_up()
        self._claim = Claim(self.id, self._claim.request, fresh=True)
        self.memo, self.error, self.attempts, self.timings = {}, None, 0, Timings()
        self._scheduler.publish(self, Status.PENDING, Rewind(""))
        self._line_up_if_drained()

    def _line_up_if_drained(self) -> None:
        if self._run is None and self._scheduler.open and self._move("cleaned_up"):
            self.line_up()
