"""Gather the changes of all streams, and hand them on once a tick."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import anyio

from ..chunks import Chunk
from ..tasks import TICK, Signal, next_tick

_AFTER_READING = 0.002  # the transport reads on the same grid, and should go first

Key = TypeVar("Key")


class Tick(Generic[Key]):
    """It costs O(changed), sleeps while nothing changes, and coalesces behind a slow `deliver`."""

    def __init__(self, deliver: Callable[[dict[Key, list[Chunk]]], Awaitable[None]]) -> None:
        self.lags: deque[float] = deque(maxlen=1024)
        self._deliver = deliver
        self._changes: dict[Key, list[Chunk]] = {}
        self._wake = Signal()
        self._hurried = False
        self._closing = False
        self._nap = anyio.CancelScope()

    def add(self, key: Key, chunks: list[Chunk]) -> None:
        waiting = self._changes.get(key)
        if waiting is not None:
            waiting += chunks
            return
        if not self._changes:
            self._wake.notify()
        self._changes[key] = chunks[:]

    def holds(self, key: Key) -> bool:
        return key in self._changes

    def hurry(self) -> None:
        """Deliver now, unless the last delivery was less than a tick ago."""
        self._hurried = True
        self._wake.notify()

    def close(self) -> None:
        """Have `run` deliver what is left and return."""
        self._closing = True
        self._nap.cancel()
        self._wake.notify()

    async def run(self) -> None:
        while self._changes or not self._closing:
            if not self._changes:
                self._hurried = False
                await self._wake.wait()
                continue
            due = next_tick(anyio.current_time()) + _AFTER_READING
            if not (self._hurried or self._closing):
                with anyio.move_on_at(due):
                    await self._wake.wait()
            if due > (now := anyio.current_time()):
                due = next_tick(now) + _AFTER_READING
            await self._run_while_busy(due)

    async def _run_while_busy(self, due: float) -> None:
        while self._changes:
            changes, self._changes = self._changes, {}
            await self._deliver(changes)
            del changes  # or finished streams would stay alive until the next delivery
            if self._closing:
                continue
            due = max(due + TICK, next_tick(anyio.current_time() - TICK) + _AFTER_READING)
            with anyio.CancelScope() as self._nap:
                await anyio.sleep_until(due)
                self.lags.append(max(anyio.current_time() - due, 0))
