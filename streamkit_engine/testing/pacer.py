"""One timer for all streams. A timer of the loop's own for each token would cost more than its write."""

import asyncio
import heapq
import math
from collections.abc import Callable
from time import monotonic

_LONGEST_RUN = 0.01


class Pacer:
    """Calls each callback in the millisecond that it asks for."""

    def __init__(self) -> None:
        self.max_lag = 0.0
        self._callbacks: dict[int, list[Callable[[], None]]] = {}
        self._milliseconds: list[int] = []
        self._timer: asyncio.TimerHandle | None = None
        self._wakes_at = math.inf

    def call_at(self, when: float, callback: Callable[[], None]) -> None:
        millisecond = int(when * 1000 + 0.5)
        if callbacks := self._callbacks.get(millisecond):
            callbacks.append(callback)
            return
        self._callbacks[millisecond] = [callback]
        heapq.heappush(self._milliseconds, millisecond)
        if millisecond < self._wakes_at:
            self._set_timer()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._wakes_at = self._milliseconds[0]
        delay = self._wakes_at / 1000 - monotonic()
        self._timer = asyncio.get_running_loop().call_later(delay, self._run)

    def _run(self) -> None:
        self._timer, self._wakes_at = None, -math.inf
        started = monotonic()
        now = round(started * 1000)
        self.max_lag = max(self.max_lag, started - self._milliseconds[0] / 1000)
        # When behind, stop now and then so that the loop can still accept and read.
        while self._milliseconds and self._milliseconds[0] <= now and monotonic() < started + _LONGEST_RUN:
            for callback in self._callbacks.pop(heapq.heappop(self._milliseconds)):
                try:
                    callback()
                except Exception as error:  # as the loop would: the other streams go on
                    asyncio.get_running_loop().call_exception_handler(
                        {"message": f"Exception in callback {callback!r}", "exception": error}
                    )
        self._wakes_at = math.inf
        if self._milliseconds:
            self._set_timer()
