"""Whose fault is a failure: the request's, or the endpoint's (which includes the account's)?

A status code does not tell, since 401, 402, 403, 429 and 500 are each sent for a single row. So the request
is blamed until there is evidence against the endpoint, and the only evidence is the failure of a neutral
probe: a tiny request that has no reason to fail.

    up -----a probe fails-----> down -----it is hopeless, or lasts `max_wait`-----> halted
    ^                             |                                                   |
    +------a trial succeeds-------+-------------------a trial succeeds----------------+

up       Requests go. Failures in a row, or one that a stream cannot get over, make us send a probe.
down     Requests wait, and the failures that led here cost no attempts. One trial goes now and then. Most
         trials are probes, but some are real requests, in case it is only probes that this endpoint dislikes.
halted   As down, but requests fail unsent, unless they are patient. After `_HALT` seconds they wait for one
         more trial.

A request that fails is cleared, which means that the fault was its own, once a later one has got further.

Some sources have no probe. For them the evidence is weaker: a refused key or a spent quota is believed at
once, and so are `_STREAK` different streams that fail in a row, each for the first time.
"""

import math
from logging import INFO, WARNING

from ..chunks import Error
from ..errors import ConnectFailed, ProtocolError, ProviderError, RateLimited, StreamError, Unavailable
from ..runtime.log import log
from .tickets import Streak, Suspects, Ticket

_STREAK = 8  # at a failure rate of 30%, so many in a row come by chance once in 15,000 requests
_FIRST_CONTACT = 3.0  # seconds that an endpoint which has never answered may take to come up
_FIRST_GAP, _LAST_GAP = 0.25, 2.0  # seconds between trials, doubling
_OTHER_KIND_EVERY = 4  # trials
_TRUSTED = 1.0  # seconds after a good probe, in which a streak calls for no other
_HALT = 10.0


def may_be_the_endpoints(error: StreamError) -> bool:
    """Whether an endpoint, a key or an account that is in a bad way could cause this."""
    return error.retryable or error.fatal or _is_wrong_address(error)


def _is_wrong_address(error: StreamError) -> bool:
    return isinstance(error, ConnectFailed) or error.status in (403, 404, 405)


class Health:
    def __init__(self, max_wait: float) -> None:
        self.down = False
        self.outages = 0
        self.cause: Error | None = None
        """The latest failure that was held against the endpoint."""
        self.free_at = -math.inf
        """When the next trial may go."""
        self.has_served = False
        self.probing = False
        self.suspected = False
        """A probe is wanted."""
        self._max_wait = max_wait
        self._streak, self._suspects = Streak(_STREAK), Suspects()
        self._issued = self._last_served = self._last_finished = 0  # serials
        self._changed = 0  # requests up to this serial say nothing about the present state
        self._trials = 0
        self._cuts = False  # the outage lets replies begin, so only a whole one ends it
        self._has_answered = False
        self._failing_since: float | None = None
        self._failed_at = self._trusted_until = self._halted_until = -math.inf
        self._charge: Error | None = None  # the failure that the next probe is to explain
        self._refusal: Error | None = None  # with no probe: what several streams met before any was served
        self._halt: Error | None = None

    def halt(self, now: float) -> StreamError | None:
        """The error with which requests fail unsent, if there is no use in sending them."""
        return self._halt.exception() if self._halt and now < self._halted_until else None

    def blames_endpoint(self, ticket: Ticket) -> bool:
        return self.down or self.outages != ticket.outages

    def explains(self, error: StreamError) -> bool:
        """Whether the latest outage accounts for the failure. It does not for a refusal of another kind."""
        return error.retryable or (self.cause is not None and self.cause.status == error.status)

    def clears(self, ticket: Ticket) -> bool:
        return (self._last_finished if ticket.served else self._last_served) > ticket.failed_after

    def probe_is_due(self, now: float, *, must_be_neutral: bool) -> bool:
        if self.probing or now < self.free_at:
            return False
        if not self.down:
            return self.suspected
        # Under a rate limit a refused request costs nothing, and a probe could use up the only one allowed.
        limited = self.cause is not None and self.cause.kind == RateLimited.__name__
        return must_be_neutral or limited == (self._trials % _OTHER_KIND_EVERY == _OTHER_KIND_EVERY - 1)

    def suspect(self, error: StreamError) -> None:
        self.suspected, self._charge = True, Error.of(error)

    def sent(self, ticket: Ticket) -> None:
        self._issued = ticket.serial
        if ticket.stream is None:
            self.probing, self.suspected = True, False
        if self.down:
            self._trials += 1
            self.free_at = ticket.sent_at + min(_FIRST_GAP * 2 ** min(self._trials, 9), _LAST_GAP)

    def served(self, ticket: Ticket) -> None:
        self._suspects.streams.pop(ticket.stream, None)
        self._last_served = max(self._last_served, ticket.serial)
        self._has_answered = self.has_served = True
        if not self._cuts:
            self._recover(ticket)

    def finished(self, ticket: Ticket, now: float) -> None:
        self._last_finished = max(self._last_finished, ticket.serial)
        self._recover(ticket)
        if ticket.stream is None:
            self._last_served = max(self._last_served, ticket.serial)
            self.suspected, self._trusted_until = False, now + _TRUSTED

    def _recover(self, ticket: Ticket) -> None:
        self._failing_since = None  # an endpoint that is working off a queue is not given up
        doubted, self._refusal = self._refusal is not None, None
        if self.down and (ticket.serial > self._changed or (doubted and not self._halt)):
            log(INFO, "endpoint.up")
            self.down = self._cuts = False
            self.free_at, self._changed, self._halt = -math.inf, self._issued, None
            self._suspects.streams.clear()

    def failed(self, ticket: Ticket, error: StreamError, now: float) -> None:
        ticket.failed_after = self._issued
        self._has_answered |= isinstance(error, ProviderError)
        if ticket.stream is None:
            self._probe_failed(ticket, error, now)
        elif ticket.prober is None:
            self._failed_with_no_probe(ticket, error, now)
        elif not isinstance(error, RateLimited) and self._streak.add(ticket) and now > self._trusted_until:
            self.suspect(error)

    def shut(self, ticket: Ticket, error: StreamError, now: float) -> None:
        """Nothing at all gets past a rate limit."""
        if ticket.prober:
            self.suspect(error)
        else:
            self._trip(error, now)

    def _probe_failed(self, ticket: Ticket, error: StreamError, now: float) -> None:
        explains_anything = error.retryable and not isinstance(error, RateLimited)
        if not (explains_anything or self._fails_alike(error)):
            self.finished(ticket, now)  # it answers, and what it has against the probe is another matter
        elif error.fatal:
            self._stop(error, now)
        elif not (error.retryable or self.has_served):
            self._stop(error, now, "refuses every request")
        else:
            self._cuts = ticket.served
            self._trip(error, now)
            self._keep_failing(ticket, error, now)

    def _fails_alike(self, error: StreamError) -> bool:
        charge = self._charge
        if charge is None or charge.status != error.status:
            return False
        return may_be_the_endpoints(error) or (not self.has_served and charge.message == error.message)

    def _failed_with_no_probe(self, ticket: Ticket, error: StreamError, now: float) -> None:
        if error.fatal:
            self._stop(error, now)
        elif not error.retryable:
            if _is_wrong_address(error) and not self.has_served and (self._streak.add(ticket) or self.down):
                self._refusal = Error.of(error)
                self._trip(error, now)
        elif ticket.serial > self._changed and not ticket.served:
            is_news = not isinstance(error, RateLimited)
            if is_news and self._streak.add(ticket, counts=self._suspects.is_first_failure(ticket)):
                self._trip(error, now)
            self._keep_failing(ticket, error, now)

    def all_answered(self, now: float) -> None:
        """Refusals come back sooner than answers, so only now is it known that there were no answers."""
        if self._refusal is not None:
            self._stop(self._refusal.exception(), now, "refuses every request")
            self._refusal = None

    def _keep_failing(self, ticket: Ticket, error: StreamError, now: float) -> None:
        if self._failing_since is None or ticket.sent_at > self._failed_at + max(
            self._max_wait, 2 * _LAST_GAP
        ):
            self._failing_since = ticket.sent_at
        elif not self._has_answered and (self.down or isinstance(error, ConnectFailed)):
            if now > self._failing_since + _FIRST_CONTACT:
                self._stop(error, now, "has never answered")
        elif not self._has_answered and isinstance(error, ProtocolError) and len(self._suspects.streams) > 1:
            if now > self._failing_since + _FIRST_CONTACT:  # too few streams run to make a streak
                self._refusal = Error.of(error)
        elif self.down and now > self._failing_since + self._max_wait:
            self._stop(error, now, f"has failed for {self._max_wait:g} s")
        self._failed_at = now

    def _trip(self, error: StreamError, now: float) -> None:
        self.cause = Error.of(error)
        if not self.down:
            log(WARNING, "endpoint.down")
            self.down, self._changed, self._trials = True, self._issued, 0
            self.outages += 1
            self.free_at = now + _FIRST_GAP

    def _stop(self, error: StreamError, now: float, verdict: str | None = None) -> None:
        self._trip(error, now)
        if verdict:
            error = Unavailable(f"the endpoint {verdict}: {error}")
        if now >= self._halted_until:
            log(WARNING, "endpoint.halted", error=type(error).__name__, status=error.status)
        self._halt, self._halted_until = Error.of(error), now + _HALT
