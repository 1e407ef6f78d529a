"""Running tool calls at most once: check, ask, store the intent, run, store the result."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from logging import WARNING
from threading import get_ident
from typing import Any

import anyio
import anyio.from_thread
import anyio.to_thread
from anyio.abc import TaskGroup
from anyio.lowlevel import EventLoopToken, current_token
from msgspec.structs import replace

from ..chunks import Approval, Chunk, ToolProgress, ToolResult
from ..errors import ConfigError
from ..messages import ToolCall, ToolStatus
from ..queue.approval import approval_key
from ..resume.source import Sink
from ..runtime.json import dumps, json_safe
from ..runtime.log import log
from ..runtime.tasks import loop_clock, peel, task_group
from . import outcomes
from .approval import any_decision, denial
from .tools import Tool, ToolContext


@dataclass(frozen=True, slots=True)
class Toolbox:
    tools: Mapping[str, Tool[..., Any]]
    concurrency: int
    timeout: float | None

    def __post_init__(self) -> None:
        if self.concurrency < 1:
            raise ConfigError(f"the tools' concurrency must be at least 1; got {self.concurrency}")
        if self.timeout is not None and not self.timeout > 0:
            raise ConfigError(f"the tools' timeout is in seconds, above 0, or None; got {self.timeout}")


class Executor:
    """Serves one run, which `run_id` names. A thread that is given up on is waited for in `threads`."""

    def __init__(self, toolbox: Toolbox, threads: TaskGroup, run_id: str) -> None:
        self._toolbox = toolbox
        self._threads = threads
        self._run_id = run_id
        self._cap = anyio.Semaphore(toolbox.concurrency, fast_acquire=True)

    async def run(self, sink: Sink, calls: Sequence[ToolCall], ids: Sequence[str]) -> None:
        """Give each call a result, in the memo and as a chunk under its id among `ids`."""
        shown = {call.id: call for call in sink.state.tool_calls}
        invocations = [
            _Invocation(sink, call, id, self._run_id)
            for call, id in zip(calls, ids, strict=True)
            if shown[id].status is not ToolStatus.SUCCESS and shown[id].error is None
        ]
        waiting = [invocation for invocation in invocations if invocation.prepare(self._toolbox.tools)]
        # In rounds, so that the stream holds its slot exactly while some tool runs.
        while waiting:
            ready = [invocation for invocation in waiting if not invocation.awaits_decision]
            waiting = [invocation for invocation in waiting if invocation.awaits_decision]
            if not ready:
                await any_decision(sink, [invocation.approval_id for invocation in waiting])
            elif len(ready) == 1:
                await self._execute(ready[0])
            else:
                async with task_group() as group:
                    for invocation in ready:
                        group.start_soon(self._execute, invocation)

    async def _execute(self, invocation: "_Invocation") -> None:
        if invocation.allowed():
            async with self._cap, invocation.sink.acting():
                await invocation.run(
                    invocation.tool.timeout or self._toolbox.timeout or math.inf, self._threads
                )
                await invocation.sink.persist()
        else:
            await invocation.sink.persist()


class _Invocation:
    tool: Tool[..., Any]

    def __init__(self, sink: Sink, call: ToolCall, id: str, run_id: str) -> None:
        self.sink = sink
        self._call = call
        self._id = id
        self._key = outcomes.key_of(call)
        self._run_id = run_id
        self._needs_approval = False
        self._settled = False
        self._clock = loop_clock()
        self._loop_thread = get_ident()
        # Lets any thread reach the loop. Not for an async tool, which may be blocking the loop meanwhile.
        self._loop: EventLoopToken | None = None
        self._started_at: float | None = None

    @property
    def approval_id(self) -> str:
        """It covers the name and the arguments, so a yes can never pass to another call or run."""
        return outcomes.digest("approval", self._run_id, self._key.name)

    @property
    def awaits_decision(self) -> bool:
        return self._needs_approval and approval_key(self.approval_id).name not in self.sink.memo

    def prepare(self, tools: Mapping[str, Tool[..., Any]]) -> bool:
        """Settle the call if it is not to be run. Otherwise ask for any approval, and return True."""
        sink, call = self.sink, self._call
        if stored := outcomes.stored_result(sink.memo, self._key):
            sink.push([replace(stored, id=self._id)])
            return False
        interrupted = self._key.name in sink.memo
        if interrupted and not (call.name in tools and tools[call.name].idempotent):
            self._give_up("the run was interrupted while the tool was running")
        elif call.name not in tools:
            self._settle(
                error=f"There is no tool {call.name!r}. The tools are: {', '.join(tools) or 'none'}."
            )
        elif call.args is None:
            self._settle(error="The arguments are not valid JSON, so the tool was not run.")
        else:
            self.tool = tools[call.name]
            try:
                self._arguments = self.tool.check(call.args)
            except Exception as error:  # a validator of the user's may raise anything
                self._settle(error=f"Invalid arguments, so the tool was not run: {error}")
        if not self._settled and self.tool.approval and not interrupted:
            self._needs_approval = True
            approval = Approval(self.approval_id, f"{call.name}({dumps(call.args)})", self._id)
            if approval not in sink.state.attachments:
                sink.push([approval])
        return not self._settled

    def allowed(self) -> bool:
        if self._needs_approval and (why := denial(approval_key(self.approval_id).get(self.sink.memo))):
            self._settle(error=why)
        return not self._settled

    async def run(self, timeout: float, threads: TaskGroup) -> None:
        self.sink.remember(self._key, outcomes.STARTED)
        self.sink.push([ToolProgress(self._id)])
        await self.sink.persist()
        context = ToolContext(
            self._id, outcomes.digest("idempotency", self._run_id, self._key.name), self._send
        )
        function = self.tool.bind(self._arguments, context)
        self._started_at = self._clock()
        try:
            with anyio.move_on_after(timeout):
                if self.tool.is_async:
                    await self._await(function)
                else:
                    await self._run_in_thread(function, threads)
        finally:
            context.cancelled = not self._settled
        if not self._settled:
            self._give_up(f"the tool did not return within {timeout:g} s")

    async def _await(self, function: Callable[[], Any]) -> None:
        self._loop = None
        try:
            value = await function()
        except (Exception, SystemExit) as error:
            self._fail(error)
        except anyio.get_cancelled_exc_class():
            if not _is_stray_cancellation():
                raise
            self._give_up("the tool was cancelled from within")
        else:
            self._succeed(value)

    async def _run_in_thread(self, function: Callable[[], Any], threads: TaskGroup) -> None:
        self._loop = current_token()
        returned = anyio.Event()
        awaitable = None

        def call() -> tuple[Any, BaseException | None]:
            try:
                return function(), None
            except BaseException as error:
                return None, error

        async def attend() -> None:
            nonlocal awaitable
            # A limiter of its own: stuck tools must not use up the threads that the journal needs.
            value, error = await anyio.to_thread.run_sync(call, limiter=anyio.CapacityLimiter(1))
            if error is not None:
                self._fail(error)
            elif inspect.isawaitable(value):  # an async function behind a plain decorator
                awaitable = value
            else:
                self._succeed(value)
            returned.set()

        threads.start_soon(attend)
        await returned.wait()
        if awaitable is not None:
            await self._await(lambda: awaitable)

    def _send(self, chunk: Chunk) -> None:
        if self._settled:
            return
        if get_ident() == self._loop_thread:
            self.sink.push([chunk])
        else:
            anyio.from_thread.run_sync(self._send, chunk, token=self._loop)

    def _succeed(self, value: Any) -> None:
        try:
            self._settle(json_safe(value))
        except Exception as error:
            self._settle(error=f"The tool ran, but its result cannot be written as JSON: {error}")

    def _fail(self, error: BaseException) -> None:
        error = peel(error)
        self._settle(error=f"{type(error).__name__}: {error}".removesuffix(": "))

    def _give_up(self, cause: str) -> None:
        log(WARNING, "tool.outcome_unknown", stream=self.sink.id, call=self._id)
        self._settle(error=outcomes.unknown_outcome(cause))

    def _settle(self, value: Any = None, error: str | None = None) -> None:
        """The first outcome stands, since the model may have seen it."""
        if not self._settled:
            self._settled = True
            elapsed = None if self._started_at is None else self._clock() - self._started_at
            result = ToolResult(self._id, value, error and json_safe(error), elapsed)
            self.sink.remember(self._key, outcomes.outcome_of(result))
            self.sink.push([result])


def _is_stray_cancellation() -> bool:
    """On asyncio, awaiting a cancelled future looks like being cancelled."""
    if anyio.current_effective_deadline() <= anyio.current_time():
        return False
    task = asyncio.current_task()
    return task is not None and not task.cancelling()
