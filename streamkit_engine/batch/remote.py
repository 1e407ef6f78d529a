"""Run rows on workers. Only a window of them is in Redis unfinished at a time, so a job can be stopped."""

import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any

import anyio
import msgspec

from ..chunks import Error, Usage
from ..errors import ConfigError
from ..journal import Entry, SQLiteJournal
from ..runtime.tasks import Signal, task_group
from ..state import Status, StreamState
from ..workers import Job, RedisService
from ..workers.sources import check_job
from .inputs.builder import Prompt
from .runner import TAILS, Activity, Item, OnEnd, Outcome

_JOB_NOTE = "run/job"
_LOOK = 0.5  # seconds between looks at the workers
_SMALLEST_WINDOW = 256
_UNCAPPED_WORKER = 5000
_NO_WORKER = "No worker is running yet. The rows will wait for `streamkit worker`."
_LOST = Entry("", [Error("Redis no longer holds this row", "StreamError")], Status.ERROR, 0, 0)

Say = Callable[[str], None]


class RemoteResults:
    def __init__(self, url: str) -> None:
        self.service = RedisService(url)

    async def entries(self, ids: Sequence[str]) -> dict[str, Entry]:
        return {record.entry.id: record.entry for record in await self.service.store.get_many(ids) if record}

    async def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        return {id: entry.status for id, entry in (await self.entries(ids)).items()}


@asynccontextmanager
async def open_remote(
    url: str, model: str | None, window: int | None, say: Say, journal: SQLiteJournal | None
) -> AsyncIterator["RemoteRunner"]:
    results = RemoteResults(url)
    async with results.service:
        if model:
            await _require_model(results.service, model, say)
        setups = sorted({worker.setup for worker in await results.service.workers() if worker.setup})
        name = await _job_name(journal, setups, say) if journal else " ".join(setups)
        yield RemoteRunner(results, name, window, say)


async def _require_model(service: RedisService, model: str, say: Say) -> None:
    if not (workers := await service.workers()):
        say(_NO_WORKER)
    while not workers:
        await anyio.sleep(_LOOK)
        workers = await service.workers()
    if others := {worker.model or "no named model" for worker in workers} - {model}:
        raise ConfigError(
            f"--model is {model}, but the workers run {', '.join(sorted(others))}; leave it out to use theirs"
        )


async def _job_name(journal: SQLiteJournal, setups: list[str], say: Say) -> str:
    """The same from run to run, until the workers have another model or other tools."""
    noted = await journal.note(_JOB_NOTE)
    if noted and noted["setups"] and setups and set(setups).isdisjoint(noted["setups"]):
        say("The workers' model or tools have changed, so every row is run afresh.")
        noted = None
    noted = noted or {"name": secrets.token_hex(8), "setups": []}
    await journal.write_notes({_JOB_NOTE: noted | {"setups": noted["setups"] or setups}})
    return str(noted["name"])


def _job(prompt: Prompt | None, params: dict[str, Any]) -> Job:
    return Job(prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}], params)


class RemoteRunner:
    """`name` keeps this job's answers apart from those of others that ask the same."""

    def __init__(self, results: RemoteResults, name: str, window: int | None, say: Say) -> None:
        self._say = say
        self.results = results
        self._service = results.service
        self._name = name
        self._chosen_window = window
        self._window = window or _SMALLEST_WINDOW
        self._items: dict[str, Item] = {}
        self._finishes = self._service.as_finished()
        self._changed = Signal()
        self._winding_down = self._stopped = False
        self._usage = Usage()
        self._running = 0
        self._tails: list[tuple[object, Status, str]] = []

    def request(self, prompt: Prompt, params: dict[str, Any]) -> Any:
        check_job(job := _job(prompt, params))
        return [self._name, msgspec.to_builtins(job)]

    @asynccontextmanager
    async def running(self, on_end: OnEnd) -> AsyncIterator[None]:
        if not await self._service.workers():
            self._say(_NO_WORKER)
        async with task_group() as tasks:
            tasks.start_soon(self._collect, on_end)
            tasks.start_soon(self._look)
            yield
            while self._items and not self._winding_down:
                await self._changed.wait()
            await self._withdraw_unstarted()
            while self._items and not self._stopped:
                await self._changed.wait()
            tasks.cancel_scope.cancel()

    async def submit(self, items: Sequence[Item]) -> None:
        while items:
            while (room := self._window - len(self._items)) < 1:
                await self._changed.wait()
            some, items = {item.key: item for item in items[:room]}, items[room:]
            self._items |= some  # first, so that they are withdrawn if this is interrupted
            jobs = {key: _job(item.prompt, item.params) for key, item in some.items()}
            try:
                await self._service.submit_many(jobs, retry=True)
            finally:
                self._finishes.add(some)
                self._changed.notify()

    async def _collect(self, on_end: OnEnd) -> None:
        while True:
            async for key, record in self._finishes:
                if item := self._items.pop(key, None):
                    outcome = Outcome.stored(record.entry if record else _LOST)
                    self._usage += outcome.state.usage
                    error = outcome.state.error
                    on_end(item, outcome, error.exception() if error else None)
                    self._changed.notify()
            await self._changed.wait()

    async def _look(self) -> None:
        said: set[str] = set()
        while True:
            workers = await self._service.workers()
            capacity = sum(worker.concurrency or _UNCAPPED_WORKER for worker in workers)
            self._window = self._chosen_window or max(2 * capacity, _SMALLEST_WINDOW)
            self._running = sum(worker.running for worker in workers)
            for reason in {worker.halted for worker in workers if worker.halted} - said:
                said.add(reason)
                self._say(f"A worker has halted, and its rows wait: {reason}")
            shown = dict(islice(self._items.items(), TAILS))
            self._tails = [
                (shown[key].id, entry.status, StreamState(entry.chunks).tail(400))
                for key, entry in (await self.results.entries(list(shown))).items()
                if entry.status is not Status.PENDING
            ]
            self._changed.notify()
            await anyio.sleep(_LOOK)

    async def _withdraw_unstarted(self) -> None:
        keys = list(self._items)
        statuses = await self.results.statuses(keys)
        for key in keys:
            if statuses.get(key, Status.PENDING) is Status.PENDING:
                self._items.pop(key, None)
                await self._service.abort(key)

    def wind_down(self) -> None:
        self._winding_down = True
        self._changed.notify()

    def stop(self) -> None:
        """The workers finish what they have begun, and the next run finds it."""
        self._stopped = True
        self.wind_down()

    def activity(self) -> Activity:
        return Activity(
            running={Status.STREAMING: min(self._running, len(self._items))},
            tokens=self._usage.output_tokens,
            usage=self._usage,
            retries=None,
            tails=self._tails,
        )
