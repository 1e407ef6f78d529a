"""The sinks that a model's source writes to when it is only a part of a stream.

- To its source, such a sink is a whole stream. Its `finish` ends the step, and never the stream.
- Attempts and their ledger are the stream's, and are numbered through all steps.
- A `Rewind` from the source reaches back only to the start of its step.
- A call whose id an earlier step has used gets a suffix in the stream. The provider is sent its own id.
"""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from ..chunks import (
    Chunk,
    Done,
    Logprobs,
    Reasoning,
    Rewind,
    Text,
    ToolCallDelta,
    ToolCallReady,
    ToolCallStart,
    ToolProgress,
    ToolResult,
    Usage,
)
from ..resume.ledger import AttemptRecord
from ..resume.memo import Key
from ..resume.source import Sink
from ..state import StreamState
from .steps import Start, Step, start_key, store_step

T = TypeVar("T")


class _PartSink(Sink):
    """Whatever a model's source may ask of a `Sink` must be passed on here."""

    __slots__ = ("_ended", "_parent")

    def __init__(self, parent: Sink, state: StreamState) -> None:
        self._parent, self._ended = parent, False
        super().__init__(parent.id, state, parent.slices)
        self.attempts, self.patient = parent.attempts, parent.patient

    @property
    def stopped(self) -> bool:
        return self._ended or self._parent.stopped

    @stopped.setter
    def stopped(self, value: bool) -> None:
        """It follows from the step and the stream."""

    def begin_attempt(self) -> None:
        self.attempts += 1
        self._parent.begin_attempt()

    def retrying(self, error: BaseException) -> None:
        self._parent.retrying(error)

    def record(self, attempt: AttemptRecord) -> None:
        self._parent.record(attempt)

    async def persist(self) -> None:
        await self._parent.persist()

    @property
    def is_alone(self) -> bool:
        return self._parent.is_alone

    @property
    def handed_over(self) -> bool:
        return self._parent.handed_over


class ReplySink(_PartSink):
    """For a first reply that is likely to be the only one. It is the stream itself, but for its `finish`."""

    __slots__ = ("_on_done",)

    def __init__(self, parent: Sink, on_done: Callable[[Done], None]) -> None:
        super().__init__(parent, parent.state)
        self.memo, self._on_done = parent.memo, on_done

    def push(self, chunks: list[Chunk]) -> None:
        if not self._ended:
            self._parent.push(chunks)

    def remember(self, key: Key[T], value: T | None) -> None:
        self._parent.remember(key, value)

    def finish(self, done: Done) -> None:
        if not self.stopped:
            self._ended = True
            self._on_done(done)


class StepSink(_PartSink):
    """To the step's source it is a whole stream; to the run's sink, only the part after the earlier steps."""

    __slots__ = ("_base", "_gap", "_gap_due", "_ids", "_number", "_taken", "step")

    def __init__(self, parent: Sink, number: int, *, after_pause: bool) -> None:
        super().__init__(parent, StreamState())
        self._number = number
        self.step: Step | None = None
        self._ids: dict[str, str] = {}
        now = parent.state.mark()
        if start := start_key(number).get(parent.memo):
            self._base = start.rewind(now)
            self._gap: str = start.gap
            self._carry_on(start.deltas)
        else:
            self._base = now
            self._gap = "\n\n" if now.text and not after_pause else ""
            sizes = len(now.text), len(now.reasoning), len(now.tool_calls), now.attachments
            parent.remember(start_key(number), Start(*sizes, parent.state.text_deltas, self._gap))
        self._taken = frozenset(self._base.tool_calls)
        self._gap_due = bool(self._gap) and now.text == self._base.text

    def _carry_on(self, earlier_deltas: int) -> None:
        """Start with what this step had produced when the last process stopped."""
        whole, base, prefix = self._parent.state, self._base, f"own:{self._number}:"
        memo = self._parent.memo
        self.memo = {key.removeprefix(prefix): memo[key] for key in memo if key.startswith(prefix)}
        finished = whole.finished_reasoning[len(base.reasoning) :]
        thoughts_and_text: list[Text | Reasoning] = [
            Reasoning(finished),
            Text(whole.text[len(base.text) :].removeprefix(self._gap)),
            Reasoning(whole.reasoning[len(base.reasoning) + len(finished) :]),
        ]
        self.state.apply(chunk for chunk in thoughts_and_text if chunk.delta)
        for call in whole.tool_calls[len(base.tool_calls) :]:
            self._ids[call.id] = call.id
            self.state.apply([ToolCallStart(call.id, call.name, call.server)])
        self.state.apply(whole.attachments[base.attachments :])
        self.state.text_deltas = max(whole.text_deltas - earlier_deltas, self.state.text_deltas)

    def push(self, chunks: list[Chunk]) -> None:
        if self._ended:
            return
        for chunk in chunks:
            if (type(chunk) is not Text or self._gap_due) and type(chunk) not in (Reasoning, Logprobs, Usage):
                self._parent.push([placed for chunk in chunks for placed in self._place(chunk)])
                return
        self.state.apply(chunks)
        self._parent.push(chunks)

    def _place(self, chunk: Chunk) -> list[Chunk]:
        """Apply a chunk to the step, and return it as the whole stream must have it."""
        if isinstance(chunk, ToolResult | ToolProgress) and chunk.id not in self._ids:
            return [chunk]  # of a provider-run call that a pause has split
        self.state.apply([chunk])
        match chunk:
            case Text() if self._gap_due:
                self._gap_due = False
                return [Text(self._gap + chunk.delta)]
            case Rewind(text):
                self._gap_due = bool(self._gap) and not text
                calls = tuple(map(self._stream_id, chunk.tool_calls))
                return [replace(chunk, text=text and self._gap + text, tool_calls=calls).after(self._base)]
            case ToolCallStart() | ToolCallDelta() | ToolCallReady() | ToolProgress() | ToolResult():
                id = self._stream_id(chunk.id)
                return [chunk if id == chunk.id else replace(chunk, id=id)]
        return [chunk]

    def _stream_id(self, id: str) -> str:
        """Ids must differ within a stream, even if the provider reuses them from step to step."""
        return self._ids.setdefault(id, f"{id}-step{self._number}" if id in self._taken else id)

    def finish(self, done: Done) -> None:
        if not self.stopped:
            self._ended = True
            self.step = Step.of(self.state, done, self._ids)
            store_step(self._parent, self._number, self.step)

    def remember(self, key: Key[T], value: T | None) -> None:
        super().remember(key, value)
        self._parent.remember(Key(f"own:{self._number}:{key.name}", key.type), value)
