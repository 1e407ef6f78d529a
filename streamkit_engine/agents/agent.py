"""Model, tools, model again: one source, whose steps are the client's own sources."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import msgspec
from anyio.abc import TaskGroup
from msgspec.structs import replace

from ..chunks import Done, ToolResult
from ..errors import ConfigError, InvalidOutput, JournalError, SourceError
from ..messages import Message
from ..resume.memo import Key
from ..resume.source import Sink, Source
from ..runtime.json import snapshot
from ..runtime.tasks import task_group
from ..state import StreamState
from . import outcomes
from .execution import Executor, Toolbox
from .history import is_empty
from .output import Output
from .steps import Step, StepSink, store_step, stored_step
from .tools import tools_by_name

_VERSION = 1  # of the memo
_CUT_SHORT = ("length", "refusal", "content_filter")

Prompt = str | Sequence[Message | dict[str, Any]]


class _Header(msgspec.Struct, frozen=True):
    version: int
    run: str = ""


_HEADER = Key("agent", _Header)


class Model(Protocol):
    """A `Client`, or anything else that makes sources as it does."""

    def source(self, prompt: Prompt, /, **params: Any) -> Source: ...


class Agent:
    """A model with tools. `max_steps` counts the model's replies; the tool options apply to each run."""

    def __init__(
        self,
        llm: Model,
        tools: Iterable[Callable[..., Any]] = (),
        *,
        system: str | None = None,
        max_steps: int = 20,
        output_type: Any = None,
        output_retries: int = 2,
        tool_concurrency: int = 8,
        tool_timeout: float | None = 300,
    ) -> None:
        if not hasattr(llm, "source") or isinstance(llm, Agent):
            raise ConfigError(f"an agent needs a Client, not {type(llm).__name__}")
        if max_steps < 1:
            raise ConfigError(f"max_steps must be at least 1; got {max_steps}")
        if output_retries < 0:
            raise ConfigError(f"output_retries cannot be negative; got {output_retries}")
        self.llm = llm
        self.tools = tools_by_name(tools)
        self._toolbox = Toolbox(self.tools, tool_concurrency, tool_timeout)
        self._max_steps = max_steps
        self._output = None if output_type is None else Output(output_type)
        self._output_retries = output_retries
        self._params: dict[str, Any] = {"system": system} if system else {}
        if self._output:
            self._params["response_format"] = self._output.response_format

    def source(self, prompt: Prompt, /, **params: Any) -> Source:
        """A run. `params` go into each request; their `tools`, such as a provider's own, join ours."""
        params = self._params | params
        if params.get("response_format", True) is None:
            del params["response_format"]
        if self.tools:
            if not isinstance(declared := params.get("tools") or (), list | tuple):
                raise ConfigError(f"`tools` must be a list of declarations, not {type(declared).__name__}")
            params["tools"] = [*(each.schema for each in self.tools.values()), *declared]
        return _AgentSource(self, snapshot(prompt), snapshot(params))


class _AgentSource(Source):
    def __init__(self, agent: Agent, prompt: Prompt, params: dict[str, Any]) -> None:
        self.agent, self.params = agent, params
        self._first = agent.llm.source(prompt, **params)  # a bad prompt is refused here, not in the queue
        self.prompt = [Message("user", prompt)] if isinstance(prompt, str) else list(prompt)
        self.model = self._first.model

    @property
    def request(self) -> Any:
        if (first := self._first.request) is None:
            return None
        output = self.agent._output
        settings = {"max_steps": self.agent._max_steps, "output": output and output.response_format}
        return {**first, "agent": settings}

    async def run(self, sink: Sink) -> None:
        async with task_group() as threads:
            await _Run(self, sink, threads).run()

    def message(self, state: StreamState) -> Message:
        # The calls have been answered within the run, so they must not be sent again without their results.
        return replace(state.message(), tool_calls=[])

    def output(self, done: Done) -> Any:
        return self.agent._output and self.agent._output.typed(done.output)


class _Run:
    """Steps and calls are looked up in the memo first, so carrying a run on needs no other path."""

    def __init__(self, source: _AgentSource, sink: Sink, threads: TaskGroup) -> None:
        header = _HEADER.get(sink.memo)
        if header is None:
            sink.remember(_HEADER, header := _Header(_VERSION, os.urandom(16).hex()))
        if header.version != _VERSION:
            raise JournalError(f"stream {sink.id!r} was begun by another version of streamkit")
        self._source = source
        self._agent = source.agent
        self._sink = sink
        self._executor = Executor(source.agent._toolbox, threads, header.run)
        self._history = list(source.prompt)
        self._corrections = 0

    async def run(self) -> None:
        sink, output = self._sink, self._agent._output
        paused = stitched = False
        answer = ""
        if stored_step(sink.memo, 1):
            # Its tools may run or wait before any request would mark the stream as under way.
            sink.under_way()
        for number in itertools.count(1):
            stored = stored_step(sink.memo, number)
            step = stored or await self._ask(number, paused)
            answer = answer + step.message.text if paused else step.message.text
            paused, stitched = step.paused, stitched or step.done.stitched
            done, last = replace(step.done, stitched=stitched), number >= self._agent._max_steps
            if paused or (step.ids and done.finish_reason not in _CUT_SHORT):
                if not last:
                    await self._executor.run(sink, step.message.tool_calls, step.ids)
                    self._extend_history(step)
                    continue
                done = replace(done, finish_reason="max_steps", raw_finish_reason=None)
            elif number == 1 and not step.ids:  # only then is the provider's record that of the whole stream
                done = replace(done, native=step.message.native)
            self._decline_calls(step)
            try:
                done = replace(done, output=output.check(answer)) if output else done
            except ValueError as error:
                # Only new answers count, so that running a failed stream again does ask again.
                self._corrections += stored is None
                if last or self._corrections > self._agent._output_retries:
                    raise InvalidOutput(
                        f"no valid output after {number} steps (finish reason {done.finish_reason}): {error}"
                    ) from None
                assert output
                step = replace(step, correction=output.correction(error))
                store_step(sink, number, step)
                self._extend_history(step)
            else:
                sink.finish(done)
                return

    async def _ask(self, number: int, after_pause: bool) -> Step:
        sink = StepSink(self._sink, number, after_pause=after_pause)
        await self._agent.llm.source(self._history, **self._source.params).run(sink)
        if sink.step is None:
            raise SourceError("the model's source returned without finishing its step")
        return sink.step

    def _extend_history(self, step: Step) -> None:
        messages = step.messages(self._sink.memo)
        self._history = self._history + (
            messages[1:] if is_empty(step.message) and not step.paused else messages
        )

    def _decline_calls(self, step: Step) -> None:
        """No model will see their results. A call that was cut keeps its `raw_args`, and no result."""
        calls = zip(step.message.tool_calls, step.ids, strict=True)
        if declined := [
            ToolResult(id, error=outcomes.NOT_RUN) for call, id in calls if call.args is not None
        ]:
            self._sink.push([*declined])
