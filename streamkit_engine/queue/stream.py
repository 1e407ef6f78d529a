"""The handle to one stream, and the ways to read it."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any, Self, TypeVar

import msgspec

from ..chunks import Approval, Chunk, Error, Logprob, Usage
from ..errors import Aborted
from ..messages import Message, ToolCall
from ..resume.ledger import AttemptRecord, history
from ..resume.memo import Memo
from ..resume.source import Source
from ..runtime.tasks import Signal
from ..state import Status, StreamState
from .approval import approval_key, decision

S = TypeVar("S", bound="Stream")
Listener = Callable[["Stream", list[Chunk]], None]


class Update(msgspec.Struct, frozen=True, gc=False):
    """What one stream gained during a tick, with adjacent text joined."""

    id: str
    chunks: list[Chunk]
    status: Status


class Result(msgspec.Struct, frozen=True):
    """A whole answer, from `Stream.result()`."""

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
    history: list[AttemptRecord] = []
    """Each attempt: its endpoint, model, times, tokens and outcome."""
    logprobs: list[Logprob] | None = None
    """The tokens of `text`, each with `token`, `logprob` and `top_logprobs`, if the provider sent them."""


class Timings(msgspec.Struct, gc=False):
    """Moments on the event loop's clock."""

    started: float | None = None
    """When the first attempt began."""
    first_chunk: float | None = None
    finished: float | None = None


class Stream(ABC):
    """One answer on its way, as `StreamQueue.enqueue` and `open_stream` give it.

    Iterate over it for chunks, or `await wait()` and then call `result()`. Its partial text survives an error
    and an abort.
    """

    def __init__(self, id: str, source: Source, context: Context, listeners: tuple[Listener, ...]) -> None:
        self.id = id
        self.status = Status.PENDING
        self.attempts = 0
        """How many requests have been made for it."""
        self.error: BaseException | None = None
        """Why it failed, if its status is `error`."""
        self.state = StreamState()
        """The reducer's whole view: attachments, sources, and calls that the provider ran."""
        self.timings = Timings()
        self.source = source
        self.context = context
        """The context variables of whoever enqueued it."""
        self.listeners = listeners
        self.memo: Memo = {}
        self.changed = Signal()

    def __repr__(self) -> str:
        return f"<Stream {self.id!r} {self.status}>"

    @property
    def text(self) -> str:
        """The answer so far."""
        return self.state.text

    @property
    def reasoning(self) -> str:
        """The model's thinking so far."""
        return self.state.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that are ours to run. Those that the provider runs are in `state.tool_calls`."""
        return [call for call in self.state.tool_calls if not call.server]

    @property
    def usage(self) -> Usage:
        """The tokens spent so far, over all attempts."""
        return self.state.usage

    @property
    def finish_reason(self) -> str | None:
        """Why the model stopped, such as `stop` or `length`. None until the stream is done."""
        return self.state.done.finish_reason if self.state.done else None

    @property
    def history(self) -> list[AttemptRecord]:
        """Its attempts that have ended: for each, the endpoint, model, times, tokens and outcome."""
        return history(self.memo, self.attempts)

    @abstractmethod
    def abort(self) -> None:
        """Stop the stream and close its connection. It does nothing to a finished stream."""

    @abstractmethod
    def restart(self) -> None:
        """Drop the answer, finished or not, and ask again. Consumers get a `Rewind`."""

    @abstractmethod
    def tell(self, key: str, value: Any) -> None:
        """Give JSON data to a source that waits for `key`, or will."""

    @property
    @abstractmethod
    def waiting(self) -> bool:
        """It has given up its slot to wait for an approval, or for another `tell`."""

    @property
    def approvals(self) -> list[Approval]:
        """Those that wait for `approve` or `deny`."""
        asked = () if self.status.finished else self.state.attachments
        return [
            each for each in asked if type(each) is Approval and approval_key(each.id).name not in self.memo
        ]

    def approve(self, approval: Approval | str) -> None:
        """Say yes to an `Approval`, given as itself or by its id. The first answer stands."""
        self._decide(approval, decision(True))

    def deny(self, approval: Approval | str, reason: str | None = None) -> None:
        """Say no to an `Approval`. The model is told the `reason`. The first answer stands."""
        self._decide(approval, decision(False, reason))

    def _decide(self, approval: Approval | str, answer: Any) -> None:
        id = approval if isinstance(approval, str) else approval.id
        if not any(type(each) is Approval and each.id == id for each in self.state.attachments):
            raise ValueError(f"stream {self.id!r} has not asked for the approval {id!r}")
        if (key := approval_key(id).name) not in self.memo:
            self.tell(key, answer)

    async def wait(self) -> Self:
        """Wait until the stream has finished, in whatever way."""
        while not self.status.finished:
            await self.changed.wait()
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
            self.history,
            self.state.logprobs,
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
            stream.changed.notify()

        self._listen = listen
        # Ahead of those that may end or restart the stream, or it would hear that before the chunks.
        stream.listeners = (listen, *stream.listeners)

    def __del__(self) -> None:
        self._stream.listeners = tuple(each for each in self._stream.listeners if each is not self._listen)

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
                await stream.changed.wait()
            elif stream.error is not None:
                raise stream.error
            else:
                raise StopAsyncIteration
