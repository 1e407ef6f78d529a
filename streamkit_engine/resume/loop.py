"""The retry loop: attempts, one after another, until the answer is whole.

Each attempt goes through the same steps:

    admit    wait for the endpoint's limits to give a ticket          choice.py
    plan     ask the route how to go on from the text that stands     route.py
    join     prepare to pass on only what the consumer lacks          joins.py
    run      make the request, under the time limits                  attempt.py
    settle   hand back the ticket, and write the ledger's entry       ledger.py

After a failure, the route may say that only this way of asking has failed; then the next plan goes at once,
and the limits hear of no failure. Otherwise retrying.py decides. When it gives up, the next route is tried,
or the stream fails.

Invariants:

- Nothing is retried after `Done`, and `sink.finish` is called at most once.
- Every ticket is settled, also on cancellation.
- Of two hedged requests, only the first to give a chunk reaches the sink.
- A route that is left unfinished is abandoned, unless another process will carry the stream on.
"""

import inspect
import math
import time
from collections.abc import Sequence
from functools import partial
from logging import INFO

import anyio
from msgspec.structs import replace

from ..adapters.failures import cause_of, classify
from ..chunks import Done
from ..errors import StreamError, StreamTimeout, Truncated
from ..policies.tickets import Ticket
from ..runtime.log import log
from ..runtime.tasks import loop_clock, task_group
from ..state import estimate_tokens
from .attempt import Attempt, LiveAttempt
from .choice import RouteChoice
from .joins import Join, JoinKind
from .ledger import AttemptRecord, Ledger
from .retrying import Retrying
from .route import Plan, Route
from .source import Sink


class CallbackFailed(Exception):
    """Carries a callback's exception past the stream, to leave the queue's block as itself."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class RetryLoop:
    """One run of one stream. `run` finishes the sink, or raises the last attempt's error."""

    def __init__(self, routes: Sequence[Route], sink: Sink) -> None:
        self._sink = sink
        self._choice = RouteChoice(routes, sink)
        self._ledger = Ledger(sink, metered=routes[0].model is not None)
        self._finished = False
        self._deadline = math.inf
        self._join: Join | None = None
        # The requests of the present attempt: one, or two in a race.
        self._rivals: dict[LiveAttempt, tuple[Ticket | None, AttemptRecord]] = {}
        self._error: BaseException | None = None
        self._delay = 0.0
        self._stalls = 0
        self._recovered: tuple[BaseException, ...] = ()  # of the present attempt's errors

    async def run(self) -> None:
        # The first route's limit is for the whole stream, and a fallback's for its own attempts.
        total = self._choice.route.policy.timeouts.total
        deadline = anyio.current_time() + total if total else math.inf
        try:
            while not await self._try_route(self._choice.route, deadline):
                assert self._error
                if anyio.current_time() >= deadline or not self._choice.fall_back(self._error):
                    raise self._error
        finally:
            self._ledger.settle()
            # Tracebacks and callbacks lead back here; the cycles would keep the stream in memory.
            self._error, self._rivals, self._recovered = None, {}, ()

    async def _try_route(self, route: Route, deadline: float) -> bool:
        total = route.policy.timeouts.total
        self._deadline = min(deadline, anyio.current_time() + total) if total else deadline
        try:
            if self._deadline == math.inf:
                await self._retry(route)
            else:
                with anyio.move_on_at(self._deadline) as limit:
                    await self._retry(route)
                if limit.cancelled_caught:
                    within = f"{total:g} s" if total else "its total time limit"
                    self._error = StreamTimeout(
                        f"not finished within {within}", code="total", retryable=False
                    )
        finally:
            if not self._finished and not self._sink.handed_over:
                await route.abandon()
        return self._finished

    async def _retry(self, route: Route) -> None:
        """Returns when the stream has finished, or `_error` is the route's last word."""
        sink, limits = self._sink, route.limits
        started_at = loop_clock()()
        retrying: Retrying | None = None
        while True:
            if sink.stopped:  # its cancellation may not have arrived, and nothing more must be sent
                await anyio.sleep_forever()
            try:
                ticket = await self._choice.admit(retrying.avoid if retrying else ())
            except StreamError as halt:
                self._error = halt
                return
            stands = not sink.state.empty and self._choice.is_author
            text, reasoning = (sink.state.text, sink.state.reasoning) if stands else ("", "")
            plan = await self._plan(route, ticket, text, reasoning)
            error, ticket = await self._attempt(route, ticket, plan)
            if self._finished:
                return
            if error is None or sink.stopped:  # the source never awaited, or hid the cancellation: let it in
                await anyio.sleep_forever()
            assert error
            self._error = error
            if error in self._recovered:
                continue
            if isinstance(error, StreamTimeout) and error.code == "idle":
                self._stalls += 1
            gained = plan.join.continues and (
                len(sink.state.text.rstrip()) > len(text)
                or len(sink.state.reasoning.rstrip()) > len(reasoning)
            )
            retrying = retrying or Retrying(route.policy.retry, limits, started_at, sink)
            delay = await retrying.delay(ticket, error, gained=gained)
            if delay is None:
                return
            moves_on = self._choice.has_fallback
            if limits and (moves_on or not sink.patient) and (stop := limits.halt()):
                known = classify(error)
                self._error = error if known and known.fatal else stop
                return
            await self._back_off(route, error, 0 if limits and moves_on and limits.down else delay)

    async def _plan(self, route: Route, ticket: Ticket | None, text: str, reasoning: str = "") -> Plan:
        attempt = Attempt(self._sink.attempts + 1, text, self._error, self._delay, reasoning)
        try:
            return await route.at(ticket.member if ticket else 0).plan(attempt)
        except BaseException:
            if route.limits and ticket:
                route.limits.settle(ticket)
            raise

    async def _back_off(self, route: Route, error: BaseException, delay: float) -> None:
        sink, self._delay = self._sink, delay
        log(INFO, "stream.retry", stream=sink.id, attempt=sink.attempts, cause=cause_of(error), delay=delay)
        sink.retrying(error)
        for on_retry in route.policy.on_retry:
            try:
                called = on_retry(
                    Attempt(sink.attempts + 1, sink.state.text, error, delay, sink.state.reasoning)
                )
                if inspect.isawaitable(called):
                    await called
            except Exception as bug:
                raise CallbackFailed(bug) from None
        await anyio.sleep(delay)

    async def _attempt(
        self, route: Route, ticket: Ticket | None, plan: Plan
    ) -> tuple[BaseException | None, Ticket | None]:
        """Make one request, or race two. Returns the error and the ticket of the one that counts."""
        self._prepare_join(plan.join)
        self._rivals, self._recovered = {}, ()
        if route.policy.hedge is None or plan.join.continues or not route.may_race:
            return await self._request(route, ticket, plan), ticket
        async with task_group() as race:
            race.start_soon(self._hedge, route, route.policy.hedge, () if ticket is None else [ticket.member])
            error = await self._request(route, ticket, plan)
            if all(rival.ended for rival in self._rivals):
                race.cancel_scope.cancel()
        return next(
            ((rival.error, its) for rival, (its, _) in self._rivals.items() if rival.started), (error, ticket)
        )

    async def _hedge(self, route: Route, delay: float, avoid: Sequence[int]) -> None:
        await anyio.sleep(delay)
        if any(rival.started for rival in self._rivals) or (route.limits and route.limits.troubled):
            return
        log(INFO, "stream.hedge", stream=self._sink.id, attempt=self._sink.attempts)
        try:
            ticket = await self._choice.admit(avoid)
        except StreamError:
            return
        await self._request(route, ticket, await self._plan(route, ticket, ""))

    def _prepare_join(self, kind: JoinKind) -> None:
        if kind is JoinKind.REATTACH:
            return  # the same reply goes on, under the same join, and will report all its tokens
        if kind is JoinKind.REPLAY:
            self._ledger.replayed()
        self._ledger.settle(wasted=not kind.continues)
        if self._sink.state.empty:
            self._join = None
        else:
            self._join = Join(self._sink, kind if self._choice.is_author else JoinKind.REPLACE)

    async def _request(self, route: Route, ticket: Ticket | None, plan: Plan) -> BaseException | None:
        sink, limits, timeouts = self._sink, route.limits, route.policy.timeouts
        # A hedge may have waited for its turn until the race was won.
        if self._rivals and any(rival.started for rival in self._rivals):
            if limits and ticket:
                limits.settle(ticket)
            return None
        record = self._ledger.open(sink.attempts + 1, route.model, plan.endpoint)
        if limits and ticket and limits.size > 1:
            record.member = ticket.member + 1

        def on_first(winner: LiveAttempt) -> None:
            record.first_chunk = time.time()
            if limits and ticket:
                limits.served(ticket)
            for rival in self._rivals:
                if rival is not winner:
                    rival.drop()
            self._choice.become_author()

        def on_done(winner: LiveAttempt, done: Done) -> None:
            self._finished = True
            for rival, (_, its_record) in self._rivals.items():
                if rival is not winner and its_record.ended is None:  # it has lost, and not yet noticed
                    self._ledger.close(its_record, rival.usage, route.input_tokens, 0, None)
            self._ledger.finish(record, winner.usage, reattached=plan.join is JoinKind.REATTACH)
            sink.finish(replace(done, model=route.model or done.model))

        continued = len(sink.state.text) + len(sink.state.reasoning) if plan.join.continues else 0
        idle = timeouts.idle_after(self._stalls)
        attempt = LiveAttempt(sink, self._join, timeouts.first_chunk, idle, self._deadline, on_first, on_done)
        try:
            if limits and ticket:
                attempt.on_headers = partial(limits.read_headers, ticket)
            self._rivals[attempt] = ticket, record
            if sink.watchdog:
                sink.watchdog.watched.add(attempt)
            sink.begin_attempt()
            with attempt.scope:
                await plan.run(attempt)
            attempt.conclude()
            if attempt.error and route.at(ticket.member if ticket else 0).recovers(plan, attempt.error):
                self._recovered += (attempt.error,)
            return attempt.error
        finally:
            if sink.watchdog:
                sink.watchdog.watched.discard(attempt)
            if limits and ticket:
                is_failure = attempt.error not in self._recovered
                failure = classify(attempt.error) if attempt.error and is_failure else None
                limits.settle(ticket, attempt.usage, failure, done=record.outcome == "done")
            if record.ended is None:
                prompt = (
                    route.input_tokens + estimate_tokens(0, continued) if _is_billed(attempt, plan) else 0
                )
                generated = attempt.output_tokens() if attempt.started else 0
                self._ledger.close(record, attempt.usage, prompt, generated, attempt.error)


def _is_billed(attempt: LiveAttempt, plan: Plan) -> bool:
    """A reply that began, or a request that we gave up on, has had its prompt read."""
    if plan.join in (JoinKind.REATTACH, JoinKind.REPLAY):
        return False
    return attempt.started or attempt.error is None or isinstance(attempt.error, (StreamTimeout, Truncated))
