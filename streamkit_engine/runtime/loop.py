"""An event loop in a thread of its own, on which other threads make calls.

- The thread holds nothing of its owner, so an owner that is forgotten can be collected, and close it.
- Every call's future is settled, and only after the call has cleaned up: on success, cancellation or closing.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Generic, TypeVar

import anyio

from ..errors import Aborted
from .tasks import task_group

T = TypeVar("T")

POLL = 0.1  # seconds; on Windows, and after `interrupt_main`, a wait with no end does not notice Ctrl-C


class Running(Generic[T]):
    """One call."""

    def __init__(self, loop: "Loop", work: Callable[[], Awaitable[T]]) -> None:
        self.future: Future[T] = Future()
        self._loop, self._work = loop, work
        self._scope: anyio.CancelScope | None = None
        self._cancelled = False

    async def run(self) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                if not self._cancelled:
                    self.future.set_result(await self._work())
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            self.future.set_exception(error)
        finally:
            self.give_up()

    def give_up(self) -> None:
        if not self.future.done():
            self.future.set_exception(Aborted("the call was cancelled, or its client was closed"))

    def _cancel(self) -> None:
        self._cancelled = True
        if self._scope:
            self._scope.cancel()

    def cancel(self) -> None:
        """Returns once it has cleaned up."""
        self._loop.soon(self._cancel)
        if not self._loop.is_current:  # as when the collector finalises a stream there
            self.wait()

    def wait(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        while not self.future.done() and self._loop.is_alive:
            wait([self.future], POLL)
            meanwhile()

    def result(self) -> T:
        """An interrupt cancels the call."""
        try:
            self.wait()
        except BaseException:
            self.cancel()
            raise
        self.give_up()
        return self.future.result()


class Loop:
    """It keeps `resource` entered until it is closed."""

    def __init__(self, resource: AbstractAsyncContextManager[Any]) -> None:
        self._process = os.getpid()
        self._inbox: asyncio.Queue[Callable[[], object] | None] = asyncio.Queue()
        started: Future[None] = Future()
        # A daemon, or Python would wait for it before calling the exit handler that closes it.
        self._thread = threading.Thread(
            target=self._main, args=(resource, started), name="streamkit", daemon=True
        )
        self._thread.start()
        try:
            started.result()
        except BaseException:
            wait([started])
            self.close()
            raise

    def _main(self, resource: AbstractAsyncContextManager[Any], started: Future[None]) -> None:
        async def serve() -> None:
            self._loop = asyncio.get_running_loop()
            async with resource, task_group() as self._tasks:
                started.set_result(None)
                while callback := await self._inbox.get():  # anyio's calls need a task to be made from
                    callback()
                self._tasks.cancel_scope.cancel()

        try:
            anyio.run(serve)
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)

    @property
    def is_inherited(self) -> bool:
        """This process is a fork of the one whose thread it is."""
        return self._process != os.getpid()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def soon(self, callback: Callable[[], object] | None) -> None:
        """Have the loop call it. None closes the loop."""
        with suppress(RuntimeError):  # it has closed
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, callback)

    def start(self, work: Callable[[], Awaitable[T]]) -> Running[T]:
        if self.is_current:
            raise RuntimeError("a SyncClient cannot be called from its own async tools or callbacks")
        running = Running(self, work)
        self.soon(lambda: self._tasks.start_soon(running.run))
        return running

    def close(self) -> None:
        if self.is_inherited:
            return
        self.soon(None)
        if not self.is_current:
            self._thread.join()
