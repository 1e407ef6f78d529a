"""One endpoint as its limits see it: when it can take the next request, and how loaded it is."""

import math
from collections.abc import Hashable, Mapping

from ..errors import RateLimited, StreamError
from ..runtime.tasks import Signal
from .health import Health
from .pace import Pace
from .quota import Announced, Quota
from .tickets import Prober, Ticket

# Until they are answered, only so many requests go out at once, and the number doubles as time passes. That
# keeps a bad key or an unknown limit from meeting the whole job, and an endpoint that is back from being
# stormed.
_OPENING_BURST = 32
_RECOVERY_BURST = 4
_DOUBLING = 0.1  # seconds
# Each answer allows one more, until a request fails or there has been none for this many seconds.
_QUIET = 1.0


class Member:
    def __init__(self, index: int, rpm: float | None, tpm: float | None, max_wait: float) -> None:
        self.index = index
        self.pace = Pace()
        self.health = Health(max_wait)
        self.evidence = Signal()
        """Something has come that may clear a request, or convict the endpoint."""
        self.issued = 0
        self.issued_at = -math.inf
        self.in_flight = 0
        self._requests, self._tokens = Quota(rpm or math.inf), Quota(tpm or math.inf)
        self._has_quota = bool(rpm or tpm)
        self._announced_requests, self._announced_tokens = Announced("requests"), Announced("tokens")
        self._tokens_issued = 0
        self._unanswered = 0
        self._burst = _OPENING_BURST
        self._burst_at = -math.inf

    def free_at(self, tokens: int) -> float:
        """When a request of so many tokens may go."""
        health = self.health
        if health.probing and not (health.has_served or health.down):
            return math.inf
        free_at = max(
            self._requests.free_at,
            self._tokens.free_at,
            self._announced_requests.free_at(self.issued + 1),
            self._announced_tokens.free_at(self._tokens_issued + tokens),
            self.pace.free_at,
            health.free_at,
        )
        if self._unanswered < self._burst or health.down:
            return free_at
        self._burst_at = max(self._burst_at, self.pace.paused_until)
        return max(free_at, self._burst_at + math.log2((self._unanswered + 1) / self._burst) * _DOUBLING)

    def issue(self, stream: Hashable, tokens: int, prober: Prober | None, now: float) -> Ticket:
        if not self._unanswered:
            self._burst_at = now
            if now > self.issued_at + _QUIET:
                self._burst = min(self._burst, _OPENING_BURST)
        self._unanswered += 1
        self.in_flight += 1
        self.issued += 1
        self.issued_at = now
        self._tokens_issued += tokens
        ticket = Ticket(
            self.index, self.issued, stream, now, tokens, self._tokens_issued, self.health.outages, prober
        )
        if self._has_quota:
            self._requests.spend(1, now)
            self._tokens.spend(tokens, now)
        self.pace.sent(ticket)
        self.health.sent(ticket)
        return ticket

    def read_headers(self, ticket: Ticket, headers: Mapping[str, str], now: float) -> None:
        self._announced_requests.read(headers, ticket.serial, now)
        self._announced_tokens.read(headers, ticket.tokens_before, now)

    def served(self, ticket: Ticket, now: float) -> None:
        ticket.served = True
        self._unanswered -= 1
        if self.health.down:
            self._burst, self._burst_at = _RECOVERY_BURST, now
        elif self._burst < max(_OPENING_BURST, 2 * self.in_flight):
            self._burst += 1
        if ticket.stream is not None:  # a probe proves nothing until it is whole
            self.health.served(ticket)
            self.pace.served(ticket, now)
        self.evidence.notify()

    def settle(self, ticket: Ticket, error: StreamError | None, done: bool, now: float) -> None:
        health = self.health
        self.in_flight -= 1
        self._unanswered -= not ticket.served
        if ticket.stream is None:
            health.probing = False
            if done:
                health.served(ticket)
        if done:
            health.finished(ticket, now)
        elif error:
            self._burst = min(self._burst, _OPENING_BURST)
            health.failed(ticket, error, now)
            if isinstance(error, RateLimited):
                self.pace.refused(ticket, error.retry_after, now)
                if self.pace.shut and ticket.stream is not None:
                    health.shut(ticket, error, now)
        if not self._unanswered:
            health.all_answered(now)
        if done or ticket.stream is None:
            self.evidence.notify()

    def correct(self, expected: int, actual: int) -> None:
        if self._has_quota:
            self._tokens.correct(expected, actual)
