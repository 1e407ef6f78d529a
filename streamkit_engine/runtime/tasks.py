"""The few things we need from the event loop that anyio lacks, or does too slowly."""

import asyncio
import sys
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import asynccontextmanager
from contextvars import Context
from typing import Any

import anyio
from anyio.abc import TaskGroup

TICK = 0.033


def next_tick(now: float) -> float:
    """Ticks fall on one grid, so that reading and flushing share a wake-up and add no lag to each other."""
    return (now // TICK + 1) * TICK


def _asyncio_loop() -> asyncio.AbstractEventLoop | None:
    """None on trio. Asking anyio costs a microsecond, and a request would ask a dozen times."""
    if "trio" in sys.modules and sys.modules["trio"].lowlevel.in_trio_task():
        return None
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def loop_clock() -> Callable[[], float]:
    """`anyio.current_time`, at a fifth of the cost. Those of two asyncio loops are not equal."""
    loop = _asyncio_loop()
    clock: Callable[[], float] = loop.time if loop else sys.modules.get("trio", anyio).current_time
    return clock


def peel(error: BaseException) -> BaseException:
    """A group's only member, so that users catch their own exceptions."""
    if isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        member: BaseException = error.exceptions[0]
        return member
    return error


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises a lone exception as itself."""
    try:
        async with anyio.create_task_group() as group:
            yield group
        return
    except BaseExceptionGroup as errors:
        error = peel(errors)
    raise error  # outside the handler, or the group would replace its context


class Signal:
    """Wakes whoever is waiting now. Waiters check their own condition in a loop."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[Any, None] | None = None

    def notify(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, None
            for waiter in waiters:
                if isinstance(waiter, anyio.Event):
                    waiter.set()
                elif not waiter.done():
                    waiter.set_result(None)

    async def wait(self) -> None:
        loop = _asyncio_loop()
        waiter: Any = loop.create_future() if loop else anyio.Event()
        waiters = self._waiters = self._waiters or {}
        waiters[waiter] = None
        try:
            await (waiter if loop else waiter.wait())
        finally:
            del waiters[waiter]


@types.coroutine
def run_in_context(context: Context, coroutine: Coroutine[Any, Any, None]) -> Generator[Any, Any, bool]:
    """Await `coroutine` with the context variables of `context`. Returns whether it ever gave up the loop."""
    resume: Callable[[Any], Any] = coroutine.send
    value, waited = None, False
    try:
        while True:
            try:
                request = context.run(resume, value)
            except StopIteration:
                return waited
            waited = True
            try:
                resume, value = coroutine.send, (yield request)
            except BaseException as error:
                resume, value = coroutine.throw, error
    finally:
        value = None  # or an exception and this frame would keep each other alive
