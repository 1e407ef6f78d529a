"""`Agent`: a model with tools, a system prompt and an output type, whose runs are sources."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from types import MappingProxyType
from typing import Any, Self

import anyio
import msgspec

from ..adapters.formats.format import lookup
from ..chunks import Approval, Done
from ..errors import ConfigError
from ..messages import Message, ToolStatus
from ..queue import Result, open_stream
from ..resume.source import Sink, Source
from ..runtime.json import snapshot
from ..state import StreamState
from . import outcomes
from .answers import Output, check_for
from .run import MAX_STEPS, OUTPUT_RETRIES, Model, Prompt, Run, Task
from .toolbox import Toolbox, Tools
from .tools import Tool

__all__ = ["Agent", "AgentSource", "Model", "Prompt"]


class Agent(anyio.AsyncContextManagerMixin):
    """Asks a model, runs the tools that it calls, and asks again until it answers.

    An agent with MCP servers must be entered with `async with`, which starts them. Any other needs no block.

    Args:
        llm: The `Client` to ask.
        tools: Functions, `tool(...)`s and `MCPServer`s.
        system: The system prompt.
        max_steps: The most replies of the model in one run.
        output_type: A Python type, or a JSON Schema as a dict, that the answer must fit.
        output_retries: How often an invalid answer is asked for again.
        tool_concurrency: The most calls that run at once, in each run.
        tool_timeout: Seconds for each call, or None for no limit.
    """

    def __init__(
        self,
        llm: Model,
        tools: Tools = (),
        *,
        system: str | None = None,
        max_steps: int = MAX_STEPS,
        output_type: Any = None,
        output_retries: int = OUTPUT_RETRIES,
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
        """The client that it asks."""
        self._toolbox = Toolbox.of(tools, tool_concurrency, tool_timeout)
        self._system, self._max_steps = system or None, max_steps
        self._output_type, self._output_retries = output_type, output_retries
        self._output = None if output_type is None else Output(output_type)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        unopened = self._toolbox
        try:
            async with unopened.opened() as self._toolbox:
                yield self
        finally:
            self._toolbox = unopened

    @property
    def ready(self) -> bool:
        """It can make sources: it has no MCP servers, or has been entered."""
        return not self._toolbox.servers

    @property
    def system(self) -> str | None:
        """The system prompt, if it has one."""
        return self._system

    @property
    def tools(self) -> Mapping[str, Tool[..., Any]]:
        """Its tools by name. Those of its MCP servers are among them while it is entered."""
        return MappingProxyType(self._toolbox.tools)

    @property
    def output_type(self) -> Any:
        """The type or JSON Schema that answers must fit, as it was given, or None."""
        return self._output_type

    @property
    def output(self) -> Output | None:
        """The `output_type` as it is asked for and checked, with its `schema` and `response_format`."""
        return self._output

    def source(self, prompt: Prompt, /, *, tool_data: Any = None, **params: Any) -> Source:
        """A run for a prompt or a list of messages, to give to a queue. Nothing is sent until it runs.

        Args:
            tool_data: JSON data that tools get as `ToolContext.data`, such as whose request this is. The
                model never sees it. With other data, it is another request to a journal.
            params: Sent with every step. Declarations in `tools` join the agent's own; if the model calls
                such a function, the run ends and leaves the call to you.
        """
        return AgentSource(self, prompt, params, tool_data, must_fit=False)

    async def ask(
        self,
        prompt: Prompt,
        /,
        *,
        tools: Iterable[Any] = (),
        output_type: Any = None,
        approve: Callable[[Approval], object] | None = None,
        **params: Any,
    ) -> Result:
        """Run to the end and return the whole answer. Raises the stream's error if there is none.

        Args:
            tools: More tools for this run alone: any that `Agent` takes, or declarations.
            output_type: Instead of the agent's own.
            approve: Answers for tools that need approval. It may be async. Only `True` approves.
            params: As for `source`.
        """
        if not isinstance(tools, list | tuple | None):
            raise ConfigError(f"`tools` must be a list, not {type(tools).__name__}")
        if declared := [each for each in tools or () if isinstance(each, dict)]:
            params["tools"] = declared
        more = [each for each in tools or () if not isinstance(each, dict)]
        if more or output_type is not None or not self.ready:
            async with self.extended(more, output_type) as agent:
                return await agent.ask(prompt, approve=approve, **params)
        if approve is None:
            self._toolbox.refuse_approvals("`ask` needs approve=")
        async with open_stream(self.source(prompt, **params)) as stream:
            if approve:
                async for chunk in stream:
                    if type(chunk) is Approval:
                        answer = approve(chunk)
                        agreed = (await answer if inspect.isawaitable(answer) else answer) is True
                        (stream.approve if agreed else stream.deny)(chunk)
            await stream.wait()
        return stream.result()

    def extended(self, tools: list[Any], output_type: Any) -> "Agent":
        """A copy with more tools and, unless it is None, another output type."""
        return Agent(
            self.llm,
            [*self.tools.values(), *self._toolbox.servers, *tools],
            system=self._system,
            max_steps=self._max_steps,
            output_type=self._output_type if output_type is None else output_type,
            output_retries=self._output_retries,
            tool_concurrency=self._toolbox.concurrency,
            tool_timeout=self._toolbox.timeout,
        )


class AgentSource(Source):
    """A run of an agent, as a queue takes it."""

    def __init__(
        self, agent: Agent, prompt: Prompt, given: Mapping[str, Any], tool_data: Any, *, must_fit: bool
    ) -> None:
        if not agent.ready:
            raise RuntimeError("enter the agent first, to start its MCP servers: `async with agent:`")
        self.agent, self.given = agent, given
        output, toolbox = agent.output, agent._toolbox.with_data(tool_data)
        params: dict[str, Any] = {"system": agent.system} if agent.system else {}
        if output:
            params["response_format"] = output.response_format
        params |= snapshot(dict(given))
        if params.get("response_format", True) is None:
            del params["response_format"]
        if not isinstance(declared := params.get("tools") or (), list | tuple):
            raise ConfigError(f"`tools` must be a list of declarations, not {type(declared).__name__}")
        if toolbox.tools:
            params["tools"] = [*(each.schema for each in toolbox.tools.values()), *declared]
        self._first = agent.llm.source(prompt, **params)  # a bad prompt is refused here, not in the queue
        self.model = self._first.model
        self._output, self._tool_data = output, toolbox.data
        self._task = Task(
            agent.llm,
            snapshot(prompt),
            params,
            check_for(params, output),
            agent._output_retries,
            must_fit,
            agent._max_steps,
            toolbox,
            frozenset(_names(declared)).difference(toolbox.tools),
        )

    @property
    def request(self) -> Any:
        if (first := self._first.request) is None:
            return None
        output = self._output and self._output.response_format
        settings: dict[str, Any] = {"max_steps": self._task.max_steps, "output": output}
        if self._tool_data is not None:  # requests are stored and shown, and the data may hold a secret
            settings["tool_data"] = outcomes.digest(msgspec.json.decode(self._tool_data))
        return {**first, "agent": settings}

    async def run(self, sink: Sink) -> None:
        await Run(self._task, sink).run()

    def message(self, state: StreamState) -> Message:
        # Calls that were answered within the run must not be sent again without their results.
        message = state.message()
        left = [call for call in message.tool_calls if call.name in self._task.callers_tools]
        pending = [call for call in left if call.status is not ToolStatus.SUCCESS and call.error is None]
        return msgspec.structs.replace(message, tool_calls=pending)

    def output(self, done: Done) -> Any:
        return self._output.typed(done.output) if self._output and done.output is not None else done.output


def _names(declarations: Iterable[Any]) -> Iterator[str]:
    """Of the tools in a request's `tools`, in any format's spelling."""
    for each in declarations:
        grouped = lookup(each, "functionDeclarations") or lookup(each, "function_declarations")
        if isinstance(grouped, list):
            yield from _names(grouped)
        for place in ("name", "function.name", "custom.name"):
            if isinstance(name := lookup(each, place), str):
                yield name
