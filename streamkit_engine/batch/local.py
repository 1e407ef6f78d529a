"""Run rows in this process."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any

from ..agents.agent import Model
from ..journal import Entry, SQLiteJournal
from ..providers import Client
from ..queue import Budget, Stream, StreamQueue
from ..state import Status
from .inputs.builder import Prompt
from .runner import TAILS, Activity, Item, OnEnd, Outcome, Results

_CONCURRENCY = 64


class _Unfinished(dict[str, Entry]):
    """With no journal, all there is to look up is how far the streams that were stopped had come."""

    async def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        return {id: entry.status for id, entry in (await self.entries(ids)).items()}

    async def entries(self, ids: Sequence[str]) -> dict[str, Entry]:
        return {id: self[id] for id in ids if id in self}


class LocalRunner:
    """`model` answers the rows: `llm` itself, or an agent on it."""

    def __init__(
        self,
        llm: Client,
        model: Model,
        journal: SQLiteJournal | None,
        concurrency: int | None,
        budget: Budget,
    ) -> None:
        self._llm = llm
        self._source = model.source
        self._unfinished = _Unfinished()
        self.results: Results = journal or self._unfinished
        self._items: dict[Stream, Item] = {}
        self._tokens = 0
        self._concurrency = concurrency or _CONCURRENCY
        self._queue = StreamQueue(
            self._concurrency,
            max_pending=self._concurrency,
            journal=journal,
            budget=budget if budget.job or budget.stream else None,
            on_done=self._ended,
            on_error=self._ended,
        )

    def request(self, prompt: Prompt, params: dict[str, Any]) -> Any:
        return self._source(prompt, **params).request

    @asynccontextmanager
    async def running(self, on_end: OnEnd) -> AsyncIterator[None]:
        self._on_end = on_end
        async with self._llm, self._queue:
            yield

    async def submit(self, items: Sequence[Item]) -> None:
        for item in items:
            assert item.prompt is not None
            stream = await self._queue.submit(self._source(item.prompt, **item.params), id=item.key)
            self._items[stream] = item
            if not self._queue.concurrency:  # the job was stopped just as there was room for it
                self._leave([stream])
                return

    def _ended(self, stream: Stream) -> None:
        self._tokens += _generated(stream)
        outcome = Outcome.of(stream.status, stream.attempts, stream.state)
        self._on_end(self._items.pop(stream), outcome, stream.error)

    def wind_down(self) -> None:
        # One that holds a slot but waits for a rate limit has sent nothing either.
        self._leave([stream for stream in self._items if stream.timings.started is None])

    def stop(self) -> None:
        self._leave(list(self._items))

    def _leave(self, streams: list[Stream]) -> None:
        self._queue.concurrency = 0
        for stream in streams:
            self._queue.hand_over(stream.id)
            if stream.status is Status.ABORTED:  # rather than already on its way to the journal
                del self._items[stream]
                self._tokens += _generated(stream)
                chunks = stream.state.replay()
                self._unfinished[stream.id] = Entry(stream.id, chunks, Status.PENDING, stream.attempts, 0)

    def activity(self) -> Activity:
        statistics = self._queue.statistics()
        shown = islice((stream for stream in self._items if stream.status is not Status.PENDING), TAILS)
        # One whose end is on its way to the journal has already given its slot to the next.
        streaming = min(statistics.streaming, self._concurrency - statistics.retrying)
        return Activity(
            running={Status.STREAMING: streaming, Status.RETRYING: statistics.retrying},
            tokens=self._tokens + sum(map(_generated, self._items)),
            usage=statistics.usage,
            retries=statistics.retries,
            tails=[(self._items[s].id, s.status, s.state.tail(400) or s.reasoning[-400:]) for s in shown],
        )


def _generated(stream: Stream) -> int:
    return 0 if stream.status is Status.PENDING else stream.state.generated_tokens
