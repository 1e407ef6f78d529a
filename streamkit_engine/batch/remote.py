"""Run rows on workers. Only a window of them is in Redis unfinished at a time, so a job can be stopped.

Redis forgets, so each row is copied into the local journal as it finishes, and only then counts as ended.
"""

import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any

import anyio
import anyio.to_thread
import msgspec
from msgspec.structs import replace

from ..agents.output import Output
from ..chunks import Done, Error, Usage
from ..errors import ConfigError
from ..journal import Claim, Entry, SQLiteJournal
from ..runtime.tasks import Signal, task_group
from ..state import Status, StreamState
from ..workers import Job, RedisService
from ..workers.sources import check_job
from .cost import Pricing
from .inputs.builder import Prompt
from .inputs.records import BadRow
from .items import Item, Model, Outcome, prompt_of
from .options import Options
from .prices import Prices
from .runner import TAILS, Activity, Feed, OnEnd, Results, Unstored

_JOB_NOTE = "run/job"
_LOOK = 0.5  # seconds between looks at the workers
_SMALLEST_WINDOW = 256
_UNCAPPED_WORKER = 5000
_NO_WORKER = "No worker is running yet. The rows will wait for `streamkit worker`."
_LOST = Error("Redis no longer holds this row", "StreamError")

Say = Callable[[str], None]


class RemoteResults:
    def __init__(self, url: str) -> None:
        self.service = RedisService(url)

    async def entries(self, ids: Sequence[str]) -> dict[str, Entry]:
        return {record.entry.id: record.entry for record in await self.service.store.get_many(ids) if record}

    async def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        return {id: entry.status for id, entry in (await self.entries(ids)).items()}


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


async def _job_name(journal: SQLiteJournal, setups: list[str], say: Say, dry: bool) -> str:
    """The same from run to run, until the workers have another model or other tools."""
    noted = await journal.note(_JOB_NOTE)
    if noted and noted["setups"] and setups and set(setups).isdisjoint(noted["setups"]):
        say("The workers' model or tools have changed, so every row is run afresh.")
        noted = None
    noted = noted or {"name": secrets.token_hex(8), "setups": []}
    if not dry:
        await journal.write_notes({_JOB_NOTE: noted | {"setups": noted["setups"] or setups}})
    return str(noted["name"])


def _failed(key: str, error: Error) -> Entry:
    return Entry(key, [error], Status.ERROR, 0, 0)


class RemoteRunner:
    """`model`, if given, is what the workers must have."""

    stopped_by = None

    def __init__(self, url: str, model: str | None, options: Options, say: Say) -> None:
        if options.budget.job or options.budget.stream or options.max_cost:
            raise ConfigError("budgets cannot be kept on workers; limit the rows with --max-tokens N")
        self._say = say
        self._remote = RemoteResults(url)
        self._service = self._remote.service
        self.models = [Model(model, None)]
        self.output = None if options.output_type is None else Output(options.output_type)
        self.pricing = Pricing(Prices(options.prices, [None]), self.models)
        self.results: Results = Unstored()
        self._chosen_window = options.concurrency
        self._window = options.concurrency or _SMALLEST_WINDOW
        self._items: dict[str, Item] = {}
        self._finished: list[Entry] = []  # and not yet copied
        self._finishes = self._service.as_finished()
        self._changed = Signal()
        self._winding_down = self._stopped = False
        self._usage = Usage()
        self._running = 0
        self._tails: list[tuple[object, Status, str]] = []

    @asynccontextmanager
    async def using(self, journal: SQLiteJournal | None, *, dry: bool) -> AsyncIterator[None]:
        self._journal, self.results = journal, journal or self.results
        self._feeding = anyio.CancelScope()
        async with self._service:
            if self.models[0].name and not dry:
                await _require_model(self._service, self.models[0].name, self._say)
            workers = await self._service.workers()
            self.models[0] = Model(self.models[0].name or next((each.model for each in workers), None), None)
            setups = sorted({worker.setup for worker in workers if worker.setup})
            # It keeps this job's answers apart from those of others that ask the same.
            self._name = await _job_name(journal, setups, self._say, dry) if journal else " ".join(setups)
            yield

    def _job(self, prompt: Prompt, params: dict[str, Any]) -> Job:
        if self.output:
            params = {"response_format": self.output.response_format} | params
        return Job(prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}], params)

    def request(self, model: int, prompt: Prompt, params: dict[str, Any]) -> Any:
        check_job(job := self._job(prompt, params))
        return [self._name, msgspec.to_builtins(job)]

    def require_sendable(self, model: int, params: dict[str, Any]) -> None:
        """Only the workers know their presets."""

    async def run(self, feed: Feed, on_end: OnEnd) -> None:
        if not await self._service.workers():
            self._say(_NO_WORKER)
        async with task_group() as tasks:
            tasks.start_soon(self._collect)
            tasks.start_soon(self._copy_as_they_finish, on_end)
            tasks.start_soon(self._look)
            with self._feeding:
                async for items in feed(0):
                    await self._submit(items)
            while self._items and not self._winding_down:
                await self._changed.wait()
            await self._withdraw_unstarted()
            while self._finished or (self._items and not self._stopped):
                await self._changed.wait()
            tasks.cancel_scope.cancel()

    async def _submit(self, items: Sequence[Item]) -> None:
        while items:
            while (room := self._window - len(self._items)) < 1:
                await self._changed.wait()
            some, items = items[:room], items[room:]
            jobs: dict[str, Job] = {}
            try:
                for item in some:
                    await self._add_job(item, jobs)
                await self._service.submit_many(jobs, retry=True)
            finally:
                self._finishes.add(jobs)
                self._changed.notify()

    async def _add_job(self, item: Item, jobs: dict[str, Job]) -> None:
        self._items[item.key] = item  # first, so that it is withdrawn if this is interrupted
        prompt = item.row.prompt
        try:
            if item.row.files:
                name = self.models[0].name
                prompt = await anyio.to_thread.run_sync(lambda: prompt_of(item.row, name, loaded=True))
            jobs[item.key] = self._job(prompt, item.params)
        except BadRow as problem:
            self._finished.append(_failed(item.key, Error(str(problem), "ConfigError")))

    async def _collect(self) -> None:
        while True:
            async for key, record in self._finishes:
                if key in self._items:
                    self._finished.append(record.entry if record else _failed(key, _LOST))
                    self._changed.notify()
            await self._changed.wait()

    async def _copy_as_they_finish(self, on_end: OnEnd) -> None:
        while True:
            while not self._finished:
                await self._changed.wait()
            entries = [self._unchecked(entry) for entry in self._finished]
            if self._journal:
                # Redis has all of a stream, its earlier runs included.
                await self._journal.claim([Claim(entry.id, None, fresh=True) for entry in entries])
                await self._journal.write(entries)
            del self._finished[: len(entries)]
            for entry in entries:
                outcome = Outcome.stored(entry)
                self._usage += outcome.state.usage
                if item := self._items.pop(entry.id, None):
                    on_end(item, outcome.checked(item, self.output))
            self._changed.notify()

    def _unchecked(self, entry: Entry) -> Entry:
        """A worker knows the schema, but not the job's Python type."""
        if not self.output:
            return entry
        chunks = [replace(chunk, output=None) if type(chunk) is Done else chunk for chunk in entry.chunks]
        return replace(entry, chunks=chunks)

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
                (shown[key].row.id, entry.status, StreamState(entry.chunks).tail(400))
                for key, entry in (await self._remote.entries(list(shown))).items()
                if entry.status is not Status.PENDING
            ]
            self._changed.notify()
            await anyio.sleep(_LOOK)

    async def _withdraw_unstarted(self) -> None:
        keys = list(self._items)
        statuses = await self._remote.statuses(keys)
        for key in keys:
            if statuses.get(key, Status.PENDING) is Status.PENDING:
                self._items.pop(key, None)
                await self._service.abort(key)

    def wind_down(self) -> None:
        self._winding_down = True
        self._feeding.cancel()
        self._changed.notify()

    def stop(self, *, gently: bool = False) -> None:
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
