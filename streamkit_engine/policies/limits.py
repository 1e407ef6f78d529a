"""What makes the streams of an endpoint or a pool act together: one line, and one view of its state.

- Requests leave the line in order. Only the one at the front watches the clock; as it leaves, it lets through
  all who need wait no longer.
- A request goes to a member that is free: its quotas (quota.py), its pace (pace.py) and its health
  (health.py) all allow it. Of several, balance.py chooses.
- Every ticket is settled, once.
- There is no task of our own. Probes are started by the requests that pass, and by those that wait for a
  verdict.
"""

import math
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import anyio

from ..chunks import Usage
from ..errors import ConfigError, RateLimited, StreamError, Unavailable
from ..runtime.tasks import Signal, loop_clock
from .balance import Balance
from .health import may_be_the_endpoints
from .member import Member
from .tickets import Prober, Ticket

_OTHERS_FIRST = 0.5  # seconds for which a doubt waits for other requests to settle it, which costs nothing
_PROBE_TOKENS = 32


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
class Applicant:
    """One stream, as it asks for each of its tickets."""

    input_tokens: int = 0
    max_tokens: int | None = None
    prober: Prober | None = None
    has_fallback: bool = False
    """It is turned away during an outage, at once."""
    patient: bool = False
    """It waits even while the endpoint is halted."""
    prefixes: Sequence[Hashable] = ()
    avoid: Collection[int] = ()
    """Members that it takes only if no other is up."""
    only: int | None = None
    """The one member that it can use."""


@dataclass(slots=True, eq=False)
class _Place:
    applicant: Applicant
    called: anyio.Event | None = None
    outcome: Ticket | StreamError | None = None


class Limits:
    """The limits of one endpoint. Give the same object to all clients and sources that use that endpoint.

    Besides keeping to known limits, it finds unannounced ones and holds streams through an outage. In a pool,
    each member has these limits to itself.

    Args:
        rpm: Requests a minute.
        tpm: Tokens a minute, input and output together.
        max_wait: Seconds of outage after which the waiting streams fail with `Unavailable`.
    """

    def __init__(self, *, rpm: float | None = None, tpm: float | None = None, max_wait: float = 120) -> None:
        for name, value in ("rpm", rpm), ("tpm", tpm), ("max_wait", max_wait):
            if value is not None and not value > 0:
                raise ConfigError(f"{name} must be above 0; got {value}")
        self.rpm, self.tpm, self.max_wait = rpm, tpm, max_wait
        self.shared: SharedLimits | None = None
        self.size = 0
        """How many members it serves; 0 until a client or a request has said."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._on_trio, self._clock = False, anyio.current_time
        self._issued_at = -math.inf
        self._members = [Member(n, self.rpm, self.tpm, self.max_wait) for n in range(self.size or 1)]
        self._balance = Balance()
        self._line: OrderedDict[_Place, None] = OrderedDict()
        self._changed = Signal()
        self._typical_output = 256.0

    def serve(self, members: int) -> None:
        """A client says how many endpoints it has."""
        if self.size not in (0, members):
            raise ConfigError("a Limits can be shared only between pools that have the same members")
        if not self.size:
            self.size = members
            if members > 1:
                self._start_afresh()

    @property
    def down(self) -> bool:
        """The endpoint, or every member of the pool, is out of order."""
        return all(member.health.down for member in self._members)

    @property
    def troubled(self) -> bool:
        """The endpoint is down, or limits us: no time for requests that are not needed."""
        return bool(self._line) or all(each.health.down or each.pace.rate for each in self._members)

    @property
    def trouble(self) -> str | None:
        """Why requests are kept waiting now, if the endpoint is the cause."""
        if self.down and (cause := self._members[0].health.cause):
            return f"{cause.kind}: {cause.exception()}"
        if self._line and all(each.health.down or each.pace.rate for each in self._members):
            return "the endpoint limits the rate of requests"
        return None

    def halt(self) -> StreamError | None:
        """The error with which requests now fail unsent, if any."""
        return _halt(self._members, anyio.current_time()) if self.down else None

    # The line.

    async def admit(self, applicant: Applicant) -> Ticket:
        """Wait for a request's turn, or raise why it will not come."""
        self._check_clock()
        if not self._line and (outcome := self._outcome_now(applicant)):
            return _granted(outcome)
        place = _Place(applicant)
        self._line[place] = None
        try:
            if len(self._line) > 1:
                if refusal := self._refusal(applicant, self._clock()):
                    await self._start_due_probe(applicant)
                    raise refusal
                place.called = anyio.Event()
                await place.called.wait()
            return _granted(place.outcome or await self._wait_at_front(applicant))
        except BaseException:
            if isinstance(place.outcome, Ticket):
                self.settle(place.outcome)
            raise
        finally:
            self._leave_line(place)

    def _check_clock(self) -> None:
        # Each run of trio has a clock of its own, on which our moments may lie hours ahead.
        clock = loop_clock()
        is_trio = not hasattr(clock, "__self__")
        if self._issued_at > -math.inf and (is_trio != self._on_trio or clock() < self._issued_at):
            self._start_afresh()
        self._on_trio, self._clock = is_trio, clock

    def _outcome_now(self, applicant: Applicant) -> Ticket | StreamError | None:
        """None if there is anything to wait for, or a probe to start."""
        now, member = self._clock(), self._members[0]
        if self.size <= 1 and not (
            member.health.down or member.health.suspected or self.shared
        ):  # as is usual
            tokens = self._expected_tokens(applicant)
            if member.free_at(tokens) > now:
                return None
            self._issued_at = now
            return member.issue(applicant, tokens, applicant.prober, now)
        if self._member_to_probe(applicant, now) or (self.shared and not self.shared.free):
            return None
        tokens = self._expected_tokens(applicant)
        chosen, _ = self._choose(applicant, tokens, now)
        refusal = self._refusal(applicant, now)
        return self._issue(chosen, applicant, tokens) if chosen and not refusal else refusal

    async def _wait_at_front(self, applicant: Applicant) -> Ticket | StreamError:
        while True:
            if await self._start_due_probe(applicant):
                continue
            now, tokens = self._clock(), self._expected_tokens(applicant)
            if refusal := self._refusal(applicant, now):
                return refusal
            member, look_at = self._choose(applicant, tokens, now)
            if member:
                if self.shared:
                    await self.shared.admit(tokens)
                return self._issue(member, applicant, tokens)
            with anyio.move_on_at(look_at):
                await self._changed.wait()

    def _leave_line(self, place: _Place) -> None:
        """Serve all who need wait no longer. One a round would crawl, as a busy loop's rounds are long."""
        was_first = next(iter(self._line), None) is place
        self._line.pop(place, None)
        while was_first and self._line:
            first = next(iter(self._line))
            if first.called is None:  # it is about to be refused, and will do this as it leaves
                return
            first.called.set()
            first.outcome = self._outcome_now(first.applicant)
            if first.outcome is None:
                return
            del self._line[first]

    def _usable(self, applicant: Applicant) -> Sequence[Member]:
        return self._members if applicant.only is None else [self._members[applicant.only]]

    def _refusal(self, applicant: Applicant, now: float) -> StreamError | None:
        members = self._usable(applicant)
        for member in members:
            if not member.health.down:
                return None
        halt = _halt(members, now)
        if applicant.has_fallback:
            trial_is_due = any(now >= each.health.free_at for each in members)
            return halt or (None if trial_is_due else Unavailable("the endpoint is down"))
        return None if applicant.patient else halt

    def _choose(self, applicant: Applicant, tokens: int, now: float) -> tuple[Member | None, float]:
        """The member that takes the request now. Or none, and when to look again."""
        members = self._usable(applicant)
        if len(members) == 1:
            [member] = members
            free_at = member.free_at(tokens)
            trial_at = member.health.free_at
            return member if free_at <= now else None, trial_at if trial_at > now else free_at
        up = [each for each in members if not each.health.down]
        wanted = [each for each in up if each.index not in applicant.avoid] or up or members
        times = [each.free_at(tokens) for each in wanted]
        free = [each for each, free_at in zip(wanted, times, strict=True) if free_at <= now]
        if not free:
            return None, min(
                *times, *(each.health.free_at for each in members if each.health.free_at > now), math.inf
            )
        trusted = [each for each in free if not each.health.probing]
        return self._balance.choose(trusted or free, applicant.prefixes, now), now

    def _expected_tokens(self, applicant: Applicant) -> int:
        return applicant.input_tokens + int(min(self._typical_output, applicant.max_tokens or math.inf))

    def _issue(self, member: Member, applicant: Applicant, tokens: int) -> Ticket:
        self._issued_at = self._clock()
        return member.issue(applicant, tokens, applicant.prober, self._issued_at)

    # Probes and verdicts.

    def _member_to_probe(self, applicant: Applicant, now: float) -> Member | None:
        for member in self._members if applicant.prober else ():
            health = member.health
            if (health.down or health.suspected) and (applicant.patient or not health.halt(now)):
                # A real request is risked only when there is nowhere better for it to go.
                neutral = not self.down or (applicant.only not in (None, member.index))
                if health.probe_is_due(now, must_be_neutral=neutral):
                    return member
        return None

    async def _start_due_probe(self, applicant: Applicant) -> bool:
        member = self._member_to_probe(applicant, self._clock())
        if member and applicant.prober:
            await self._probe(member, applicant.prober)
        return member is not None

    async def _probe(self, member: Member, prober: Prober) -> None:
        await prober(member.issue(None, _PROBE_TOKENS, prober, self._clock()))

    async def is_endpoints_fault(self, ticket: Ticket, error: StreamError, *, insist: bool) -> bool:
        """The verdict on a request that has failed. With `insist`, it is worth a probe."""
        member = self._members[ticket.member]
        health = member.health
        if not (may_be_the_endpoints(error) or health.suspected):
            return False
        probe_at = self._clock() + _OTHERS_FIRST
        wants_verdict = insist or health.suspected or health.probing
        while (
            ticket.prober and wants_verdict and not (health.blames_endpoint(ticket) or health.clears(ticket))
        ):
            no_other_evidence = health.suspected or not (member.in_flight and health.has_served)
            if not health.probing and (no_other_evidence or self._clock() >= probe_at):
                health.suspect(error)
                await self._probe(member, ticket.prober)
            else:
                with anyio.move_on_at(math.inf if health.probing else probe_at):
                    await member.evidence.wait()
        return health.blames_endpoint(ticket) and health.explains(error)

    def is_cleared(self, ticket: Ticket) -> bool:
        """The request failed, and a later one has got further."""
        return self._members[ticket.member].health.clears(ticket)

    def met_outage(self, ticket: Ticket) -> bool:
        """The endpoint has been found at fault since the request was sent."""
        return self._members[ticket.member].health.blames_endpoint(ticket)

    def is_throttled(self, ticket: Ticket) -> bool:
        """The request's endpoint is known to serve, but at a limited rate."""
        member = self._members[ticket.member]
        return member.pace.limits_all(self._clock()) and member.health.has_served

    def is_alone(self, ticket: Ticket) -> bool:
        """It is the only request that there has been."""
        return self._members[ticket.member].issued == 1 and not self._line and len(self._members) == 1

    def has_other_than(self, tried: Collection[int]) -> bool:
        """Some member that is up is not among these."""
        return any(not member.health.down and member.index not in tried for member in self._members)

    # What became of a ticket.

    def read_headers(self, ticket: Ticket, headers: Mapping[str, str]) -> None:
        """Take what a reply's headers say is left of the provider's limits."""
        self._members[ticket.member].read_headers(ticket, headers, self._clock())

    def served(self, ticket: Ticket) -> None:
        """The request's first chunk has come."""
        self._members[ticket.member].served(ticket, self._clock())
        self._changed.notify()

    def settle(
        self,
        ticket: Ticket,
        usage: Usage | None = None,
        error: StreamError | None = None,
        *,
        done: bool = False,
    ) -> None:
        """The request is over: `done`, failed or, with neither, cancelled."""
        member, now = self._members[ticket.member], self._clock()
        if usage and usage.output_tokens and not error:
            if self.tpm:
                self._correct(member, ticket, usage.total_tokens)
            if ticket.stream is not None:
                self._typical_output += (usage.output_tokens - self._typical_output) / 4
        elif error and not ticket.served:
            self._correct(member, ticket, 0)
        member.settle(ticket, error, done, now)
        if self.size > 1:
            if done and ticket.stream is not None:
                self._balance.finished(
                    member.index, now - ticket.sent_at, usage.output_tokens if usage else 0
                )
        elif self.shared and isinstance(error, RateLimited) and (member.pace.rate or member.pace.shut):
            self.shared.pause(member.pace.paused_until)
        self._changed.notify()

    def _correct(self, member: Member, ticket: Ticket, tokens: int) -> None:
        member.correct(ticket.tokens, tokens)
        if self.shared and ticket.stream is not None:
            self.shared.correct(ticket.tokens, tokens)


def _halt(members: Sequence[Member], now: float) -> StreamError | None:
    halts = [member.health.halt(now) for member in members]
    return halts[0] if all(halts) else None


def _granted(outcome: Ticket | StreamError) -> Ticket:
    if isinstance(outcome, Ticket):
        return outcome
    raise outcome
