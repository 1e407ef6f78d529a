"""The handle to one stream, and the ways to read it."""

from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any, Self

import msgspec

from ..chunks import Approval, Chunk, Error, Usage
from ..errors import Aborted
from ..messages import Message, ToolCall
from ..source import Source
from ..state import StreamState
from ..status import Status
from ..tasks import Signal
from .approval import approval_key, decision

if TYPE_CHECKING:
    from .run import Run
    from .scheduler import Scheduler
    from .slots import Place

Listener = Callable[["Stream", list[Chunk]], None]


class Update(msgspec.Struct, frozen=True, gc=False):
    """What one stream gained during a tick, with adjacent text joined."""

    id: str
    chunks: list[Chunk]
    status: Status


class Result(msgspec.Struct, frozen=True):
    """A whole answer."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    usage: Usage
    finish_reason: str | None
    attempts: int
    model: str | None
    """The `preset:name` that wrote it."""
    refusal: str | None
    stitched: bool
    summary: str | None
    message: Message
    """The turn to send back in the next request."""
    output: Any = None
    """The validated object, for an agent with an `output_type`."""


class Timings(msgspec.Struct, gc=False):
    """Moments on the event loop's clock."""

    started: float | None = None
    """When the first attempt began."""
    first_chunk: float | None = None
    finished: float | None = None


class Stream:
    """One answer on its way. Partial text survives an error and an abort."""

    def __init__(
        self,
        scheduler: "Scheduler",
        id: str,
        source: Source,
        priority: float,
        request: Any,
        context: Context,
    ) -> None:
        self.id = id
        self.status = Status.PENDING
        self.attempts = 0
        self.error: BaseException | None = None
        self.state = StreamState()
        """The reducer's whole view: attachments, sources, and calls that the provider ran."""
        self.timings = Timings()
        self.source = source
        # The rest belongs to the scheduler.
        self._scheduler = scheduler
        self._priority = priority
        self._request = request
        self._context = context
        self._listeners: tuple[Listener, ...] = scheduler.listeners
        self._changed = Signal()
        self._memo: dict[str, Any] = {}
        self._place: Place | None = None
        self._run: Run | None = None
        self._ending = False  # its end is on the way to the journal
        self._again = False  # restart once the old run has cleaned up
        self._restarted = False
        self._recorded = False  # the journal takes its changes
        self._counted = self.state.usage  # the part that is in the statistics already

    def __repr__(self) -> str:
        return f"<Stream {self.id!r} {self.status}>"

    @property
    def text(self) -> str:
        return self.state.text

    @property
    def reasoning(self) -> str:
        return self.state.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that are ours to run. Those that the provider runs are in `state.tool_calls`."""
        return [call for call in self.state.tool_calls if not call.server]

    @property
    def usage(self) -> Usage:
        return self.state.usage

    @property
    def finish_reason(self) -> str | None:
        return self.state.done.finish_reason if self.state.done else None

    def abort(self) -> None:
        """Stop the stream and close its connection. It does nothing to a finished stream."""
        self._scheduler.abort(self)

    def restart(self) -> None:
        """Drop the answer, finished or not, and ask again. Consumers get a `Rewind`."""
        self._scheduler.restart(self)

    def tell(self, key: str, value: Any) -> None:
        """Give JSON data to a source that waits for `key`, or will."""
        self._scheduler.remember(self, key, value)

    @property
    def waiting(self) -> bool:
        """It has given up its slot to wait for a `tell`."""
        return self._run is not None and not self._run.has_slot

    @property
    def approvals(self) -> list[Approval]:
        """Those that wait for `approve` or `deny`."""
        asked = () if self.status.finished else self.state.attachments
        return [each for each in asked if type(each) is Approval and approval_key(each.id) not in self._memo]

    def approve(self, approval: Approval | str) -> None:
        """Say yes to an `Approval`, given as itself or by its id. The first answer stands."""
        self._decide(approval, decision(True))

    def deny(self, approval: Approval | str, reason: str | None = None) -> None:
        self._decide(approval, decision(False, reason))

    def _decide(self, approval: Approval | str, answer: Any) -> None:
        id = approval if isinstance(approval, str) else approval.id
        if not any(type(each) is Approval and each.id == id for each in self.state.attachments):
            raise ValueError(f"stream {self.id!r} has not asked for the approval {id!r}")
        if approval_key(id) not in self._memo:
            self.tell(approval_key(id), answer)

    async def wait(self) -> Self:
        """Wait until the stream has finished, in whatever way."""
        while not self.status.finished:
            await self._changed.wait()
        return self

    def result(self) -> Result:
        """The whole answer. Raises the stream's own error if there is none."""
        if self.error is not None:
            raise self.error
        if self.status is Status.ABORTED:
            raise Aborted(f"stream {self.id!r} was aborted")
        if (done := self.state.done) is None:
            raise RuntimeError(f"stream {self.id!r} is still {self.status}; `await stream.wait()` first")
        message = self.source.message(self.state)
        return Result(
            "" if done.refusal and not self.text else message.text,
            message.reasoning,
            self.tool_calls,
            self.usage,
            done.finish_reason,
            self.attempts,
            done.model,
            done.refusal,
            done.stitched,
            done.summary,
            message,
            self.source.output(done),
        )

    def __aiter__(self) -> "_Reader":
        """The chunks so far, joined, then each as it comes. Raises the stream's error; an abort ends it."""
        return _Reader(self)


class _Reader:
    """Not a generator, so `break` leaves nothing for the event loop to finalize."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._chunks = chunks = deque(stream.state.replay())

        def listen(stream: Stream, more: list[Chunk]) -> None:
            chunks.extend(more)
            stream._changed.notify()

        self._listen = listen
        # Ahead of those that may end or restart the stream, or it would hear that before the chunks.
        stream._listeners = (listen, *stream._listeners)

    def __del__(self) -> None:
        self._stream._listeners = tuple(each for each in self._stream._listeners if each is not self._listen)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        stream = self._stream
        while True:
            if self._chunks:
                chunk = self._chunks.popleft()
                if type(chunk) is not Error:
                    return chunk
            elif not stream.status.finished:
                await stream._changed.wait()
            elif stream.error is not None:
                raise stream.error
            else:
                raise StopAsyncIteration
