"""Find a rate limit that nobody announced.

At two moments of refusal the provider's allowance was empty, so what passed between them is its
rate. We send just under that, then creep above it, ever faster, to notice when it has been lifted.

Some refusals have nothing to do with our rate. Slowing down for each of those would bring a job to
a halt, so only a streak of refusals sets a rate, and one that slowing down does not cure is dropped.
"""

import math
from collections import deque

from .tickets import Streak, Ticket

_DEFAULT_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
_STREAK = 4
_STRIKES = 3


class Pace:
    def __init__(self) -> None:
        self.rate: float | None = None
        """Requests a second that the endpoint was last seen to take."""
        self.paused_until = -math.inf
        self.shut = False
        """Nothing at all passed between the last two refusals."""
        self._next_at = -math.inf
        self._streak = Streak(_STREAK)
        self._recent: deque[float] = deque()  # when the requests of the last second were sent
        self._issued = 0
        self._slowed = 0  # requests up to this serial left before we last slowed down
        self._refused = 0  # since then
        self._empty_at: float | None = None  # None once we have sent less than we might have
        self._plateau = 1.0  # seconds from a pause until the pace is back at `rate`
        self._strikes = 0
        self._noise_until = -math.inf

    @property
    def free_at(self) -> float:
        return max(self.paused_until, self._next_at)

    def sent(self, ticket: Ticket) -> None:
        now = ticket.sent_at
        self._issued = ticket.serial
        self._recent.append(now)
        while self._recent[0] < now - 1:
            self._recent.popleft()
        if self.rate is None:
            return
        if now > self.free_at + 5:
            self._empty_at = None
        factor = self._factor(now)
        if factor > 50:
            self.rate = None
        else:
            self._next_at = max(self._next_at, now - 0.05) + 1 / (self.rate * factor)

    def refused(self, ticket: Ticket, retry_after: float | None, now: float) -> None:
        pause = min(retry_after or _DEFAULT_PAUSE, _LONGEST_PAUSE)
        in_streak = self._streak.add(ticket)
        self.shut = False
        if ticket.serial <= self._slowed:
            return
        self._refused += 1
        if in_streak or (self.rate is not None and self._factor(ticket.sent_at) >= 1):
            self._strikes = 0
        elif self.rate is not None and self._strikes < _STRIKES:
            self._strikes += 1
        else:
            self.rate = None
            if now >= self._noise_until:  # so noise costs at most a tenth of the time
                self.paused_until = now + pause
                self._noise_until = now + 10 * pause
            return
        self._measure(ticket, pause)
        self._slowed, self._refused, self._empty_at = self._issued, 0, now
        self.paused_until = max(self.paused_until, now + pause)

    def _measure(self, ticket: Ticket, pause: float) -> None:
        passed = ticket.serial - self._slowed - self._refused
        if passed <= 0:
            self.shut = True
            return
        if self.rate is None or self._empty_at is None:
            lately = len(self._recent) - (self._issued - ticket.serial) - _STREAK
            rate = max(min(passed, lately), 1) / max(pause, 1)
        else:
            rate = passed / max(ticket.sent_at - self._empty_at, pause)
        # Stay long near a rate that two measurements agree on; test a first guess soon.
        agreed = self.rate is not None and 0.75 < rate / self.rate < 1.33
        self._plateau = max(pause, 1 / rate, 0.5) * (12 if agreed else 1.5)
        self.rate = rate

    def _factor(self, now: float) -> float:
        """0.95 after a pause, 1 at the plateau, then doubling with each further plateau."""
        progress = max(now - self.paused_until, 0) / self._plateau - 1
        return 1 + 0.05 * progress**3 if progress < 1 else 1.05 * 2 ** min(progress - 1, 10)
