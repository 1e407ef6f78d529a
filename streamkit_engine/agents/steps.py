"""One model step of an agent run: the sink that it writes to, and what the memo keeps of it.

The memo of a run holds, for step N:

    start:N   the sizes of the stream when the step began
    own:N:K   the key K of the step's own source
    step:N    the finished `Step`
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from ..chunks import (
    Chunk,
    Done,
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
from ..messages import Message, ToolCall
from ..resume.ledger import AttemptRecord
from ..resume.memo import Key
from ..resume.source import Sink
from ..runtime.json import snapshot
from ..state import StreamState
from . import outcomes

T = TypeVar("T")

_REPEATED = (
    "This call repeats an earlier one, id and all, so it was not run again. This is the earlier outcome"
)


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    message: Message
    """Its calls have the provider's ids."""
    ids: list[str]
    """The ids of those calls in the stream."""
    done: Done
    correction: str | None = None
    """What the model was told because its output was invalid."""

    @property
    def paused(self) -> bool:
        return self.done.finish_reason == "pause"

    def messages(self, memo: Mapping[str, Any]) -> list[Message]:
        """The step and what answered it, as the model is to see them."""
        messages = [self.message]
        if calls := self.message.tool_calls:
            results = [_result(memo, call, id) for call, id in zip(calls, self.ids, strict=True)]
            messages.append(Message("tool", tool_results=results))
        if self.correction:
            messages.append(Message("user", self.correction))
        return messages


def _result(memo: Mapping[str, Any], call: ToolCall, id: str) -> ToolResult:
    key = outcomes.key_of(call)
    stored = outcomes.stored_result(memo, key)
    if stored is None:
        return ToolResult(call.id, error=outcomes.interruption(memo, key))
    if stored.id == id:
        return replace(stored, id=call.id)
    if stored.error is not None:
        return ToolResult(call.id, error=f"{_REPEATED}: {stored.error}")
    return ToolResult(call.id, {"note": f"{_REPEATED}.", "result": stored.result})


class _Start(msgspec.Struct, frozen=True):
    text: int
    reasoning: int
    calls: int
    attachments: int
    deltas: int
    gap: str
    """What comes between the earlier text and this step's."""


def _start_key(number: int) -> Key[_Start]:
    return Key(f"start:{number}", _Start)


def stored_step(memo: Mapping[str, Any], number: int) -> Step | None:
    return Key(f"step:{number}", Step).get(memo)


def store_step(sink: Sink, number: int, step: Step) -> None:
    sink.remember(Key(f"step:{number}", Step), snapshot(step))  # its calls go on changing


def transcript(sink: Sink) -> list[Message]:
    """The messages of a run so far. Of an unfinished step there is only the text."""
    messages: list[Message] = []
    number = 1
    while step := stored_step(sink.memo, number):
        messages += step.messages(sink.memo)
        number += 1
        if step.paused and not stored_step(sink.memo, number):
            # Its own words end in a provider-run call that now will never have a result.
            messages[-1] = replace(messages[-1], native=None)
    if start := _start_key(number).get(sink.memo):
        text = sink.state.text[start.text :].removeprefix(start.gap)
        messages += [Message("assistant", text)] if text else []
    return messages


class StepSink(Sink):
    """To the step's source it is a whole stream; to the run's sink, only the part after the earlier steps."""

    __slots__ = ("_base", "_gap", "_gap_due", "_ids", "_number", "_parent", "_taken", "step")

    def __init__(self, parent: Sink, number: int, *, after_pause: bool) -> None:
        self._parent, self._number = parent, number
        self.step: Step | None = None
        super().__init__(parent.id, StreamState(), parent.slices)
        self.attempts, self.patient = parent.attempts, parent.patient
        self._ids: dict[str, str] = {}
        now = parent.state.mark()
        if start := _start_key(number).get(parent.memo):
            self._base = Rewind(
                now.text[: start.text],
                now.reasoning[: start.reasoning],
                now.tool_calls[: start.calls],
                start.attachments,
            )
            self._gap: str = start.gap
            self._carry_on(start.deltas)
        else:
            self._base = now
            self._gap = "\n\n" if now.text and not after_pause else ""
            sizes = len(now.text), len(now.reasoning), len(now.tool_calls), now.attachments
            parent.remember(_start_key(number), _Start(*sizes, parent.state.text_deltas, self._gap))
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

    @property
    def stopped(self) -> bool:
        return self.step is not None or self._parent.stopped

    @stopped.setter
    def stopped(self, value: bool) -> None:
        """It follows from the step and the run."""

    def push(self, chunks: list[Chunk]) -> None:
        if self.step is not None:
            return
        for chunk in chunks:
            if (type(chunk) is not Text or self._gap_due) and type(chunk) not in (Reasoning, Usage):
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
            self.state.apply([done])
            message = self.state.message()
            ids = [self._ids[call.id] for call in message.tool_calls]
            self.step = Step(message, ids, replace(done, native=None))
            store_step(self._parent, self._number, self.step)

    def begin_attempt(self) -> None:
        self.attempts += 1
        self._parent.begin_attempt()

    def retrying(self, error: BaseException) -> None:
        self._parent.retrying(error)

    def remember(self, key: Key[T], value: T | None) -> None:
        super().remember(key, value)
        self._parent.remember(Key(f"own:{self._number}:{key.name}", key.type), value)

    def record(self, attempt: AttemptRecord) -> None:
        self._parent.record(attempt)

    async def persist(self) -> None:
        await self._parent.persist()

    @property
    def handed_over(self) -> bool:
        return self._parent.handed_over
