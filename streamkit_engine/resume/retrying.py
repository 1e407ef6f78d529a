"""What follows a failed attempt on one route. It is the first of these that applies.

    a rate limit that all streams share          a retry, uncounted, for up to `max_wait` seconds
    another member of the pool is up             a retry there at once; uncounted if the request never ran
    the endpoint is at fault (health.py)         a retry, uncounted, which waits in line until the endpoint is
                                                 back
    the policy gives up                          the route has failed
    otherwise                                    a retry, after the policy's wait

A verdict on the endpoint may cost a probe. So a stream asks for one only if it is about to give up, or has
failed twice with no sign that the endpoint works. A failure that was counted is given back if an outage then
shows.
"""

import random

import anyio

from ..adapters.failures import classify
from ..errors import ConnectFailed, RateLimited, StreamError
from ..policies import Limits, Retry
from ..policies.retry import RetryCount
from ..policies.tickets import Ticket
from .source import Sink

_MOST_OUTAGES = 20  # for one stream; a request that crashes its server must not do so for ever
_REFUSAL_WAIT, _LONGEST_REFUSAL_WAIT = 0.2, 20.0  # seconds, under a shared limit that names no wait


class Retrying:
    """One stream's failures on one route."""

    def __init__(self, retry: Retry, limits: Limits | None, started_at: float, sink: Sink) -> None:
        self.avoid: set[int] = set()
        """The members of a pool that have failed since the last wait."""
        self._count = RetryCount(retry, started_at)
        self._limits, self._sink = limits, sink
        self._counted: Ticket | None = None  # the last failure, while it stands against the stream
        self._throttled_until: float | None = None
        self._refusals = 0
        self._outages: set[tuple[int, int]] = set()

    async def delay(self, ticket: Ticket | None, error: BaseException, *, gained: bool) -> float | None:
        """Seconds until the next attempt, or None to give up."""
        known, count, limits = classify(error), self._count, self._limits
        allowed = count.allows(error, anyio.current_time()) and not (known and known.fatal)
        if not (limits and ticket and known):
            return count.delay(error, gained=gained, excused=False) if allowed else None

        earlier, self._counted = self._counted, None
        if earlier and limits.met_outage(earlier) and self._excuses(earlier):
            count.forgive()
        throttled = isinstance(known, RateLimited) and self._within_throttle(limits, ticket)
        delay = count.delay(error, gained=gained, excused=throttled) if allowed else None
        counted = allowed and not throttled
        self.avoid.add(ticket.member)
        if delay is not None and limits.has_other_than(self.avoid):
            if counted and isinstance(known, RateLimited | ConnectFailed):
                count.forgive()
            return 0
        self.avoid.clear()
        if throttled and delay is not None:
            self._refusals += 1
            own_pace = min(
                _REFUSAL_WAIT * 1.5 ** min(self._refusals, 20), _LONGEST_REFUSAL_WAIT
            ) * random.uniform(0.5, 1)
            return delay or own_pace

        if known.retryable and delay is None and not (allowed and (count.failures > 1 or self._sink.patient)):
            return None  # the user wants no retry of this
        if (
            not (known.retryable or allowed)
            and ticket.prober
            and self._sink.is_alone
            and limits.is_alone(ticket)
        ):
            return None  # it has failed either way, and nobody else needs to know whose fault that was
        insist = delay is None or (earlier is not None and not limits.is_cleared(earlier))
        if await limits.is_endpoints_fault(ticket, known, insist=insist) and self._excuses(ticket):
            if counted:
                count.forgive()
            return _asked_wait(known, delay)
        if ticket.prober:
            known.fatal = False  # other requests get through
        self._counted = ticket if counted else None
        return delay

    def _within_throttle(self, limits: Limits, ticket: Ticket) -> bool:
        if not limits.is_throttled(ticket):
            return False
        now = anyio.current_time()
        self._throttled_until = self._throttled_until or now + limits.max_wait
        return now < self._throttled_until

    def _excuses(self, ticket: Ticket) -> bool:
        self._outages.add((ticket.member, ticket.outages))
        return len(self._outages) <= _MOST_OUTAGES


def _asked_wait(error: StreamError, delay: float | None) -> float:
    """In an outage the line holds the stream, so it waits by itself only if the provider said to."""
    return delay if delay and error.retry_after else 0
