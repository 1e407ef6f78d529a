"""Find a rate limit that nobody announced.

What passed between two refusals tells the rate. We send just under it, then creep above it, ever
faster, to notice when it has been lifted.

Some refusals have nothing to do with our rate. Slowing down for each of those would bring a job to
a halt, so only a streak of refusals sets a rate, and one that slowing down does not cure is dropped. In the
same way one stream's Retry-After is its own, and pauses the others only if it is news and part of a streak.
"""

import math
from bisect import bisect_left, bisect_right
from collections import deque

from .tickets import Streak, Suspects, Ticket

_DEFAULT_PAUSE = 0.5  # seconds
_LONE_PAUSE = 1.0  # the most that a single refusal can hold the others
_LONGEST_PAUSE = 60.0  # rate limits go by the minute; a longer Retry-After is about something else
_STREAK = 4  # different streams refused in a row
_STRIKES = 4  # refusals under the rate, after which the rate is not their cause
_LIFTED = 50  # times the old rate


class Pace:
    def __init__(self) -> None:
        self.rate: float | None = None
        """Requests a second that the endpoint was last seen to take."""
        self.paused_until = -math.inf
        self.shut = False
        """Nothing at all passed between the last two refusals."""
        self._next_at = -math.inf
        self._streak = Streak(_STREAK)
        self._recent: deque[float] = deque()  # when the last minute's requests were sent
        self._issued = 0
        self._slowed = 0  # requests up to this serial left before we last slowed down
        self._refused = 0  # since then
        self._slowed_at: float | None = None  # None once we have sent less than we might have
        self._plateau = 1.0  # seconds from a pause until the pace is back at `rate`
        self._strikes = 0  # refusals in a row that came although we kept under `rate`
        self._suspects = Suspects()
        self._passing_until = -math.inf

    @property
    def free_at(self) -> float:
        return max(self.paused_until, self._next_at)

    def sent(self, ticket: Ticket) -> None:
        now = ticket.sent_at
        self._issued = ticket.serial
        self._recent.append(now)
        while self._recent[0] < now - _LONGEST_PAUSE:
            self._recent.popleft()
        if self.rate is None:
            return
        if now > self.free_at + 5:
            self._slowed_at = None
        if (factor := self._factor(now)) > _LIFTED:
            self.rate = None
        else:
            self._next_at = max(self._next_at, now - 0.05) + 1 / (self.rate * factor)

    def served(self, ticket: Ticket, now: float) -> None:
        if ticket.stream in self._suspects.streams:
            del self._suspects.streams[ticket.stream]
            self._passing_until = now + _LONGEST_PAUSE

    def limits_all(self, now: float) -> bool:
        """Refusals are the endpoint's doing: it has a rate, or has lately served a stream that it refused."""
        return self.rate is not None or now < self._passing_until

    def refused(self, ticket: Ticket, retry_after: float | None, now: float) -> None:
        in_streak, is_news = self._streak.add(ticket), self._suspects.is_first_failure(ticket)
        pause = retry_after or _DEFAULT_PAUSE
        if not (in_streak and is_news and pause <= _LONGEST_PAUSE):
            pause = min(pause, _LONE_PAUSE)
        self.shut = False
        if ticket.serial <= self._slowed:
            return
        self._refused += 1
        if self.rate is not None:
            self._strikes = 0 if self._factor(ticket.sent_at) > 1.01 else self._strikes + 1
        if not in_streak and (self.rate is None or self._strikes > _STRIKES):
            self.rate, self._strikes = None, 0
            return
        # An unpaced burst has filled the limiter's whole window. And a Retry-After may be just the time
        # to the next single request, after which a refusal would come too soon to measure anything.
        pause = max(pause, 1 if self.rate is None else _DEFAULT_PAUSE)
        passed = ticket.serial - self._slowed - self._refused
        self.shut = passed <= 0
        if not self.shut:
            self._adopt(self._measure(ticket, passed, window=max(pause, 1)), pause)
        self._slowed, self._refused, self._slowed_at = self._issued, 0, now
        self.paused_until = max(self.paused_until, now + pause)

    def _measure(self, ticket: Ticket, passed: int, window: float) -> float:
        sent = bisect_right(self._recent, ticket.sent_at) - bisect_left(self._recent, ticket.sent_at - window)
        lately = max(min(passed, sent - self._refused), 1) / window
        if self.rate is None or self._slowed_at is None:
            return lately
        # The average is right if allowance builds up during a pause, and too low if that is lost.
        average = passed / max(ticket.sent_at - self._slowed_at, window)
        if self._strikes > 1:
            return average
        too_fast = self.rate * self._factor(ticket.sent_at)
        return max(average, min(lately, 0.93 * too_fast), 0.8 * self.rate)

    def _adopt(self, rate: float, pause: float) -> None:
        """Stay long near a rate that two measurements agree on; test a first guess soon."""
        agreed = self.rate is not None and 0.85 < rate / self.rate < 1.2
        self._plateau = max(10 * pause, 40 / rate) if agreed else max(pause, 3 / rate, 1)
        self.rate = rate

    def _factor(self, now: float) -> float:
        """0.97 after a pause, 1 at the plateau, 1.1 well past it, and from there it doubles."""
        elapsed = max(now - self.paused_until, 0)
        doublings = max(elapsed - 2.5 * self._plateau, 0) / (1 + self._plateau / 5)
        return (1 + 0.03 * min(elapsed / self._plateau - 1, 1.5) ** 3) * math.exp2(min(doublings, 10))
