"""What the streams of one queue share: the slots, the tasks, the journal, and those who listen.

It decides nothing about any one stream. That is in life.py.

- `unfinished` holds a stream from when it is added until its end is reported; an id is in it once.
- A slot is taken from when a stream leaves the line until its task has cleaned up, which may be after its end
  was reported. A stream that waits for a person gives its slot back meanwhile.
- Tasks start in the order in which they got their slots.
"""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic

from anyio.abc import TaskGroup
from anyio.lowlevel import cancel_shielded_checkpoint

from ..chunks import Chunk
from ..runtime.collector import fewer_collections
from ..runtime.slices import TimeSlices
from ..runtime.tasks import Signal, loop_clock
from ..state import Status
from .budget import Spending
from .recorder import Recorder
from .slots import Slots
from .statistics import Tally
from .stream import Listener, S

_CROWD = 250  # streams; from about here, one tick's objects set off a collection


class Scheduler(Generic[S]):
    def __init__(self, tasks: TaskGroup, slots: Slots, tally: Tally, recorder: Recorder[S] | None) -> None:
        self.slots = slots
        self.tally = tally
        self.recorder = recorder
        self.clock = loop_clock()
        self.slices = TimeSlices()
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
        self._starting: deque[S] = deque()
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

    def spawn(self, stream: S, task: Callable[..., Any], *args: Any) -> None:
        """Start the stream's task. It must begin with `in_turn`, and end with `retire`."""
        self.working.add(stream)
        self._starting.append(stream)
        if len(self.working) > _CROWD and not self._crowded:
            self._crowded = ExitStack()
            self._crowded.enter_context(fewer_collections())
        # The task is spawned by whichever stream freed the slot, but belongs to whoever enqueued it.
        stream.context.copy().run(self._tasks.start_soon, task, *args)

    async def in_turn(self, stream: S) -> None:
        while self._starting[0] is not stream:  # trio starts tasks in no fixed order
            await cancel_shielded_checkpoint()
        self._starting.popleft()

    def retire(self, stream: S) -> None:
        self.working.discard(stream)
        if self._crowded and len(self.working) < _CROWD // 2:
            self._crowded.close()
            self._crowded = None

    def publish(self, stream: S, status: Status, *chunks: Chunk) -> None:
        """Change the stream's status, and tell its listeners."""
        self.tally.statuses[stream.status] -= 1
        self.tally.statuses[status] += 1
        stream.status = status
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
