"""One `rpm` and one `tpm` for all workers of a model, and the pauses that any of them finds."""

import math

import anyio

from ..policies import Limits
from ..policies.quota import Quota
from .fleet import Fleet

_MICRO = 10**6


class FleetLimits:
    """A `SharedLimits` on Redis. With no limit set, a request does not wait for Redis.

    The limits are each member's, so a pool shares their sum. Each worker spreads its part over the members.
    """

    def __init__(self, fleet: Fleet, model: str, limits: Limits) -> None:
        self._fleet, self._model = fleet, model
        self._limited = bool(limits.rpm or limits.tpm)
        members = limits.size or 1
        self._requests = Quota((limits.rpm or math.inf) * members)
        self._tokens = Quota((limits.tpm or math.inf) * members)
        self._correction = 0.0
        self._pause_found = 0.0
        self._paused_until = 0.0

    @property
    def free(self) -> bool:
        return not self._limited and self._paused_until <= anyio.current_time()

    async def admit(self, tokens: int) -> None:
        await self._wait_out_pause()
        if self._limited:
            turn = await self.exchange(self._requests.seconds(1), self._tokens.seconds(tokens))
            await anyio.sleep(turn)
            await self._wait_out_pause()

    async def _wait_out_pause(self) -> None:
        while self._paused_until > anyio.current_time():
            await anyio.sleep_until(self._paused_until)

    def correct(self, expected: int, actual: int) -> None:
        self._correction += self._tokens.seconds(actual) - self._tokens.seconds(expected)

    def pause(self, until: float) -> None:
        self._pause_found = until

    async def exchange(self, request: float = 0, tokens: float = 0) -> float:
        """Tell Redis what has been learnt here, and learn of pauses. Returns the seconds to a turn."""
        correction, self._correction = self._correction, 0
        amounts = (request, tokens, correction, max(self._pause_found - anyio.current_time(), 0))
        turn, paused = await self._fleet.call(
            "limits", self._model, bool(request or tokens), *(round(each * _MICRO) for each in amounts)
        )
        self._paused_until = anyio.current_time() + paused / _MICRO
        return float(turn / _MICRO)
