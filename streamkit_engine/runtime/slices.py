"""Share the event loop between sources that never really await."""

import math

from .tasks import TICK

_SHORTEST = 50e-6  # seconds; any less, and switching would cost more than the work


class TimeSlices:
    """Who has the loop, and until when. `streams` is how many share it."""

    __slots__ = ("ends_at", "holder", "streams")

    def __init__(self) -> None:
        self.streams = 0
        self.holder = 0
        self.ends_at = math.inf

    def begin(self, holder: int, now: float) -> None:
        # A timer needs a few rounds of the loop to wake its task, and they must all fit in a tick.
        self.holder, self.ends_at = holder, now + max(TICK / 8 / (self.streams or 1), _SHORTEST)
