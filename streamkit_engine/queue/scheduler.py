"""What the streams of one queue share: the slots, the tasks, the journal, and those who listen.

It decides nothing about any one stream. That is in life.py.

- `unfinished` holds a stream from when it is added until its end is reported; an id is in it once.
- A slot is taken from when a stream leaves the line until its task has cleaned up, which may be after its end
  was reported. A stream that waits for a person gives its slot back meanwhile.
- Streams start in the order in which they got their slots, each in a copy of its own context variables.
- A task that has finished one stream takes the next, since starting a task costs as much as ten tokens.
"""

from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from typing import Any, Generic

from anyio.abc import TaskGroup
from anyio.lowlevel import cancel_shielded_checkpoint

from ..chunks import Chunk
from ..runtime.collector import fewer_collections
from ..runtime.slices import TimeSlices
from ..runtime.tasks import Signal, loop_clock, run_in_context
from ..runtime.watchdog import Watchdog
from ..state import Status
from .budget import Spending
from .recorder import Recorder
from .slots import Slots
from .statistics import Tally
from .stream import Listener, S

_CROWD = 64  # streams; beyond this, collections take a tenth of the CPU, and in time they pause every stream


class Scheduler(Generic[S]):
    def __init__(self, tasks: TaskGroup, slots: Slots, tally: Tally, recorder: Recorder[S] | None) -> None:
        self.slots = slots
        self.tally = tally
        self.recorder = recorder
        self.clock = loop_clock()
        self.slices = TimeSlices()
        self.watchdog = Watchdog()
        self.spending: Spending | None = None
        self.listeners: tuple[Listener, ...] = ()
        self.on_first_chunk: Callable[[], None] | None = None
        self.on_finished: list[Callable[[S], None]] = []
        self.unfinished: dict[str, S] = {}
        self.working: set[S] = set()
        """The streams that have a task."""
        self.changed = Signal()
        """A stream has left the line, finished or cleaned up."""
        self.open = True
        self.patient = False
        self._tasks = tasks
        self._starting: deque[tuple[S, Callable[[], Coroutine[Any, Any, None]]]] = deque()
        self._takers = 0  # tasks that are about to look in `_starting`
        self._crowded: ExitStack | None = None

    @property
    def idle(self) -> bool:
        return not (self.unfinished or self.working)

    def register(self, stream: S) -> None:
        if not self.open:
            raise RuntimeError("the queue's `async with` block has ended")
        if self.unfinished.setdefault(stream.id, stream) is not stream:
            raise ValueError(f"a stream with the id {stream.id!r} is already in the queue")

    def fill(self) -> None:
        """Give the free slots to those who wait."""
        if self.open:
            self.slots.fill()
            self.slices.streams = self.slots.taken
        self.changed.notify()

    def start(self, stream: S, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Have a task run the stream's `work`, which must call `retire` as it ends."""
        self.working.add(stream)
        self._starting.append((stream, work))
        if len(self.working) > _CROWD and not self._crowded:
            self._crowded = ExitStack()
            self._crowded.enter_context(fewer_collections())
        if len(self._starting) > self._takers:
            self._takers += 1
            self._tasks.start_soon(self._take_streams)

    async def _take_streams(self) -> None:
        try:
            while self._starting:
                stream, work = self._starting.popleft()
                self._takers -= 1
                waited = await run_in_context(stream.context.copy(), work())
                del stream, work
                if not waited and self._starting:
                    await cancel_shielded_checkpoint()
        finally:
            self._takers -= 1
            if len(self._starting) > self._takers:  # this task is leaving with an error
                self._takers += 1
                self._tasks.start_soon(self._take_streams)

    def retire(self, stream: S) -> None:
        self._takers += 1
        self.working.discard(stream)
        if self._crowded and len(self.working) < _CROWD // 2:
            self._crowded.close()
            self._crowded = None

    def publish(self, stream: S, status: Status, *chunks: Chunk) -> None:
        """Change the stream's status, and tell its listeners."""
        self.tally.statuses[stream.status] -= 1
        self.tally.statuses[status] += 1
        stream.status = status
        if chunks:
            stream.state.apply(chunks)
        for listener in stream.listeners:
            listener(stream, list(chunks))

    def first_chunk(self, stream: S) -> None:
        if (started := stream.timings.started) is not None:
            stream.timings.first_chunk = now = self.clock()
            self.tally.first_token(now - started)
        if self.on_first_chunk:
            self.on_first_chunk()

    def crash(self, error: Exception) -> None:
        """Raise a callback's error out of the queue's block, from whichever task it happened in."""

        async def propagate() -> None:
            raise error

        self._tasks.start_soon(propagate)
