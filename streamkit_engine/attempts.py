"""Attempts, one after another, until the answer is whole."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from logging import INFO
from typing import Any

import anyio
from msgspec.structs import replace

from .chunks import NO_USAGE, Done, Usage
from .errors import ConfigError, RateLimited, StreamTimeout
from .intake import Intake
from .joins import Join, Way
from .log import log
from .policies import Limits, Retry, Timeouts, classify
from .policies.failures import cause_of
from .policies.retry import NO_RETRY, RetryCount
from .policies.timeouts import NO_TIMEOUTS
from .routes import Attempt, FactoryRoute, Plan, ResumeFactory, Route
from .source import Factory, Sink, Source
from .tasks import task_group

_AUTHOR = "author"  # in the memo: which route wrote the text that stands
_FIRST_ROUTE = "first"


@dataclass(frozen=True, slots=True)
class Policy:
    retry: Retry
    timeouts: Timeouts
    hedge: float | None = None
    on_retry: Callable[[Attempt], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.retry, Retry):
            raise ConfigError(f"retry= takes Retry(stop=stop_after_attempt(5), ...); got {self.retry!r}")
        if not isinstance(self.timeouts, Timeouts):
            raise ConfigError(f"timeouts= takes Timeouts(idle=30, ...); got {self.timeouts!r}")
        if self.hedge is not None and not self.hedge > 0:
            raise ConfigError(f"hedge is a delay in seconds, above 0; got {self.hedge}")


class Resumable(Source):
    """A source that tries its routes in order."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @abstractmethod
    def routes(self, sink: Sink) -> Sequence[Route]: ...

    async def run(self, sink: Sink) -> None:
        total = self.policy.timeouts.total
        deadline = anyio.current_time() + (total or math.inf)
        attempts = _Attempts(self.policy, self.routes(sink), sink, deadline)
        if total is None:
            return await attempts.run()
        with anyio.move_on_at(deadline):
            await attempts.run()
        if not attempts.finished:
            raise StreamTimeout(f"not finished within {total:g} s", code="total", retryable=False)
        return None


class OneRoute(Resumable):
    def __init__(self, policy: Policy, route: Route) -> None:
        super().__init__(policy)
        self._route = route

    def routes(self, sink: Sink) -> Sequence[Route]:
        return [self._route]


def resumable(
    start: Factory,
    resume: ResumeFactory | None = None,
    *,
    retry: Retry | None = None,
    timeouts: Timeouts | None = None,
    limits: Limits | None = None,
    fallback: Sequence[Factory | Source] = (),
    hedge: float | None = None,
    on_retry: Callable[[Attempt], object] | None = None,
) -> Source:
    """A source that survives failed attempts.

    `start()` yields a whole answer. `resume(attempt)` yields only what follows `attempt.text_so_far`;
    without it, or while there is no text, a retry calls `start` again.
    """
    policy = Policy(retry or Retry(), timeouts or Timeouts(), hedge, on_retry)
    first = OneRoute(policy, FactoryRoute(_checked(start), resume, limits))
    return _Fallback(policy, [first, *map(as_source, fallback)]) if fallback else first


class _Fallback(Resumable):
    def __init__(self, policy: Policy, sources: Sequence[Source]) -> None:
        super().__init__(policy)
        self._sources = [source for source in sources if isinstance(source, Resumable)]
        if len(self._sources) < len(sources):
            raise ConfigError("a fallback must be a factory, resumable(...) or a Client's source(...)")

    def routes(self, sink: Sink) -> Sequence[Route]:
        return [route for source in self._sources for route in source.routes(sink)]


_ONE_ATTEMPT = Policy(NO_RETRY, NO_TIMEOUTS)


def as_source(source: Source | Factory) -> Source:
    """A bare factory gets one attempt and no time limits."""
    if isinstance(source, Source):
        return source
    return OneRoute(_ONE_ATTEMPT, FactoryRoute(_checked(source), None, None))


def _checked(factory: Any) -> Factory:
    if isinstance(factory, Source):
        raise ConfigError("this source already retries; give retry= and timeouts= to its Client instead")
    if not callable(factory):
        raise TypeError(
            f"expected a factory, not {type(factory).__name__}: pass the function itself, or "
            "`lambda: ...`, so that it can be called once there is a slot, and again for a retry"
        )
    checked: Factory = factory
    return checked


class _Attempts:
    """One run of a resumable source."""

    def __init__(self, policy: Policy, routes: Sequence[Route], sink: Sink, deadline: float) -> None:
        self.finished = False
        self._policy = policy
        self._routes = routes
        self._sink = sink
        self._deadline = deadline
        self._identity = object()  # ids repeat from queue to queue, and queues share limits
        self._index = 0
        self._author = _FIRST_ROUTE
        self._join: Join | None = None
        self._error: BaseException | None = None
        self._delay = 0.0
        self._stalls = 0
        self._carried = sink.state.text_tokens  # by failed attempts; saved or wasted, as the next one goes
        self._unreported = 0
        self._owed = NO_USAGE
        self._rivals: list[Intake] = []

    async def run(self) -> None:
        try:
            for index, route in enumerate(self._routes):
                self._index = index
                # By name too, since the run that wrote a journal may have had other fallbacks.
                self._author = f"{index} {route.model}" if index else _FIRST_ROUTE
                if await self._try_route(route):
                    return
                assert self._error
                if route is self._routes[-1] or classify(self._error) is None:
                    raise self._error
                log(INFO, "stream.fallback", stream=self._sink.id, attempt=self._sink.attempts)
        finally:
            self._account(Usage(unreported_tokens=self._unreported))
            # Tracebacks and callbacks lead back here; the cycles would keep the stream in memory.
            self._error, self._rivals = None, []

    @property
    def _is_author(self) -> bool:
        return bool(self._sink.memo.get(_AUTHOR, _FIRST_ROUTE) == self._author)

    async def _try_route(self, route: Route) -> bool:
        try:
            await self._retry(route)
        finally:
            if not self.finished and not self._sink.handed_over:
                await route.abandon()
        return self.finished

    async def _retry(self, route: Route) -> None:
        sink, limits = self._sink, route.limits
        has_fallback = route is not self._routes[-1]
        started_at = anyio.current_time()
        count: RetryCount | None = None
        excused_until = None
        while True:
            own_text = sink.state.text if self._is_author else ""
            plan = await route.plan(Attempt(sink.attempts + 1, own_text, self._error, self._delay))
            error = await self._attempt(route, plan)
            if self.finished:
                return
            if error is None or sink.stopped:  # the source never awaited, or hid the cancellation: let it in
                await anyio.sleep_forever()
            assert error
            self._error, known, now = error, classify(error), anyio.current_time()
            if route.recovers(plan, error):
                continue
            if known and known.fatal:
                return
            if isinstance(known, StreamTimeout) and known.code == "idle":
                self._stalls += 1
            excused = False
            if limits and limits.throttled and isinstance(known, RateLimited):
                excused_until = excused_until or now + limits.max_wait
                excused = now < excused_until
            gained = plan.way.continues and len(sink.state.text) > len(own_text)
            count = count or RetryCount(self._policy.retry, started_at)
            delay = count.delay(error, now, gained=gained, excused=excused)
            if delay is None:
                return
            if limits and (halt := limits.halt()):
                self._error = halt
                return
            await self._back_off(error, 0 if limits and has_fallback and limits.down else delay)

    async def _back_off(self, error: BaseException, delay: float) -> None:
        sink, self._delay = self._sink, delay
        log(INFO, "stream.retry", stream=sink.id, attempt=sink.attempts, cause=cause_of(error), delay=delay)
        sink.retrying(error)
        if self._policy.on_retry:
            try:
                called = self._policy.on_retry(Attempt(sink.attempts + 1, sink.state.text, error, delay))
                if inspect.isawaitable(called):
                    await called
            except Exception as bug:
                raise CallbackFailed(bug) from None
        await anyio.sleep(delay)

    async def _attempt(self, route: Route, plan: Plan) -> BaseException | None:
        """Make one request, or race two. Returns the error of the one that counts."""
        self._prepare_join(plan.way)
        self._rivals = []
        if self._policy.hedge is None or plan.way.continues or not route.may_race:
            return await self._request(route, plan)

        async def hedge(delay: float) -> None:
            await anyio.sleep(delay)
            rivals = self._rivals
            if rivals and not rivals[0].started and not (route.limits and route.limits.troubled):
                log(INFO, "stream.hedge", stream=self._sink.id, attempt=self._sink.attempts)
                await self._request(route, plan)

        async with task_group() as group:
            group.start_soon(hedge, self._policy.hedge)
            error = await self._request(route, plan)
            if all(intake.ended for intake in self._rivals):
                group.cancel_scope.cancel()
        return next((intake.error for intake in self._rivals if intake.started), error)

    async def _request(self, route: Route, plan: Plan) -> BaseException | None:
        sink, limits, timeouts = self._sink, route.limits, self._policy.timeouts
        ticket = None
        if limits:
            try:
                hold = route is self._routes[-1]
                ticket = await limits.admit(self._identity, route.input_tokens, route.max_tokens, hold=hold)
            except Exception as halt:
                return halt

        def on_first(winner: Intake) -> None:
            if limits and ticket:
                limits.served(ticket)
            for rival in self._rivals:
                if rival is not winner:
                    rival.drop()
            if not self._is_author:
                sink.remember(_AUTHOR, self._author)

        idle = timeouts.idle_after(self._stalls)
        intake = Intake(sink, self._join, timeouts.first_chunk, idle, on_first, self._finish)
        try:
            if any(rival.started for rival in self._rivals):
                return None  # the race was won while this hedge waited for its turn
            if limits and ticket:
                intake.on_headers = partial(limits.read_headers, ticket)
            self._rivals.append(intake)
            sink.begin_attempt()
            with intake.scope:
                await plan.run(intake, self._deadline)
            intake.conclude()
            return intake.error
        finally:
            if limits and ticket:
                limits.settle(ticket, intake.usage, classify(intake.error) if intake.error else None)
            if intake.started and not self.finished:
                reported = intake.usage.output_tokens if intake.usage else 0
                generated = max(intake.output_tokens(), reported)
                self._carried += generated
                self._unreported += generated - reported

    def _prepare_join(self, way: Way) -> None:
        sink = self._sink
        if way is Way.REATTACH:
            return  # the same reply goes on, under the same join, and will report all its tokens
        if way is Way.REPLAY:
            self._unreported = 0
        wasted = 0 if way.continues else self._carried
        self._account(Usage(unreported_tokens=self._unreported, wasted_tokens=wasted))
        self._carried -= wasted
        self._unreported = 0
        if not self._is_author:
            way = Way.REPLACE
        self._join = None if sink.state.empty else Join(sink, way)

    def _account(self, usage: Usage) -> None:
        """A source that says nothing of tokens gets no `Usage` chunks from us either."""
        if usage != NO_USAGE:  # most requests owe nothing
            self._owed += usage
        if self._owed != NO_USAGE and (
            self._routes[self._index].model or self._sink.state.usage.total_tokens
        ):
            self._sink.push([self._owed])
            self._owed = NO_USAGE

    def _finish(self, done: Done) -> None:
        self.finished, self._unreported = True, 0
        self._account(Usage(saved_tokens=self._carried))
        self._sink.finish(replace(done, model=self._routes[self._index].model or done.model))


class CallbackFailed(Exception):
    """Carries a callback's exception past the stream, to leave the queue's block as itself."""

    def __init__(self, error: Exception) -> None:
        self.error = error
