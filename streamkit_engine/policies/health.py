"""Whether an endpoint is up, down or hopeless."""

import math
from collections.abc import Hashable
from logging import INFO, WARNING

from ..chunks import Error
from ..errors import ConnectFailed, ProtocolError, ProviderError, StreamError, Unavailable
from ..runtime.log import log
from .tickets import Streak, Ticket

_STREAK = 8
_SUSPECTS = 4096
_FIRST_CONTACT = 3.0  # how long an endpoint that has never answered may take to come up
_FIRST_PROBE = 0.25
_LAST_PROBE = 2.0
_HALT = 10.0  # then one request may try again, so that a long-lived worker recovers


class Health:
    def __init__(self, max_wait: float) -> None:
        self.down = False
        """Only probes may go."""
        self.free_at = -math.inf
        self._max_wait = max_wait
        self._streak = Streak(_STREAK)
        # Streams that have failed since their last answer. Their retries fail together at the end of a
        # job if their prompts are the cause, so only a first failure is a sign of an outage.
        self._suspects: dict[Hashable, None] = {}
        self._issued = 0
        self._changed = 0  # requests up to this serial say nothing about the present state
        self._probe_gap = _FIRST_PROBE
        self._has_answered = False
        self.has_served = False
        self._failing_since: float | None = None
        self._failed_at = -math.inf
        self._refusal: str | None = None  # that several streams met before any was served
        self._halt: Error | None = None
        self._halted_until = -math.inf

    def halt(self, now: float) -> StreamError | None:
        """The error with which requests fail unsent, if there is no use in sending them."""
        return self._halt.exception() if self._halt and now < self._halted_until else None

    def sent(self, ticket: Ticket) -> None:
        self._issued = ticket.serial
        if self.down:
            self._probe_gap = min(self._probe_gap * 2, _LAST_PROBE)
            self.free_at = ticket.sent_at + self._probe_gap

    def served(self, ticket: Ticket) -> None:
        self._suspects.pop(ticket.stream, None)
        doubted = self._refusal is not None
        self._has_answered, self.has_served, self._refusal = True, True, None
        if ticket.serial > self._changed or (doubted and not self._halt):
            self._failing_since = None
            if self.down:
                log(INFO, "endpoint.up")
                self.down, self.free_at, self._changed, self._halt = False, -math.inf, self._issued, None
                self._suspects.clear()

    def trip(self, now: float) -> None:
        if not self.down:
            log(WARNING, "endpoint.down")
            self.down, self._changed, self._probe_gap = True, self._issued, _FIRST_PROBE
            self.free_at = now + _FIRST_PROBE

    def failed(self, ticket: Ticket, error: StreamError, now: float, *, outage: bool) -> None:
        """`outage`: it failed before its first chunk, and not for a rate limit."""
        if error.fatal:
            self._stop(error, now)
        elif not error.retryable:
            wrong_address = isinstance(error, ConnectFailed) or error.status in (403, 404, 405)
            if wrong_address and not self.has_served and (self._streak.add(ticket) or self.down):
                self._refusal = str(error)
                self.trip(now)
        elif ticket.serial > self._changed:
            if outage and self._streak.add(ticket, counts=self._is_first_failure(ticket)):
                self.trip(now)
            if not ticket.answered:
                self._keep_failing(ticket, error, now)

    def all_answered(self, now: float) -> None:
        """Refusals come back sooner than answers, so only now is it known that there were no answers."""
        if self._refusal is not None:
            self._stop(Unavailable(f"the endpoint refuses every request: {self._refusal}"), now)
            self._refusal = None

    def _is_first_failure(self, ticket: Ticket) -> bool:
        first = ticket.stream not in self._suspects
        self._suspects[ticket.stream] = None
        if len(self._suspects) > _SUSPECTS:
            del self._suspects[next(iter(self._suspects))]
        return first

    def _keep_failing(self, ticket: Ticket, error: StreamError, now: float) -> None:
        self._has_answered |= isinstance(error, ProviderError)
        if self._failing_since is None or ticket.sent_at > self._failed_at + self._max_wait:
            self._failing_since = ticket.sent_at
        elif not self._has_answered and (self.down or isinstance(error, ConnectFailed)):
            if now > self._failing_since + _FIRST_CONTACT:
                self._stop(Unavailable(f"the endpoint has never answered: {error}"), now)
        elif not self._has_answered and isinstance(error, ProtocolError) and len(self._suspects) > 1:
            if now > self._failing_since + _FIRST_CONTACT:  # too few streams run to make a streak
                self._refusal = str(error)
        elif self.down and now > self._failing_since + self._max_wait:
            self._stop(Unavailable(f"the endpoint has failed for {self._max_wait:g} s: {error}"), now)
        self._failed_at = now

    def _stop(self, error: StreamError, now: float) -> None:
        if now >= self._halted_until:
            log(WARNING, "endpoint.halted", error=type(error).__name__, status=error.status)
        self.trip(now)
        self._halt, self._halted_until = Error.of(error), now + _HALT
