"""Tools without an agent, for a loop of your own.

Each `run` stands for a step. As in an agent, a call in a later step is a new call, even with the same id,
name and arguments. A call is not run again, and gets the earlier outcome, if:

- it equals one whose result nobody has been given yet: in the same step, in one that still runs, or in one
  that was cancelled;
- or it is the very object that the step before was given.
"""

import inspect
import itertools
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, Self

import anyio
import anyio.lowlevel

from ..chunks import Approval, Chunk, ToolCallReady, ToolResult
from ..errors import ConfigError
from ..messages import ToolCall
from ..queue.approval import decision
from ..resume.memo import Key
from ..resume.source import Sink
from ..runtime.slices import TimeSlices
from ..runtime.tasks import task_group
from ..state import StreamState
from . import outcomes
from .execution import Executor
from .outcomes import Call
from .toolbox import Toolbox, Tools


class ToolRunner(anyio.AsyncContextManagerMixin):
    """Runs a model's tool calls, for an agent loop of your own. Use it with `async with`.

    Args:
        tools: Functions, `tool(...)`s and `MCPServer`s.
        concurrency: The most calls that run at once.
        timeout: Seconds for each call, or None for no limit.
        history: How many calls `history` keeps.
        approve: Answers for tools that need approval. It may be async. Only `True` approves.
        on_chunk: Called with each progress report, emitted chunk and result.
        tool_data: JSON data that tools get as `ToolContext.data`.
    """

    def __init__(
        self,
        tools: Tools,
        *,
        concurrency: int = 8,
        timeout: float | None = 300,
        history: int = 1000,
        approve: Callable[[Approval], object] | None = None,
        on_chunk: Callable[[Chunk], object] | None = None,
        tool_data: Any = None,
    ) -> None:
        self._toolbox = self._unopened = Toolbox.of(tools, concurrency, timeout).with_data(tool_data)
        if approve is None:
            self._toolbox.refuse_approvals("the runner needs approve=")
        if history < 0:
            raise ConfigError(f"history cannot be negative; got {history}")
        self._history: deque[ToolCall] = deque(maxlen=history)
        self._approve, self._on_chunk = approve, on_chunk
        self._repeatable: dict[Key[outcomes.Outcome], _CallSink] = {}
        self._numbers = itertools.count()
        self._executor: Executor | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with self._unopened.opened() as self._toolbox, task_group() as self._threads:
            self._executor = Executor(self._toolbox, self._threads, os.urandom(16).hex(), None)
            try:
                yield self
            finally:
                self._executor = None

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The tools' declarations, to pass as `llm.source(..., tools=)`."""
        if self._toolbox.servers:
            raise RuntimeError("enter the runner first, so that its MCP servers can list their tools")
        return [each.schema for each in self._toolbox.tools.values()]

    @property
    def history(self) -> list[ToolCall]:
        """The latest calls, oldest first, each with its present status."""
        return list(self._history)

    async def run(self, calls: Iterable[ToolCall]) -> list[ToolResult]:
        """Run the calls of one reply together, and return their results in order.

        A failure is a result with an `error`. A call that the provider runs is left out.
        """
        if self._executor is None:
            raise RuntimeError("enter the runner first: `async with ToolRunner(tools) as runner:`")
        sinks = [self._sink_for(call) for call in calls if not call.server]
        for sink in sinks:
            sink.delivered = False
        self._repeatable = {key: sink for key, sink in self._repeatable.items() if not sink.delivered}
        async with task_group() as group:
            for sink in sinks:
                group.start_soon(sink.settle, self._executor)
        for sink in sinks:
            sink.delivered = True
        return [ToolResult(s.id, s.shown.result, s.shown.error, s.shown.elapsed) for s in sinks]

    def _sink_for(self, call: ToolCall) -> "_CallSink":
        key = outcomes.key_of(call, call.id)
        sink = self._repeatable.get(key)
        if sink is None or (sink.delivered and sink.call.asked is not call):
            own_key = outcomes.key_of(call, str(next(self._numbers)))
            sink = self._repeatable[key] = _CallSink(self, Call(call, call.id, own_key))
            self._history.append(sink.shown)
        return sink


class _CallSink(Sink):
    """A stream of one call."""

    __slots__ = ("_one_at_a_time", "_runner", "call", "delivered", "shown")

    def __init__(self, runner: ToolRunner, call: Call) -> None:
        ready = ToolCallReady(call.id, call.asked.name, call.asked.args, call.asked.raw_args)
        super().__init__(call.id, StreamState([ready]), TimeSlices())
        (self.shown,) = self.state.tool_calls
        self.call, self.delivered = call, False
        self._runner = runner
        self._one_at_a_time = anyio.Lock(fast_acquire=True)

    async def settle(self, executor: Executor) -> None:
        async with self._one_at_a_time:
            if outcomes.stored_result(self.memo, self.call.key):
                return
            self.shown.error = None  # of a try that was cancelled
            try:
                await executor.run(self, [self.call])
            except anyio.get_cancelled_exc_class():
                if outcomes.stored_result(self.memo, self.call.key) is None:
                    interrupted = outcomes.interruption(self.memo, self.call.key)
                    self.state.apply([ToolResult(self.id, error=interrupted)])
                raise

    def push(self, chunks: list[Chunk]) -> None:
        self.state.apply(chunks)
        try:
            for chunk in chunks:
                if self._runner._on_chunk:
                    self._runner._on_chunk(chunk)
        except Exception as error:  # a bug in the callback is not the tool's failure
            self._runner._threads.start_soon(_raise, error)

    async def persist(self) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def receive(self, key: Key[Any]) -> None:
        approval = self.state.attachments[-1]
        assert self._runner._approve and isinstance(approval, Approval)
        answer = self._runner._approve(approval)
        self.remember(key, decision((await answer if inspect.isawaitable(answer) else answer) is True))


async def _raise(error: Exception) -> None:
    raise error
