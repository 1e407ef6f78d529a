"""What a source is, and what it writes to.

The core is push: a source hands batches of chunks to its sink by plain calls, from whichever task
has them, and its own task wakes only to start, retry or finish.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar

from ..chunks import Chunk, Done
from ..errors import SourceError
from ..messages import Message
from ..runtime.slices import TimeSlices
from ..runtime.watchdog import Watchdog
from ..state import StreamState
from .ledger import AttemptRecord, record_key
from .memo import Key, Memo

T = TypeVar("T")

Factory = Callable[[], AsyncIterable[Chunk] | Awaitable[AsyncIterable[Chunk]]]


class Sink:
    """A stream as its source sees it. This base only collects; a `StreamQueue` also delivers and stores."""

    __slots__ = ("attempts", "id", "memo", "patient", "slices", "state", "stopped", "watchdog")

    def __init__(self, id: str, state: StreamState, slices: TimeSlices) -> None:
        self.id = id
        self.state = state
        """All that was pushed so far. After a crash it starts with what the journal held."""
        self.slices = slices
        self.attempts = 0
        self.memo: Memo = {}
        """What was remembered, in this run or the one that it carries on."""
        self.watchdog: Watchdog | None = None
        """Keeps its attempts' time limits. Without one, each has a timer of its own."""
        self.patient = False
        """While the endpoint is at fault the stream waits, for however long, and does not fail."""
        self.stopped = False
        """Nothing more is wanted."""

    def push(self, chunks: list[Chunk]) -> None:
        """Add chunks other than `Done` and `Error`. It never raises."""
        self.state.apply(chunks)

    def finish(self, done: Done) -> None:
        """End the stream well. The source may still clean up."""
        self.state.apply([done])

    def begin_attempt(self) -> None:
        self.attempts += 1
        self.under_way()

    def under_way(self) -> None:
        """An attempt has begun, or the last one of an earlier run goes on."""

    def retrying(self, error: BaseException) -> None:
        """An attempt has failed and another will follow."""

    def remember(self, key: Key[T], value: T | None) -> None:
        """Keep a note. A journal stores it together with the chunks pushed so far."""
        self.memo[key.name] = value

    def record(self, attempt: AttemptRecord) -> None:
        """Keep an entry of the ledger."""
        self.remember(record_key(attempt.number), attempt)

    async def persist(self) -> None:
        """Return once all that was pushed and remembered is in the journal, if there is one."""

    def acting(self) -> AbstractAsyncContextManager[None]:
        """A block in which the source acts on the world and stores what came of it.

        A graceful stop waits for one that has begun, and lets no other begin.
        """
        return nullcontext()

    async def receive(self, key: Key[Any]) -> None:
        """Wait, without holding a slot, until `Stream.tell` has given `key` a value."""
        raise SourceError("only a stream in a StreamQueue or open_stream can wait for an answer")

    @property
    def is_alone(self) -> bool:
        """It is known that no other stream's fate hangs on this one's."""
        return False

    @property
    def handed_over(self) -> bool:
        """The stream was stopped so that another process can carry it on from the journal."""
        return False


class Source(ABC):
    """Something that a queue can run, any number of times.

    Get one from `Client.source`, `Agent.source` or `resumable`, and give it to `StreamQueue.enqueue` or
    `open_stream`. Making it sends nothing.
    """

    model: str | None = None
    """The `preset:name` that it asks first."""

    @property
    def request(self) -> Any:
        """What is asked, as JSON data with no key in it. A journal reuses a result only while it is equal."""
        return None

    def message(self, state: StreamState) -> Message:
        """`Result.message` for a finished stream of this source."""
        return state.message()

    def output(self, done: Done) -> Any:
        """`Result.output`. It is made from `done` alone, which may come from a journal."""
        return done.output

    @abstractmethod
    async def run(self, sink: Sink) -> None:
        """Push chunks and then call `sink.finish`, or raise."""
