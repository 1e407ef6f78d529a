"""The steps of a run, and what its memo keeps of them. A step is one reply of the model.

The memo is a stored format. A run's holds:

    agent       its version, and a random name for the run                        run.py
    start:N     the sizes of the stream when step N began
    own:N:K     the key K of that step's own source, such as a resume cursor      step_sink.py
    step:N      the finished `Step`
    call:D      a call's intent to run, and then its result                       outcomes.py
    approval:I  a person's answer                                                 queue/approval.py

Rules:

- Steps are numbered from 1 with no gap. A step is stored before any of its tools runs.
- A stored step is never asked for again. It changes only once more: when its answer is rejected.
- The stream is its steps end to end, so a step's part of it is all that lies beyond `start:N`.
- A rejected answer stays in the stream until the next step is about to begin, and is then taken back.
- A call is known by its id in the stream, which no other call of the run has. So a call in a later step
  is a new call, even if the provider gives it the same id, name and arguments.
"""

from collections.abc import Mapping
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from ..chunks import Chunk, Done, Logprobs, Rewind, ToolResult
from ..messages import Message
from ..resume.memo import Key
from ..resume.source import Sink
from ..runtime.json import snapshot
from ..state import StreamState
from . import outcomes
from .outcomes import Call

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
    """What the model was told because its answer was invalid."""
    void: bool = False
    """The stream failed on this answer. If it is run again, the model is asked as if it had not replied."""
    version: int = 1
    """In version 1 a call was known by the provider's id, so a later step could repeat it."""

    @classmethod
    def of(cls, state: StreamState, done: Done, stream_ids: Mapping[str, str]) -> Self:
        """The reply that `state` holds. `stream_ids` has the ids that are not the provider's own."""
        message = replace(state.message(), text=state.text or done.refusal or "", native=done.native)
        ids = [stream_ids.get(call.id, call.id) for call in message.tool_calls]
        return cls(message, ids, replace(done, native=None), version=2)

    @property
    def paused(self) -> bool:
        return self.done.finish_reason == "pause"

    @property
    def rejected(self) -> bool:
        return self.void or self.correction is not None

    @property
    def calls(self) -> list[Call]:
        return [
            Call(asked, id, outcomes.key_of(asked, id if self.version > 1 else asked.id))
            for asked, id in zip(self.message.tool_calls, self.ids, strict=True)
        ]

    def messages(self, memo: Mapping[str, Any]) -> list[Message]:
        """The step and what answered it, as the model is to see them."""
        messages = [self.message]
        if self.ids:
            messages.append(Message("tool", tool_results=[_result(memo, call) for call in self.calls]))
        if self.correction:
            messages.append(Message("user", self.correction))
        return messages


def _result(memo: Mapping[str, Any], call: Call) -> ToolResult:
    stored, providers_id = outcomes.stored_result(memo, call.key), call.asked.id
    if stored is None:
        return ToolResult(providers_id, error=outcomes.interruption(memo, call.key))
    if stored.id == call.id:
        return replace(stored, id=providers_id)
    # Only a step of version 1 shares a result with an earlier one.
    if stored.error is not None:
        return ToolResult(providers_id, error=f"{_REPEATED}: {stored.error}")
    return ToolResult(providers_id, {"note": f"{_REPEATED}.", "result": stored.result})


class Start(msgspec.Struct, frozen=True):
    text: int
    reasoning: int
    calls: int
    attachments: int
    deltas: int
    gap: str
    """What comes between the earlier text and this step's."""

    def rewind(self, now: Rewind) -> Rewind:
        """From the stream's mark as it is `now`, back to this start."""
        calls = now.tool_calls[: self.calls]
        return Rewind(now.text[: self.text], now.reasoning[: self.reasoning], calls, self.attachments)


def start_key(number: int) -> Key[Start]:
    return Key(f"start:{number}", Start)


def take_back(sink: Sink, number: int) -> None:
    """Drop a rejected step from the stream, unless that was done before the next one began."""
    if start_key(number + 1).name not in sink.memo:
        start = start_key(number).get(sink.memo)  # a first step may have none
        sink.push([start.rewind(sink.state.mark()) if start else Rewind("")])


def keep_only(sink: Sink, answer: str) -> None:
    """Drop the text around the last `answer` in the stream. Its own tokens keep their logprobs."""
    text = sink.state.text
    first = text.rfind(answer)
    end = first + len(answer)
    chunks: list[Chunk] = [replace(sink.state.mark(), text=answer)]
    for stretch in sink.state.replay():
        if type(stretch) is Logprobs and first >= 0:
            stretch_end = len(text) - stretch.before_end
            at = stretch_end - sum(len(each.token) for each in stretch.tokens)
            tokens = []
            for each in stretch.tokens:
                within = each.token[max(first - at, 0) : max(end - at, 0)]
                if within or first <= at < end:
                    tokens.append(replace(each, token=within))
                at += len(each.token)
            chunks += [Logprobs(tokens, max(end - stretch_end, 0))] if tokens else []
    sink.push(chunks)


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
    if start := start_key(number).get(sink.memo):
        text = sink.state.text[start.text :].removeprefix(start.gap)
        messages += [Message("assistant", text)] if text else []
    return messages
