"""What makes the streams of one endpoint act together: one line to wait in, and one view of its state."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

import anyio

from ..chunks import Usage
from ..errors import ConfigError, RateLimited, StreamError, Unavailable
from ..runtime.tasks import Signal
from .health import Health
from .pace import Pace
from .quota import Announced, Quota
from .tickets import Ticket

# Until they are answered, only so many requests go out at once; the number doubles as time passes.
# It keeps a bad key or an unknown limit from meeting the whole job.
_OPENING_BURST = 32
_RECOVERY_BURST = 4
_DOUBLING = 0.1


class SharedLimits(Protocol):
    """The same limits, as several processes keep to them together."""

    @property
    def free(self) -> bool:
        """`admit` would do nothing."""

    async def admit(self, tokens: int) -> None:
        """Wait for the turn of a request that is expected to cost `tokens`."""

    def correct(self, expected: int, actual: int) -> None: ...

    def pause(self, until: float) -> None:
        """This process has met the endpoint's limit. `until` is on anyio's clock."""


@dataclass(slots=True, eq=False)
class _Waiter:
    stream: Hashable
    input_tokens: int
    max_tokens: int | None
    hold: bool
    called: anyio.Event | None = None
    outcome: Ticket | StreamError | None = None


class Limits:
    """The limits of one endpoint, shared by every source that is given this object.

    Besides keeping to `rpm` and `tpm`, it finds unannounced limits and holds streams through an
    outage. After `max_wait` seconds without an answer the waiting streams fail with `Unavailable`.
    """

    def __init__(self, *, rpm: float | None = None, tpm: float | None = None, max_wait: float = 120) -> None:
        for name, value in ("rpm", rpm), ("tpm", tpm), ("max_wait", max_wait):
            if value is not None and not value > 0:
                raise ConfigError(f"{name} must be above 0; got {value}")
        self.rpm, self.tpm, self.max_wait = rpm, tpm, max_wait
        self.shared: SharedLimits | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._backend: object = None
        self._issued_at = -math.inf
        self._requests = Quota(self.rpm or math.inf)
        self._tokens = Quota(self.tpm or math.inf)
        self._announced_requests = Announced("requests")
        self._announced_tokens = Announced("tokens")
        self._pace = Pace()
        self._health = Health(self.max_wait)
        self._line: OrderedDict[_Waiter, None] = OrderedDict()
        self._changed = Signal()
        self._issued = 0
        self._tokens_issued = 0
        self._typical_output = 256.0
        self._unanswered = 0
        self._burst = _OPENING_BURST
        self._burst_at = -math.inf

    @property
    def down(self) -> bool:
        """A request would be held for an outage, or fail unsent."""
        now = anyio.current_time()
        return self._health.halt(now) is not None or (self._health.down and now < self._health.free_at)

    @property
    def troubled(self) -> bool:
        """The endpoint is down, or limits us: no time for requests that are not needed."""
        return self._health.down or self._pace.rate is not None or bool(self._line)

    @property
    def throttled(self) -> bool:
        """The endpoint is known to serve requests, but at a limited rate."""
        return self._pace.rate is not None and self._health.has_served

    def halt(self) -> StreamError | None:
        """The error with which requests now fail unsent, if any."""
        return self._health.halt(anyio.current_time())

    async def admit(
        self, stream: Hashable, input_tokens: int = 0, max_tokens: int | None = None, *, hold: bool = True
    ) -> Ticket:
        """Wait for this request's turn. Every ticket must be handed back to `settle`.

        Without `hold`, an outage raises `Unavailable` at once, for a stream that has a fallback.
        """
        # Each run of trio has a clock of its own, on which our moments may lie hours ahead.
        backend = anyio.get_cancelled_exc_class()
        if self._backend not in (None, backend) or anyio.current_time() < self._issued_at:
            self._start_afresh()
        self._backend = backend
        waiter = _Waiter(stream, input_tokens, max_tokens, hold)
        if refusal := self._refusal(waiter):
            raise refusal
        self._line[waiter] = None
        try:
            if len(self._line) > 1:
                waiter.called = anyio.Event()
                await waiter.called.wait()
            outcome = waiter.outcome or await self._wait_at_front(waiter)
        except BaseException:
            if isinstance(waiter.outcome, Ticket):
                self.settle(waiter.outcome, None, None)
            raise
        finally:
            self._leave_line(waiter)
        if isinstance(outcome, Ticket):
            return outcome
        raise outcome

    async def _wait_at_front(self, waiter: _Waiter) -> Ticket | StreamError:
        while not (refusal := self._refusal(waiter)):
            tokens = self._expected_tokens(waiter)
            if (free_at := self._free_at(tokens)) <= anyio.current_time():
                if self.shared:
                    await self.shared.admit(tokens)
                return self._issue(waiter.stream, tokens)
            with anyio.move_on_at(free_at):
                await self._changed.wait()
        return refusal

    def _leave_line(self, waiter: _Waiter) -> None:
        """Serve all who need wait no longer. One a round would crawl, as a busy loop's rounds are long."""
        was_first = next(iter(self._line), None) is waiter
        self._line.pop(waiter, None)
        while was_first and self._line:
            first = next(iter(self._line))
            assert first.called
            first.called.set()
            first.outcome, tokens = self._refusal(first), self._expected_tokens(first)
            if first.outcome is None:
                if self._free_at(tokens) > anyio.current_time() or (self.shared and not self.shared.free):
                    return
                first.outcome = self._issue(first.stream, tokens)
            del self._line[first]

    def _refusal(self, waiter: _Waiter) -> StreamError | None:
        return self.halt() or (Unavailable("the endpoint is down") if not waiter.hold and self.down else None)

    def _expected_tokens(self, waiter: _Waiter) -> int:
        return waiter.input_tokens + int(min(self._typical_output, waiter.max_tokens or math.inf))

    def _free_at(self, tokens: int) -> float:
        free_at = max(
            self._requests.free_at,
            self._tokens.free_at,
            self._announced_requests.free_at(self._issued + 1),
            self._announced_tokens.free_at(self._tokens_issued + tokens),
            self._pace.free_at,
            self._health.free_at,
        )
        self._burst_at = max(self._burst_at, self._pace.paused_until)
        if self._unanswered < self._burst or self._health.down:
            return free_at
        return max(free_at, self._burst_at + math.log2((self._unanswered + 1) / self._burst) * _DOUBLING)

    def _issue(self, stream: Hashable, tokens: int) -> Ticket:
        now = anyio.current_time()
        if not self._unanswered:
            self._burst_at = now
        self._unanswered += 1
        self._issued += 1
        self._issued_at = now
        self._tokens_issued += tokens
        ticket = Ticket(self._issued, stream, now, tokens, self._tokens_issued)
        self._requests.spend(1, now)
        self._tokens.spend(tokens, now)
        self._pace.sent(ticket)
        self._health.sent(ticket)
        return ticket

    def read_headers(self, ticket: Ticket, headers: Mapping[str, str]) -> None:
        now = anyio.current_time()
        self._announced_requests.read(headers, ticket.serial, now)
        self._announced_tokens.read(headers, ticket.tokens_before, now)

    def served(self, ticket: Ticket) -> None:
        """The request's first chunk has come."""
        if self._health.down:
            self._burst, self._burst_at = _RECOVERY_BURST, anyio.current_time()
        else:
            self._burst = min(self._burst + 1, _OPENING_BURST)
        self._health.served(ticket)
        self._mark_answered(ticket)

    def settle(self, ticket: Ticket, usage: Usage | None, error: StreamError | None) -> None:
        """The request is over: finished, failed or cancelled."""
        now = anyio.current_time()
        if usage and usage.output_tokens and not error:
            self._correct(ticket, usage.total_tokens)
            self._typical_output += (usage.output_tokens - self._typical_output) / 4
        elif error and not ticket.answered:
            self._correct(ticket, 0)
        if error:
            limited = isinstance(error, RateLimited)
            if limited:
                self._pace.refused(ticket, error.retry_after, now)
                if self.shared and (self._pace.rate or self._pace.shut):  # pauses for noise would add up
                    self.shared.pause(self._pace.paused_until)
            self._health.failed(ticket, error, now, outage=not (limited or ticket.answered))
            if limited and self._pace.shut:
                self._health.trip(now)
        self._mark_answered(ticket)
        if not self._unanswered:
            self._health.all_answered(now)

    def _correct(self, ticket: Ticket, tokens: int) -> None:
        self._tokens.correct(ticket.tokens, tokens)
        if self.shared:
            self.shared.correct(ticket.tokens, tokens)

    def _mark_answered(self, ticket: Ticket) -> None:
        if not ticket.answered:
            ticket.answered = True
            self._unanswered -= 1
        self._changed.notify()
