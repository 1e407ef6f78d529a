"""The concurrency cap and the line in front of it."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any

Place = list[Any]
"""Rank, arrival, and what to call with a slot; None once that has been called or withdrawn."""


class Slots:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.taken = 0
        self.waiting = 0
        self._line: list[Place] = []
        self._arrivals = itertools.count()

    def join(self, start: Callable[[], None], priority: float) -> Place:
        place = [-priority, next(self._arrivals), start]
        heapq.heappush(self._line, place)
        self.waiting += 1
        return place

    def withdraw(self, place: Place) -> None:
        if place[2] is not None:
            place[2] = None
            self.waiting -= 1
        if len(self._line) > 2 * self.waiting + 64:
            self._line = [place for place in self._line if place[2] is not None]
            heapq.heapify(self._line)

    @property
    def free(self) -> float:
        return math.inf if self.limit is None else self.limit - self.taken

    def fill(self) -> None:
        while self._line and self.free > 0:
            place = heapq.heappop(self._line)
            start, place[2] = place[2], None
            if start is not None:
                self.waiting -= 1
                self.taken += 1
                start()
