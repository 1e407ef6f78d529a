"""The few things we need from the event loop that anyio lacks, or does too slowly."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup

TICK = 0.033


def next_tick(now: float) -> float:
    """Ticks fall on one grid, so that reading and flushing share a wake-up and add no lag to each other."""
    return (now // TICK + 1) * TICK


def loop_clock() -> Callable[[], float]:
    """`anyio.current_time`, at a fifth of the cost."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return asyncio.get_running_loop().time
    clock: Callable[[], float] = sys.modules["trio"].current_time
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

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()
