"""Running tool calls at most once. Each call goes through these steps, and may be settled at any of them:

    prepare   use a stored result; refuse an unknown tool or bad arguments; ask for any approval
    decide    wait for that approval, without the stream's slot
    intend    store that the tool is about to run, and wait until the journal has it
    run       call the tool, under the cap and the timeout
    settle    store the result, and wait until the journal has it

Rules:

- No tool is called before its intent is stored. An intent that is found without a result is an unknown
  outcome, and only an idempotent tool is then called again.
- From its intent to its stored result a call is `Sink.acting`, which a graceful stop waits for.
- The first outcome of a call stands, since the model may have seen it.
- Whatever a tool raises fails only its own call. The exceptions are our own cancellation and a real Ctrl-C.
- A sync tool cannot be stopped. Once its call has timed out or been cancelled, its thread is waited for
  a moment, and then left behind. A result that comes later still settles a call that has no outcome.
"""

import asyncio
import inspect
import math
import signal
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from logging import WARNING
from types import FrameType
from typing import Any

import anyio
import anyio.from_thread
import anyio.lowlevel
import msgspec
from anyio.abc import TaskGroup
from anyio.lowlevel import EventLoopToken, current_token
from msgspec.structs import replace

from ..chunks import Approval, Chunk, ToolProgress, ToolResult
from ..messages import ToolStatus
from ..queue.approval import approval_key
from ..resume.source import Sink
from ..runtime.json import dumps, json_safe
from ..runtime.log import log
from ..runtime.tasks import loop_clock, peel, task_group
from . import outcomes
from .approval import any_decision, denial
from .outcomes import Call
from .threads import start_thread
from .toolbox import Toolbox
from .tools import Tool, ToolContext

_THREAD_PATIENCE = 2.0  # seconds for a sync tool to notice `ToolContext.cancelled`, or to finish anyway


class Executor:
    """Serves one run, which `run_id` names. A thread that is given up on is waited for in `threads`."""

    def __init__(self, toolbox: Toolbox, threads: TaskGroup, run_id: str, stream_id: str | None) -> None:
        self._toolbox = toolbox
        self._threads = threads
        self._run_id, self._stream_id = run_id, stream_id
        self._cap = anyio.Semaphore(toolbox.concurrency, fast_acquire=True)

    async def run(self, sink: Sink, calls: Sequence[Call]) -> None:
        """Give each call a result, in the memo and as a chunk."""
        shown = {call.id: call for call in sink.state.tool_calls}
        invocations = [
            _Invocation(sink, call, self._run_id)
            for call in calls
            if shown[call.id].status is not ToolStatus.SUCCESS and shown[call.id].error is None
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
        if not invocation.allowed():
            await invocation.sink.persist()
            return
        timeout = invocation.tool.timeout or self._toolbox.timeout or math.inf
        context = invocation.context(self._stream_id, self._toolbox.data)
        async with self._cap, invocation.sink.acting():
            await invocation.run(context, timeout, self._threads)
            await invocation.sink.persist()


class _Invocation:
    tool: Tool[..., Any]

    def __init__(self, sink: Sink, call: Call, run_id: str) -> None:
        self.sink = sink
        self._call, self._id, self._key = call
        self._run_id = run_id
        self._needs_approval = False
        self._settled = False
        self._clock = loop_clock()
        self._loop_thread = threading.get_ident()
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

    def context(self, stream_id: str | None, data: bytes | None) -> ToolContext:
        idempotency_key = outcomes.digest("idempotency", self._run_id, self._key.name)
        own_copy = None if data is None else msgspec.json.decode(data)
        return ToolContext(self._id, idempotency_key, self._send, stream_id, own_copy)

    async def run(self, context: ToolContext, timeout: float, threads: TaskGroup) -> None:
        self.sink.remember(self._key, outcomes.STARTED)
        self.sink.push([ToolProgress(self._id)])
        await self.sink.persist()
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
        except anyio.get_cancelled_exc_class():
            if _is_cancelled():
                raise
            self._give_up("the tool was cancelled from within")  # as by awaiting a cancelled future
        except BaseException as error:
            if _is_ctrl_c(peel(error)):
                raise
            if isinstance(error, BaseExceptionGroup) and _is_cancelled():
                await anyio.lowlevel.checkpoint()  # trio may hide our cancellation in a group
            self._fail(error)
        else:
            self._succeed(value)

    async def _run_in_thread(self, function: Callable[[], Any], threads: TaskGroup) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._loop = current_token()
        returned = anyio.Event()
        awaitable = None

        def on_return(value: Any, error: BaseException | None) -> None:
            nonlocal awaitable
            if error is not None:
                self._fail(error)
            elif inspect.isawaitable(value):  # an async function behind a plain decorator
                awaitable = value
            else:
                self._succeed(value)
            returned.set()

        try:
            start_thread(function, self._loop, on_return)
        except RuntimeError as error:
            self._settle(error=f"There is no thread for it, so the tool was not run: {error}")
            return
        try:
            await returned.wait()
        finally:
            if not returned.is_set():
                threads.start_soon(self._wait_a_moment, returned)
        if awaitable is not None:
            await self._await(lambda: awaitable)

    async def _wait_a_moment(self, returned: anyio.Event) -> None:
        with anyio.move_on_after(_THREAD_PATIENCE, shield=True):
            await returned.wait()
        if not returned.is_set():
            log(WARNING, "tool.left_running", stream=self.sink.id, call=self._id)

    def _send(self, chunk: Chunk) -> None:
        if self._settled:
            return
        if threading.get_ident() == self._loop_thread:
            self.sink.push([chunk])
        else:
            with suppress(anyio.RunFinishedError):  # a thread that was left behind
                anyio.from_thread.run_sync(self._send, chunk, token=self._loop)

    def _succeed(self, value: Any) -> None:
        try:
            self._settle(json_safe(value))
        except Exception as error:
            self._settle(error=f"The tool ran, but its result cannot be written as JSON: {error}")

    def _fail(self, error: BaseException) -> None:
        error = peel(error)
        if isinstance(error, outcomes.OutcomeUnknown):
            self._give_up(str(error))
        elif isinstance(error, outcomes.ToolFailed):
            self._settle(error=str(error))
        else:
            self._settle(error=f"{type(error).__name__}: {error}".removesuffix(": "))

    def _give_up(self, cause: str) -> None:
        log(WARNING, "tool.outcome_unknown", stream=self.sink.id, call=self._id)
        self._settle(error=outcomes.unknown_outcome(cause))

    def _settle(self, value: Any = None, error: str | None = None) -> None:
        if not self._settled:
            self._settled = True
            elapsed = None if self._started_at is None else self._clock() - self._started_at
            result = ToolResult(self._id, value, error and json_safe(error), elapsed)
            self.sink.remember(self._key, outcomes.outcome_of(result))
            self.sink.push([result])


def _is_cancelled() -> bool:
    """This task is, whatever the tool has raised."""
    if anyio.current_effective_deadline() <= anyio.current_time():
        return True
    task = asyncio.current_task() if anyio.get_cancelled_exc_class() is asyncio.CancelledError else None
    return task is not None and task.cancelling() > 0


def _is_ctrl_c(error: BaseException) -> bool:
    """A signal can raise `KeyboardInterrupt` inside a tool. That one is the user's, and must get through."""
    if not isinstance(error, KeyboardInterrupt) or threading.current_thread() is not threading.main_thread():
        return False
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # which leaves no trace
        return True
    *_, (raiser, _line) = traceback.walk_tb(error.__traceback__)
    return any(isinstance(each, FrameType) for each in raiser.f_locals.values())  # as a handler is given
