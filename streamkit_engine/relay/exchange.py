"""One request for an answer, as a route of the retry loop: from the caller's bytes to the last that it gets.

However it ends, the caller is left with one of three things:

    a whole reply
    an error status, with the provider's own body if it was the provider that refused
    if the status line has gone: an error event, and a broken connection

The loop's sink is told only that chunks have come. The reply itself goes by way of the gate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..adapters.failures import cause_of, provider_error
from ..adapters.formats.dialect import Failure
from ..chunks import Chunk
from ..errors import AuthFailed, ProviderError, QuotaSpent, StreamError, StreamTimeout, Unavailable
from ..policies.health import may_be_the_endpoints
from ..policies.retry import RetryCount
from ..policies.tickets import Ticket
from ..providers.curl.transfer import Connection, Transfer
from ..providers.curl.transport import Transport
from ..resume.attempt import Attempt, LiveAttempt
from ..resume.joins import JoinKind
from ..resume.loop import RetryLoop
from ..resume.route import Plan, Policy, Route
from ..resume.source import Sink
from ..runtime.slices import TimeSlices
from ..runtime.watchdog import Watchdog
from ..state import StreamState
from .accounts import Account
from .call import NO_RETRY, Caller, Headers, with_header
from .events import json_object
from .flow import Flow
from .gate import Gate
from .healing import Healing, Way
from .question import Question
from .silence import Silence
from .splice import Diverged
from .stored import StoredResponses
from .tally import Cut, Outcome, Tally
from .upstream import Refusal, redacted, request_for, send
from .verdict import Collector
from .watch import Watch

_STATUSES: dict[type, int] = {AuthFailed: 401, QuotaSpent: 429}  # for an error that came in a stream


@dataclass(frozen=True, slots=True)
class Shared:
    """What all exchanges of one relay use."""

    transport: Transport
    policy: Policy
    stored: StoredResponses
    tally: Tally
    watchdog: Watchdog


class _Sink(Sink):
    __slots__ = ()

    def push(self, chunks: list[Chunk]) -> None:
        pass

    @property
    def is_alone(self) -> bool:
        return True


class Exchange(Route):
    may_race = False

    def __init__(
        self, shared: Shared, account: Account, connection: Connection, question: Question, caller: Caller
    ) -> None:
        self.policy, self.limits, self.prober = shared.policy, account.limits, self._probe
        self._shared, self._account, self._connection = shared, account, connection
        self._question, self._caller = question, caller
        self._gate = Gate(caller, question.dialect, whole=question.call.whole)
        self._sink = _Sink("relay", StreamState(), TimeSlices())
        self._healing: Healing | None = None
        self._cuts: list[Cut] = []
        self._sink.watchdog = shared.watchdog
        self._cause: BaseException | None = None  # what the caller is told, if healing is given up
        self._was_refused = False
        # Of the latest attempt:
        self._status = 200
        self._member = 0
        self._reader: Watch | Collector | None = None
        self._refusal: Refusal | None = None
        self._is_cut = False  # it was sent, and was not refused

    async def run(self) -> None:
        outcome: Outcome = "left"
        silence = None
        if self._question.streamed:
            silence = Silence(self._caller, self._question.call.patience, self._keep_alive, self._is_refused)
        try:
            try:
                await RetryLoop([self], self._sink).run()
            except StreamError as error:
                if not self._is_whole:
                    outcome = self._pass_on(error)
        finally:
            if silence:
                silence.stop()
            if self._is_whole:  # a caller may leave as soon as it has the last event
                outcome = "healed" if self._sink.attempts > 1 else "ok"
            self._shared.tally.ended(outcome, self._cuts)
            if self._is_whole:
                self._deliver()
            self.prober = self._reader = None  # or cycles would keep the request

    def _keep_alive(self) -> None:
        if isinstance(self._reader, Watch):
            self._reader.settle()
        if not self._is_whole:
            self._gate.keep_alive(self._question.model)

    def _is_refused(self) -> bool:
        return self._was_refused and not self._gate.begun

    @property
    def _is_whole(self) -> bool:
        return self._reader is not None and self._reader.is_whole

    # The route.

    async def _probe(self, ticket: Ticket) -> None:
        await self._account.pool(self._question, self._connection).probe(ticket)

    def at(self, member: int) -> Route:
        self._member = member
        return self

    async def plan(self, attempt: Attempt) -> Plan:
        call = self._question.call
        way: Way | None = Way(JoinKind.RESTART, call.targets[self._member], call.body)
        if self._healing:
            try:
                way = await self._healing.way(self._member)
            except StreamError as error:
                return Plan(JoinKind.RESTART, partial(self._fail_unsent, error))
        if way is None:
            assert self._cause
            raise self._cause
        if self._cuts and (way.splice or way.join.continues or self._cuts[-1].characters):
            self._cuts[-1].remedy = way.remedy
        return Plan(way.join, partial(self._attempt, way))

    async def _fail_unsent(self, error: StreamError, attempt: LiveAttempt) -> None:
        attempt.fail(error)

    def recovers(self, plan: Plan, error: BaseException) -> bool:
        """The loop calls this after every failed attempt. It raises if no other attempt could help."""
        question, gate = self._question, self._gate
        healing = self._healing = self._healing or Healing(
            question, gate, self._account.pool(question, self._connection)
        )
        self._note(error)
        if question.in_background and question.streamed and self._response_id:
            healing.background_id, self.only = self._response_id, self._member
        is_the_ways_fault = healing.rules_out(plan.join, error)
        if not (is_the_ways_fault and self._refusal):  # the caller never asked for what was refused then
            self._cause = error
        if not healing.is_possible(error, self._refusal):
            raise self._cause or error
        self._sink.state = gate.transcript.state() or StreamState()
        return is_the_ways_fault

    def _note(self, error: BaseException) -> None:
        cause = cause_of(error)
        self._shared.tally.failed_attempts[cause] += 1
        if self._is_cut and not isinstance(error, Diverged):
            self._cuts.append(Cut(self._question.model, cause, self._gate.transcript.characters))
        self._is_cut = False

    @property
    def _response_id(self) -> str | None:
        return getattr(self._reader and self._reader.decoder, "response_id", None)

    # One attempt.

    async def _attempt(self, way: Way, attempt: LiveAttempt) -> None:
        question = self._question
        self._gate.take_held()
        reader = self._reader = (
            Watch(
                question.dialect, self._gate, attempt, way.splice, question.choices, self.policy.timeouts.idle
            )
            if question.streamed
            else Collector(question.dialect, attempt, question.choices)
        )
        self._is_cut, self._refusal = True, None
        request = request_for(way.target, "GET" if way.body is None else "POST", way.body, self._connection)
        flow = Flow(self._shared.transport, reader, attempt, self._caller)
        cleanly, error = False, None
        try:
            receiver = partial(self._receiver, flow)
            self._refusal = await send(self._shared.transport, request, receiver, attempt.on_headers)
            cleanly = self._refusal is None
        except StreamError as lost:
            error = lost
        finally:
            flow.close()
            reader.finish(cleanly=cleanly)
            error = reader.error or error
            if reader.is_whole:
                self._remember(way)
            elif error:
                self._fail(error, way, attempt)
        if self._refusal:
            self._is_cut, self._was_refused = False, True
            self._fail(self._error_of(self._refusal), way, attempt)

    def _receiver(
        self, flow: Flow, transfer: Transfer, status: int, headers: Headers
    ) -> Callable[[bytes], None]:
        self._status, self._gate.headers, self._was_refused = status, headers, False
        return flow.open(transfer)

    def _error_of(self, refusal: Refusal) -> StreamError:
        if refusal.status >= 400:
            return provider_error(refusal.body, refusal.status, dict(refusal.headers))
        self._refusal = None  # the caller would follow it, and take its key and its prompt along
        message = "the provider redirects to another address; if you trust that, use it as the base URL"
        return ProviderError(message, status=502, retryable=False)

    def _fail(self, error: StreamError, way: Way, attempt: LiveAttempt) -> None:
        """A plain no goes straight back. It is not held against the endpoint, so each caller gets its own."""
        if isinstance(error, ProviderError) and not way.join.continues:
            is_retried = RetryCount(self.policy.retry, 0).allows(error, 0) and not error.fatal
            has_others = len(self._question.call.targets) > 1 and may_be_the_endpoints(error)
            if not (is_retried or has_others):
                self._note(error)
                raise error
        attempt.fail(error)

    def _remember(self, way: Way) -> None:
        stored = self._shared.stored
        if way.splice:
            stored.note(way.splice.renamed)
        if len(self._question.call.targets) > 1 and self._response_id:
            stored.note_member(self._response_id, self._member)

    # The end.

    def _deliver(self) -> None:
        if isinstance(self._reader, Collector):
            self._caller.respond(self._status, self._gate.headers, bytes(self._reader.body))
        else:
            self._caller.end()

    def _pass_on(self, error: StreamError) -> Outcome:
        question, gate, refusal, reader = self._question, self._gate, self._refusal, self._reader
        targets = question.call.targets
        failure = _failure(error, redacted(error.message.encode(errors="replace"), targets).decode())
        own_words = reader.own_words if reader else None
        if gate.begun or own_words:
            gate.fail(failure, own_words and redacted(own_words, targets))
            return "failed"
        # The caller's own retries would multiply ours, unless we have made none and one would be safe.
        may_retry = self._sink.attempts == 1 and error.retryable and not question.has_effects
        if isinstance(reader, Collector) and "error" in (json_object(bytes(reader.body)) or ()):
            refusal = Refusal(failure.status, gate.headers, bytes(reader.body))
        if refusal is None:
            self._caller.refuse(question.dialect, failure, *([] if may_retry else [NO_RETRY]))
            return "failed"
        headers = refusal.headers if may_retry else with_header(refusal.headers, *NO_RETRY)
        self._caller.respond(refusal.status, headers, redacted(refusal.body, targets))
        return "refused"


def _failure(error: StreamError, message: str) -> Failure:
    if isinstance(error, ProviderError) and error.status and error.status >= 400:
        return Failure(error.status, message, error.code)
    if isinstance(error, ProviderError) and not error.retryable:
        return Failure(_STATUSES.get(type(error), 400), message, error.code)
    status = 504 if isinstance(error, StreamTimeout) else 503 if isinstance(error, Unavailable) else 502
    return Failure(status, f"streamkit could not finish the reply: {message}")
