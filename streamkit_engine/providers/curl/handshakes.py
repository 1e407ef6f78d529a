"""Requests take turns to connect.

Thousands of handshakes at once would all crawl, run into the connect limit together, and leave
their buffers behind as holes in memory.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator

from .transfer import Transfer

_AT_ONCE = 128
_PATIENCE = 2.0  # seconds without a free place, after which the delay is the host's and not ours


class Handshakes:
    def __init__(self) -> None:
        self._waiting: OrderedDict[Transfer, None] = OrderedDict()
        self._under_way: set[Transfer] = set()
        self._stuck_at = -math.inf

    @property
    def deadline(self) -> float:
        """When to call `admit` at the latest."""
        if not self._waiting:
            return math.inf
        # A pooled connection frees its place as it starts, with no event on a socket to say so.
        return self._stuck_at if len(self._under_way) >= _AT_ONCE else -math.inf

    def join(self, transfer: Transfer) -> None:
        self._waiting[transfer] = None

    def is_connecting(self, transfer: Transfer) -> bool:
        return transfer in self._under_way

    def leave(self, transfer: Transfer) -> None:
        """It has connected, or ended."""
        self._waiting.pop(transfer, None)
        self._under_way.discard(transfer)

    def admit(self, now: float) -> Iterator[Transfer]:
        """Those that may connect now. One that is not taken from the iterator keeps its place."""
        stuck = len(self._under_way) >= _AT_ONCE and now >= self._stuck_at
        while self._waiting and (stuck or len(self._under_way) < _AT_ONCE):
            transfer, _ = self._waiting.popitem(last=False)
            self._under_way.add(transfer)
            self._stuck_at = now + _PATIENCE
            yield transfer
