"""One run: the model replies, its tools run, and it replies again, until there is an answer.

Steps and calls are looked up in the memo first, so carrying a run on after a crash needs no other path.
After each step the first of these applies:

    it was rejected before               go on, without its text
    it calls a tool of the caller's      end with the calls unanswered, and with no check
    it paused or calls our tools         run them and go on, unless it was cut short or is the last allowed
    any answer will do                   end
    the model refused, or was filtered   end with no output or, if the answer must fit, fail
    the answer is valid                  end, with that answer as the stream's whole text
    asking again cannot help, or may not fail with `InvalidOutput`
    otherwise                            tell the model what is wrong, and go on
"""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from logging import WARNING
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from ..chunks import Done, ToolResult
from ..errors import InvalidOutput, JournalError, ProviderError, SourceError
from ..messages import Message
from ..resume.memo import Key
from ..resume.source import Sink, Source
from ..runtime.log import log
from ..runtime.tasks import task_group
from . import outcomes
from .answers import Check
from .execution import Executor
from .history import is_empty
from .images import Turns, without_images
from .step_sink import StepSink
from .steps import Step, keep_only, store_step, stored_step, take_back
from .toolbox import Toolbox

MAX_STEPS = 20
OUTPUT_RETRIES = 2
_VERSION = 2  # of the memo
_REFUSALS = {"refusal": "the model refused", "content_filter": "the provider's content filter stopped it"}
_CUT_SHORT = ("length", *_REFUSALS)
# The same request would end in the same way.
_HOPELESS = {
    **_REFUSALS,
    "length": "the token limit cut it off; raise max_tokens",
    "max_steps": "the step limit came first; raise max_steps",
}
_MAY_REFUSE_IMAGES = (400, 404, 413, 415, 422, 500)  # OpenRouter says it with 404, and llama.cpp with 500

Prompt = str | Sequence[Message | dict[str, Any]]


class Model(Protocol):
    """A `Client`, or anything else that makes sources as it does."""

    def source(self, prompt: Prompt, /, **params: Any) -> Source: ...


@dataclass(frozen=True, slots=True)
class Task:
    """What a run is to do."""

    llm: Model
    prompt: Prompt
    params: dict[str, Any]
    check: Check | None
    output_retries: int
    must_fit: bool
    """A refusal fails the stream too."""
    max_steps: int = MAX_STEPS
    toolbox: Toolbox | None = None
    """With none, every call is the caller's to run."""
    callers_tools: frozenset[str] = frozenset()


class _Header(msgspec.Struct, frozen=True):
    version: int
    run: str = ""


_HEADER = Key("agent", _Header)


def accept(sink: Sink, check: Check, done: Done, text: str | None = None) -> str | None:
    """Finish the stream if `text`, by default its own, is a valid answer. Otherwise return the problem."""
    shown = sink.state.text
    try:
        answer = check.read(shown if text is None else text)
    except ValueError as error:
        return str(error) or type(error).__name__
    if done.finish_reason == "length" and not isinstance(answer.value, dict | list):
        return "it may be only the start of the value"  # 125 of 12500
    if answer.text != shown:
        keep_only(sink, answer.text)
    sink.finish(replace(done, output=answer.value))
    return None


class Run:
    def __init__(self, task: Task, sink: Sink) -> None:
        header = _HEADER.get(sink.memo)
        if header and header.version > _VERSION:
            raise JournalError(f"stream {sink.id!r} was begun by a newer version of streamkit")
        self._name = header.run if header else os.urandom(16).hex()
        # Also over an older header: that version would not find our calls, and would run them again.
        if header is None or header.version < _VERSION:
            sink.remember(_HEADER, _Header(_VERSION, self._name))
        self._task, self._sink = task, sink
        self._history = [Message("user", task.prompt)] if isinstance(task.prompt, str) else list(task.prompt)
        self._kept: list[Step] = []  # the steps that stand in the stream
        self._before_pause: str | None = None  # the text of the answer that the next step goes on with
        self._shows_images = True
        self._counted = 0  # towards `max_steps`
        self._corrections = 0  # of new answers only, so that a failed stream gets as many when run again

    async def run(self) -> None:
        sink, toolbox = self._sink, self._task.toolbox
        if stored_step(sink.memo, 1):
            # Its tools may run or wait before any request would mark the stream as under way.
            sink.under_way()
        async with task_group() as threads:
            executor = toolbox and Executor(toolbox, threads, self._name, sink.id)
            for number in itertools.count(1):
                step = stored_step(sink.memo, number) or await self._ask(number)
                self._counted += not step.void
                if step.rejected:
                    take_back(sink, number)
                elif self._goes_on(step) and self._counted < self._task.max_steps:
                    self._kept.append(step)
                    if executor:
                        await executor.run(sink, step.calls)
                elif (problem := self._finish(step)) is None:
                    return
                else:
                    step = self._reject(number, step, problem)
                if not step.void:
                    self._extend_history(step)

    async def _ask(self, number: int) -> Step:
        if self._shows_images:
            try:
                return await self._send(number, self._history)
            except ProviderError as error:
                if type(error) is not ProviderError or error.fatal or error.status not in _MAY_REFUSE_IMAGES:
                    raise
                if without_images(self._history) == self._history:
                    raise
            # Or one tool's image would fail this run, and every later turn of a chat.
            log(WARNING, "tool.images_refused", stream=self._sink.id)
            self._shows_images = False
        return await self._send(number, without_images(self._history))

    async def _send(self, number: int, history: Turns) -> Step:
        sink = StepSink(self._sink, number, after_pause=self._before_pause is not None)
        await self._task.llm.source(history, **self._task.params).run(sink)
        if sink.step is None:
            raise SourceError("the model's source returned without finishing its step")
        return sink.step

    def _extend_history(self, step: Step) -> None:
        messages = step.messages(self._sink.memo)
        is_blank = is_empty(step.message) and not step.paused
        self._history = self._history + (messages[1:] if is_blank else messages)
        self._before_pause = self._answer(step) if step.paused else None

    def _answer(self, step: Step) -> str:
        return (self._before_pause or "") + step.message.text

    def _is_callers(self, name: str) -> bool:
        return self._task.toolbox is None or name in self._task.callers_tools

    def _calls_the_caller(self, step: Step) -> bool:
        whole = step.done.finish_reason not in _CUT_SHORT
        return whole and any(self._is_callers(call.name) for call in step.message.tool_calls)

    def _goes_on(self, step: Step) -> bool:
        has_calls = bool(step.ids) and step.done.finish_reason not in _CUT_SHORT
        return (step.paused or has_calls) and not self._calls_the_caller(step)

    def _ending(self, step: Step) -> Done:
        done = replace(step.done, stitched=any(each.done.stitched for each in (*self._kept, step)))
        if self._goes_on(step):
            return replace(done, finish_reason="max_steps", raw_finish_reason=None)
        # Only then is the provider's record that of the whole stream, with no call that we have declined.
        is_whole = not self._kept and (not step.ids or self._all_callers(step))
        return replace(done, native=step.message.native) if is_whole else done

    def _all_callers(self, step: Step) -> bool:
        return all(self._is_callers(call.name) for call in step.message.tool_calls)

    def _finish(self, step: Step) -> str | None:
        """End the stream with this step, or return why its answer will not do."""
        sink, check, done = self._sink, self._task.check, self._ending(step)
        self._decline_calls(step)
        refused = done.finish_reason in _REFUSALS
        if check is None or self._calls_the_caller(step) or (refused and not self._task.must_fit):
            sink.finish(done)
            return None
        if refused:
            return done.refusal or step.message.text
        return accept(sink, check, done, self._answer(step))

    def _decline_calls(self, step: Step) -> None:
        """No model will see their results. A call that was cut keeps its `raw_args`, and no result."""
        ours = [call for call in step.calls if not self._is_callers(call.asked.name)]
        if declined := [call.id for call in ours if call.asked.args is not None]:
            self._sink.push([ToolResult(id, error=outcomes.NOT_RUN) for id in declined])

    def _reject(self, number: int, step: Step, problem: str) -> Step:
        """The step with its correction. Raises if the model is not to be asked again."""
        task, reason = self._task, self._ending(step).finish_reason or ""
        assert task.check
        self._corrections += 1
        if reason in _HOPELESS:
            words = f": {problem}" if reason in _REFUSALS and problem else ""
            failure = InvalidOutput(f"there is no valid answer: {_HOPELESS[reason]}{words}", code=reason)
        elif self._corrections > task.output_retries or self._counted >= task.max_steps:
            tries = f"{self._corrections} tries" if self._corrections > 1 else "1 try"
            failure = InvalidOutput(f"there is no valid answer after {tries}: {problem}")
        else:
            step = replace(step, correction=task.check.correction(problem))
            store_step(self._sink, number, step)
            take_back(self._sink, number)
            return step
        store_step(self._sink, number, replace(step, void=True))
        raise failure
