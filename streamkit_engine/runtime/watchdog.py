"""One timer for many deadlines.

A request's deadline moves at least three times and hardly ever comes, and each move of a timer costs as much
as decoding three tokens. Here a deadline is a number, which is looked at when the earliest one may have come.
"""

import math
from typing import Protocol

import anyio

_REST = 2e-6  # seconds between two looks, for each deadline; it bounds our share of the core


class Watched(Protocol):
    due: float
    scope: anyio.CancelScope


class Watchdog:
    """It cancels the scope of each of `watched` when that is due. Tell `look_by` of an earlier deadline."""

    def __init__(self) -> None:
        self.watched: set[Watched] = set()
        self._nap = anyio.CancelScope()
        self._life = anyio.CancelScope(shield=True)
        self.looks_at = math.inf

    def look_by(self, moment: float) -> None:
        if moment < self.looks_at:
            self.looks_at = self._nap.deadline = moment

    def stop(self) -> None:
        self._life.cancel()

    async def run(self) -> None:
        """Until `stop`, which no outer cancellation replaces."""
        with self._life:
            while True:
                with anyio.move_on_at(self.looks_at) as self._nap:
                    await anyio.sleep_forever()
                now = anyio.current_time()
                for each in [each for each in self.watched if each.due <= now]:
                    each.due = math.inf
                    each.scope.cancel()
                earliest = min((each.due for each in self.watched), default=math.inf)
                self.looks_at = max(earliest, now + len(self.watched) * _REST)
