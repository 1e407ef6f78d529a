"""Run rows in this process. Each model has a queue of its own, so a slow or broken one holds up no other."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any

import anyio
import anyio.to_thread

from ..agents import Agent
from ..agents.answers import Output
from ..chunks import NO_USAGE
from ..errors import BudgetExceeded, ConfigError
from ..journal import Claim, Entry, SQLiteJournal
from ..journal.codec import fingerprint, stand_in
from ..providers import Client
from ..queue import Budget, Stream, StreamQueue
from ..runtime.tasks import task_group
from ..state import Status, prompt_tokens
from .asker import Asker
from .cost import Pricing, Purse
from .inputs.builder import Prompt
from .items import Item, Outcome, Stage, prompt_of
from .options import CONCURRENCY, Options
from .prices import Prices
from .runner import TAILS, Activity, Feed, OnEnd, Results, Unstored

_COST_CHECK = 0.1  # seconds
_LONGEST_KEPT = 4000  # tokens; storing a longer request would cost more than sending it


class LocalRunner:
    """The clients and agents must stay entered while it is used.

    Without `keep_requests`, the journal has only their fingerprints, as it always has of long ones.
    """

    def __init__(self, asked: Sequence[Client | Agent], options: Options, *, keep_requests: bool) -> None:
        self.output = _output_of(asked, options.output_type)
        self._askers = [Asker(each, options.output_type, self.output) for each in asked]
        self.models = [asker.model for asker in self._askers]
        names = [model.name for model in self.models]
        if not names or len(set(names)) < len(names):
            raise ConfigError("a job needs one or more models, each with a name of its own")
        answering = [name for asker in self._askers for name in asker.names]
        if strangers := options.prices.keys() - {None, *answering}:
            raise ConfigError(
                f"--price names {strangers.pop()!r}, but this job's models are {', '.join(answering)}"
            )
        self._options, self.keeps_requests = options, keep_requests
        self.pricing = Pricing(Prices(options.prices, names), self.models)
        self.purse = Purse(options.max_cost, self.pricing) if options.max_cost else None
        for name, addresses in self.models if self.purse else ():
            if not self.pricing.prices.rates(name, addresses[0] if addresses else None, time.time(), 0, {}):
                raise self.pricing.prices.unknown(name)
        self.unstored = Unstored()
        self.results: Results = self.unstored
        self.out_of_money = False
        self.fatal: BaseException | None = None
        self._lanes: list[_Lane] = []

    @property
    def stopped_by(self) -> BaseException | None:
        return self.fatal or (self.purse.error() if self.purse and self.out_of_money else None)

    @asynccontextmanager
    async def using(self, journal: SQLiteJournal | None, *, dry: bool) -> AsyncIterator[None]:
        self.results = journal or self.unstored
        concurrency, budget = self._options.concurrency or CONCURRENCY, self._options.budget
        self._lanes = [_Lane(self, asker, journal, concurrency, budget) for asker in self._askers]
        yield

    def request(self, model: int, prompt: Prompt, params: dict[str, Any]) -> Any:
        return self._askers[model].request(prompt, params)

    def require_sendable(self, model: int, params: dict[str, Any]) -> None:
        self._askers[model].require_sendable(params)

    async def run(self, feed: Feed, on_end: OnEnd) -> None:
        self._on_end = on_end
        self._tokens = 0
        async with task_group() as helpers:
            if self.purse:
                helpers.start_soon(self._watch_cost, self.purse)
            async with task_group() as lanes:
                for number, lane in enumerate(self._lanes):
                    lanes.start_soon(lane.run, feed, number)
            helpers.cancel_scope.cancel()

    def ended(self, item: Item, outcome: Outcome) -> None:
        if self.purse and (unpriced := self.purse.settle(item, outcome)):
            self._halt(self.pricing.prices.unknown(unpriced))
        self._on_end(item, outcome)
        # Each queue keeps to the budget by itself, but knows nothing of the others.
        if len(self._lanes) > 1 and (limit := self._options.budget.job):
            self._tokens += outcome.state.usage.total_tokens
            if self._tokens >= limit:
                message = f"the job has spent its budget of {limit:,} tokens"
                self._halt(BudgetExceeded(message, code="job", fatal=True))

    async def _watch_cost(self, purse: Purse) -> None:
        while True:
            await anyio.sleep(_COST_CHECK)
            running = [(item, s.usage, s.state.generated_tokens) for s, item in self._started()]
            if running and purse.overrun(running):
                self.out_of_money = True
                self.stop(gently=True)
                return

    def _halt(self, why: BaseException) -> None:
        self.fatal = self.fatal or why
        self.stop(gently=True)

    def wind_down(self) -> None:
        for lane in self._lanes:
            lane.wind_down()

    def stop(self, *, gently: bool = False) -> None:
        for lane in self._lanes:
            lane.stop(gently=gently)

    def _started(self) -> Iterator[tuple[Stream, Item]]:
        for lane in self._lanes:
            yield from (pair for pair in lane.items.items() if pair[0].status is not Status.PENDING)

    def activity(self) -> Activity:
        running: Counter[Status] = Counter()
        retries: Counter[str] = Counter()
        usage, tokens = NO_USAGE, 0
        for lane in self._lanes:
            statistics = lane.queue.statistics()
            # One whose end is on its way to the journal has already given its slot to the next.
            running[Status.STREAMING] += min(statistics.streaming, lane.concurrency - statistics.retrying)
            running[Status.RETRYING] += statistics.retrying
            retries.update(statistics.retries)
            usage += statistics.usage
            tokens += lane.tokens + sum(map(_generated, lane.items))
        shown = islice(self._started(), TAILS)
        tails = [(item.row.id, s.status, s.state.tail(400) or s.reasoning[-400:]) for s, item in shown]
        return Activity(running=running, tokens=tokens, usage=usage, retries=retries, tails=tails)


def _output_of(asked: Sequence[Client | Agent], output_type: Any) -> Output | None:
    if output_type is None and asked:
        output_type, *others = [each.output_type if isinstance(each, Agent) else None for each in asked]
        if any(other != output_type for other in others):
            raise ConfigError("the agents of one job must have the same output_type")
    return None if output_type is None else Output(output_type)


class _Claims:
    """A `Journal` that need not ask the file about the keys that the plan found to be new."""

    def __init__(self, journal: SQLiteJournal) -> None:
        self.new: dict[str, str] = {}
        """Each with its request's fingerprint."""
        self._journal = journal

    async def claim(self, claims: Sequence[Claim]) -> Sequence[Entry | None]:
        known = [claim for claim in claims if claim.id not in self.new]
        stored = (
            dict(zip((c.id for c in known), await self._journal.claim(known), strict=True)) if known else {}
        )
        for claim in claims:
            if claim.id in self.new:
                self._journal.claim_new(claim, self.new.pop(claim.id))
        return [stored.get(claim.id) for claim in claims]

    async def write(self, entries: Sequence[Entry]) -> Collection[str]:
        return await self._journal.write(entries)


class _Lane:
    """One model's rows. `items` holds each from when it is queued until it has ended, or the run has."""

    def __init__(
        self,
        runner: LocalRunner,
        asker: Asker,
        journal: SQLiteJournal | None,
        concurrency: int,
        budget: Budget,
    ) -> None:
        self._runner, self._asker, self.concurrency = runner, asker, concurrency
        self._claims = _Claims(journal) if journal else None
        self.items: dict[Stream, Item] = {}
        self.tokens = 0
        self._feeding, self._draining = anyio.CancelScope(), anyio.Event()
        self.queue = StreamQueue(
            concurrency,
            max_pending=concurrency,
            journal=self._claims,
            budget=budget if budget.job or budget.stream else None,
            on_done=self._ended,
            on_error=self._ended,
        )

    async def run(self, feed: Feed, number: int) -> None:
        async with task_group() as helpers:
            async with self.queue:
                helpers.start_soon(self._drain_when_told)
                with self._feeding:
                    await self._feed(feed, number)
            helpers.cancel_scope.cancel()
        self._settle_those_left()

    async def _feed(self, feed: Feed, number: int) -> None:
        purse = self._runner.purse
        async for items in feed(number):
            for item in items:
                if purse and not await purse.admit(item):
                    self._runner.out_of_money = True
                    return
                try:
                    await self._submit(item)
                except anyio.get_cancelled_exc_class():
                    if purse:  # or another model's rows would wait for ever for what was set aside
                        purse.settle(item, Outcome.stored(None))
                    raise
                if self._feeding.cancel_called:  # just as there was room for it
                    self._leave([stream for stream in self.items if stream.status is Status.PENDING])
                    return

    async def _submit(self, item: Item) -> None:
        asker, row, params = self._asker, item.row, item.params
        source = await asker.source_with_files(row, params) if row.files else asker.source(row.prompt, params)
        request = None
        if self._claims:
            asked = item.asked
            if params is not row.params:  # a further sample has another seed
                asked = fingerprint(asker.request(prompt_of(row, asker.model.name), params))
            if not self._runner.keeps_requests or row.files or prompt_tokens(row.prompt) > _LONGEST_KEPT:
                request = stand_in(asked)
            if item.stage == Stage.NEW:
                self._claims.new[item.key] = asked
        self.items[await self.queue.submit(source, id=item.key, request=request)] = item

    def _ended(self, stream: Stream) -> None:
        self.tokens += _generated(stream)
        outcome = Outcome.of(stream.status, stream.attempts, stream.state, stream.memo)
        self._runner.ended(self.items.pop(stream), outcome)
        if getattr(stream.error, "fatal", False):
            self._runner.fatal = self._runner.fatal or stream.error
            self.stop(gently=True)

    def wind_down(self) -> None:
        # One that holds a slot but waits for a rate limit has sent nothing either.
        self._leave([stream for stream in self.items if stream.timings.started is None])

    def stop(self, *, gently: bool) -> None:
        self._leave([] if gently else list(self.items))
        self._draining.set()

    async def _drain_when_told(self) -> None:
        await self._draining.wait()
        await self.queue.drain()

    def _leave(self, streams: list[Stream]) -> None:
        self._feeding.cancel()
        self.queue.concurrency = 0
        for stream in streams:
            self.queue.hand_over(stream.id)

    def _settle_those_left(self) -> None:
        for stream, item in self.items.items():
            self.tokens += _generated(stream)
            entry = Entry(stream.id, stream.state.replay(), Status.PENDING, stream.attempts, 0, stream.memo)
            self._runner.unstored[stream.id] = entry
            if self._runner.purse:
                self._runner.purse.settle(item, Outcome.stored(entry))
        self.items.clear()


def _generated(stream: Stream) -> int:
    return 0 if stream.status is Status.PENDING else stream.state.generated_tokens
