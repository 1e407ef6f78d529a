"""Tools without an agent, for a loop of your own."""

import inspect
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
from ..runtime.tasks import Signal, task_group
from ..state import StreamState
from . import outcomes
from .execution import Executor, Toolbox
from .tools import tools_by_name

_FORGOTTEN = outcomes.outcome_of(
    ToolResult("", error="This call was made before; its result is no longer kept.")
)


class ToolRunner(anyio.AsyncContextManagerMixin):
    """Runs calls under a cap and a timeout, each at most once. Leaving the block waits for its threads.

    `approve`, sync or async, answers for the tools that need approval. `on_chunk` gets progress and results.
    """

    def __init__(
        self,
        tools: Iterable[Callable[..., Any]],
        *,
        concurrency: int = 8,
        timeout: float | None = 300,
        history: int = 1000,
        approve: Callable[[Approval], object] | None = None,
        on_chunk: Callable[[Chunk], object] | None = None,
    ) -> None:
        self._toolbox = Toolbox(tools_by_name(tools), concurrency, timeout)
        if approve is None and (
            marked := [each.name for each in self._toolbox.tools.values() if each.approval]
        ):
            raise ConfigError(f"the tool {marked[0]} needs approval, so the runner needs approve=")
        if history < 0:
            raise ConfigError(f"history cannot be negative; got {history}")
        self._history: deque[tuple[Key[outcomes.Outcome], ToolCall]] = deque()
        self._history_size = history
        self._approve, self._on_chunk = approve, on_chunk
        self._memo: dict[str, Any] = {}
        self._running: set[Key[outcomes.Outcome]] = set()
        self._finished = Signal()
        self._executor: Executor | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with task_group() as self._threads:
            self._executor = Executor(self._toolbox, self._threads, os.urandom(16).hex())
            try:
                yield self
            finally:
                self._executor = None

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """For `llm.source(..., tools=)`."""
        return [each.schema for each in self._toolbox.tools.values()]

    @property
    def history(self) -> list[ToolCall]:
        """The latest calls, oldest first, each with its present status."""
        return [call for _, call in self._history]

    async def run(self, calls: Iterable[ToolCall]) -> list[ToolResult]:
        """The results, in order. A call that the provider runs is left out."""
        ours = [call for call in calls if not call.server]
        results: dict[int, ToolResult] = {}

        async def run_one(index: int) -> None:
            results[index] = await self._run_one(ours[index])

        async with task_group() as group:
            for index in range(len(ours)):
                group.start_soon(run_one, index)
        return [results[index] for index in range(len(ours))]

    async def _run_one(self, call: ToolCall) -> ToolResult:
        if self._executor is None:
            raise RuntimeError("enter the runner first: `async with ToolRunner(tools) as runner:`")
        key, sink = outcomes.key_of(call), _CallSink(self, call)
        (shown,) = sink.state.tool_calls
        while key in self._running:
            await self._finished.wait()
        if key.name not in self._memo:
            self._history.append((key, shown))
        self._running.add(key)
        try:
            await self._executor.run(sink, [call], [call.id])
        except anyio.get_cancelled_exc_class():
            if outcomes.stored_result(self._memo, key) is None:
                sink.state.apply([ToolResult(call.id, error=outcomes.interruption(self._memo, key))])
            raise
        finally:
            self._running.discard(key)
            self._finished.notify()
            self._trim()
        return ToolResult(call.id, shown.result, shown.error, shown.elapsed)

    def _trim(self) -> None:
        """Of an old call only the digest stays, which is enough never to run it again."""
        while len(self._history) > self._history_size and self._history[0][0] not in self._running:
            key, _ = self._history.popleft()
            if outcomes.stored_result(self._memo, key):
                self._memo[key.name] = _FORGOTTEN


class _CallSink(Sink):
    __slots__ = ("_runner",)

    def __init__(self, runner: ToolRunner, call: ToolCall) -> None:
        ready = ToolCallReady(call.id, call.name, call.args, call.raw_args)
        super().__init__(call.id, StreamState([ready]), TimeSlices())
        self.memo = runner._memo
        self._runner = runner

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
