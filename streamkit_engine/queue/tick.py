"""Gather the changes of all streams, and hand them on once a tick."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import anyio

from ..chunks import Chunk
from ..runtime.tasks import TICK, Signal, next_tick

_AFTER_READING = 0.002  # the transport reads on the same grid, and should go first
_ROUNDING = 1e-6

Key = TypeVar("Key")


class Tick(Generic[Key]):
    """It costs O(changed), sleeps while nothing changes, and coalesces behind a slow `deliver`."""

    def __init__(self, deliver: Callable[[dict[Key, list[Chunk]]], Awaitable[None]]) -> None:
        self.lags: deque[float] = deque(maxlen=1024)
        self._deliver = deliver
        self._changes: dict[Key, list[Chunk]] = {}
        self._wake = Signal()
        self._hurried = False
        self._rushed = False
        self._delivering = False
        self._delivered = Signal()
        self._nap = anyio.CancelScope()
        self._life = anyio.CancelScope(shield=True)  # a block that fails still gets its last delivery

    def add(self, key: Key, chunks: list[Chunk]) -> None:
        waiting = self._changes.get(key)
        if waiting is not None:
            waiting += chunks
            return
        if not self._changes:
            self._hurried = bool(chunks)  # after a quiet tick, there is nothing to gather them with
            self._wake.notify()
        self._changes[key] = chunks[:]

    def holds(self, key: Key) -> bool:
        return key in self._changes

    @property
    def waiting(self) -> bool:
        return bool(self._changes)

    def discard(self, key: Key) -> None:
        self._changes.pop(key, None)

    def hurry(self) -> None:
        """Deliver now, unless the last delivery was less than a tick ago."""
        self._hurried = True
        self._wake.notify()

    @property
    def busy(self) -> bool:
        return bool(self._changes or self._delivering) and not self._life.cancel_called

    async def rush(self) -> None:
        """Wait for one delivery, made without waiting for the tick. Only while `busy`."""
        self._rushed = True
        self._nap.cancel()
        self._wake.notify()
        await self._delivered.wait()

    def stop(self) -> None:
        self._life.cancel()
        self._delivered.notify()

    async def run(self) -> None:
        """Deliver until `stop`, which no outer cancellation replaces."""
        try:
            with self._life:
                await self._run()
        finally:
            self.stop()

    async def _run(self) -> None:
        while True:
            if not self._changes:
                self._hurried = False
                await self._wake.wait()
                continue
            due = _on_grid(anyio.current_time())
            if not (self._hurried or self._rushed):
                with anyio.move_on_at(due):
                    await self._wake.wait()
            await self._run_while_busy(min(due, anyio.current_time()))

    async def _run_while_busy(self, due: float) -> None:
        while self._changes:
            changes, self._changes = self._changes, {}
            self._delivering, self._rushed = True, False
            await self._deliver(changes)
            self._delivering = False
            self._delivered.notify()
            del changes  # or finished streams would stay alive until the next delivery
            if self._rushed:
                continue
            due = max(_tick_after(due), _on_grid(anyio.current_time() - TICK))
            with anyio.CancelScope() as self._nap:
                await anyio.sleep_until(due)
                self.lags.append(max(anyio.current_time() - due, 0))


def _on_grid(moment: float) -> float:
    return next_tick(moment) + _AFTER_READING


def _tick_after(due: float) -> float:
    """A hurried delivery is off the grid. Those that follow slip back onto it, a little at a time."""
    return min(_on_grid(due + TICK - _AFTER_READING - _ROUNDING), due + TICK + _AFTER_READING)
