"""One run of a job, for the command and for Python alike.

    read the rows -> plan them against the journal -> run those that are left -> write the output

- All that can be refused is refused before the first request. Piped rows go through the steps as they come.
- Rows that failed before run last: side by side, they would look like an endpoint that is down.
- The output is made from the journal, so it is the same however many runs it took.
- An output file is not replaced by a poorer one that came of a stop or of a mistake.
"""

import hashlib
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing, nullcontext, suppress
from typing import Any

import anyio
import anyio.from_thread
import anyio.to_thread
import msgspec

from ..errors import ConfigError, StreamkitError
from ..journal import SQLiteJournal
from ..runtime.collector import fewer_collections
from ..runtime.json import encode
from ..runtime.tasks import task_group
from ..state import Status
from .estimate import Estimate, estimate
from .inputs import Rows
from .items import Item, Outcome, Stage
from .manifest import Manifest
from .options import Options
from .outputs.destinations import OutputFile, OutputStream
from .outputs.formats import Encoder, Format
from .outputs.shape import Fields, Line, Shape
from .plan import Planner
from .report import Progress, Report, Totals, counted
from .runner import Runner
from .spool import Spool

MANIFEST_NOTE = "run/plan"
_COMPLETE_NOTE = "run/complete"
_TO_RUN = (Stage.NEW, Stage.BEGUN)


def page_note(number: int) -> str:
    """The name of the note that holds this page's keys and ids, for `streamkit status`."""
    return f"run/page/{number}"


class Watcher:
    """What a caller hears while a job runs. This one ignores it all."""

    def notice(self, message: str) -> None:
        """Something that the user should know, and that does not stop the job."""

    def watching(self, job: "BatchRun") -> AbstractAsyncContextManager[object]:
        """A block that is open while rows run."""
        return nullcontext()

    def show_rows(self, text: str) -> None:
        """Output whose destination is a terminal."""


class BatchRun:
    """`store` is the journal's path, or gives one for a digest of all that is asked. `kept` gets the rows."""

    def __init__(
        self,
        rows: Rows,
        runner: Runner,
        options: Options,
        watcher: Watcher,
        *,
        store: str | Callable[[str], str] | None,
        output: OutputFile | OutputStream | None,
        format: Format,
        kept: Spool[Fields] | None = None,
    ) -> None:
        self._rows, self._runner, self._options, self._watcher = rows, runner, options, watcher
        self._store, self._output, self._format, self._kept = store, output, format, kept
        self._journal: SQLiteJournal | None = None
        self._report = Report()
        self._ended: Counter[Status] = Counter()
        """The rows that this run has brought to an end."""
        self._printer = output if isinstance(output, OutputStream) and not output.in_order else None
        """Set if rows are written as they finish, not in order at the end."""
        self._printed = bytearray()
        self._planned_keys = hashlib.sha256()
        self._whole, self._reading = anyio.CancelScope(), anyio.CancelScope()
        self._started: float | None = None
        self._interrupts = self._pages = 0
        self._abandoned = self._model_noticed = False

    def interrupt(self) -> bool:
        """The first call lets the running rows end, and returns True. The second stops them too.

        The third gives up even on writing the output.
        """
        self._interrupts += 1
        if self._started is None or self._interrupts > 2:
            self._whole.cancel()
        elif self._interrupts == 2:
            self._runner.stop()
        else:
            self._reading.cancel()
            self._runner.wind_down()
            return True
        return False

    def abandon(self) -> None:
        """Stop as soon as running tools have stored their results, and write no output."""
        self._abandoned = True
        self._interrupts += 1
        if self._started is None or self._report.seconds:
            self._whole.cancel()
        else:
            self._runner.stop(gently=True)

    def progress(self) -> Progress:
        """While rows run."""
        manifest, activity = self._manifest, self._runner.activity()
        before = manifest.finished_before
        counts = self._ended + Counter({**activity.running, Status.DONE: before})
        counts[Status.ERROR] += manifest.stages.count(Stage.UNUSABLE)
        counts[Status.PENDING] = max(manifest.count - counts.total(), 0)
        return Progress(
            total=manifest.total,
            counts=counts,
            finished_before=before,
            elapsed=time.monotonic() - (self._started or time.monotonic()),
            tokens=activity.tokens,
            retries=activity.retries or {},
            tails=activity.tails,
        )

    async def estimate(self) -> Estimate:
        """A dry run, which sends and writes nothing."""
        async with AsyncExitStack() as stack:
            await self._prepare(stack, dry=True)
            if self._manifest.total is None:
                await self._manifest.read_pipe(self._planner.plan)
            return await estimate(self._manifest, self._runner, self._rows)

    async def run(self) -> Report:
        report = self._report
        with self._whole, fewer_collections():
            try:
                async with AsyncExitStack() as stack:
                    await self._prepare(stack, dry=False)
                    if not await self._is_complete():
                        await self._run_and_write()
                    report.finished_before = self._manifest.finished_before
                    untried = report.totals.pending or (report.fatal and report.totals.failed)
                    report.unfinished = bool(untried or self._manifest.total is None)
            except StreamkitError as error:
                if self._started is None:
                    raise
                report.failure = error
        report.interrupted = bool(self._interrupts)
        report.cut_short = self._whole.cancelled_caught or self._abandoned
        report.unfinished |= report.cut_short
        return report

    # Before the first request.

    async def _prepare(self, stack: AsyncExitStack, *, dry: bool) -> None:
        rows, runner, store, output = self._rows, self._runner, self._store, self._output
        await anyio.to_thread.run_sync(rows.check, anyio.from_thread.check_cancelled)
        self._manifest = manifest = stack.enter_context(
            closing(Manifest(rows, runner, self._options.samples or 1))
        )
        self._planner = planner = Planner(manifest, runner, self._options, rows.params)
        if isinstance(output, OutputFile):
            output.check_before_journal()
        if callable(store):
            await manifest.read()
            store = store(manifest.requests.hexdigest())
        if store and not (dry and not (os.path.exists(store) and os.path.getsize(store))):
            self._journal = await stack.enter_async_context(SQLiteJournal(store, read_only=dry))
            await self._take_up(self._journal, dry=dry)
        await stack.enter_async_context(runner.using(self._journal, dry=dry))
        if manifest.total is not None:
            await manifest.read()
            await manifest.plan(planner.plan if dry else self._plan)
            planner.redo.require_all_seen()
        if not dry:
            await self._note(planner.notes())

    async def _take_up(self, journal: SQLiteJournal, *, dry: bool) -> None:
        if journal.salvage:
            self._watcher.notice(
                f"The journal was damaged, and {counted(journal.salvage.done, 'answer')} could be saved. "
                f"Any others will be asked for again. The damaged file is kept as {journal.salvage.copy}."
            )
        if isinstance(self._output, OutputFile) and not dry:
            await self._output.check(journal)
        await self._planner.load(journal)

    async def _plan(self, items: list[Item]) -> None:
        await self._planner.plan(items)
        listed = [(item.key or {"problem": self._problem(item)}, item.row.id) for item in items]
        self._planned_keys.update(encode(listed))
        self._pages += 1
        await self._note({page_note(self._pages - 1): listed})
        if self._manifest.other_model and not self._model_noticed:
            self._model_noticed = True
            used = " and ".join(model.name or "the workers' model" for model in self._runner.models)
            named = self._manifest.other_model[:100]
            self._watcher.notice(f"The input names the model {named!r}, but every row runs on {used}.")

    async def _note(self, notes: dict[str, Any]) -> None:
        if self._journal:
            plan = {"total": self._manifest.total, "pages": self._pages}
            await self._journal.write_notes({MANIFEST_NOTE: plan, **notes})

    def _completion(self, output_digest: str | None) -> str:
        """All that bears on an output file."""
        rows = self._planned_keys.hexdigest(), self._manifest.carried.hexdigest()
        prices = self._runner.pricing.prices.identity
        return encode([rows, self._format, self._options.samples, prices, output_digest]).decode()

    async def _is_complete(self) -> bool:
        """Every row is done, and the output already holds just these rows."""
        manifest, output = self._manifest, self._output
        if not (self._journal and isinstance(output, OutputFile)) or self._kept is not None:
            return False
        noted = (
            await self._journal.note(_COMPLETE_NOTE) if manifest.finished_before == manifest.total else None
        )
        if not noted or noted["of"] != self._completion(output.digest()):
            return False
        self._report.totals = totals = msgspec.convert(noted["totals"], Totals)
        totals.cost_before, self._report.output = totals.cost or 0, "current"
        await self._note(self._planner.notes(ended=True))
        return True

    # Running.

    async def _run_and_write(self) -> None:
        output = self._output
        async with task_group() as writing:
            if isinstance(output, OutputStream):
                writing.start_soon(output.run, self._watcher.show_rows)
            await self._run_rows()
            if self._abandoned:
                writing.cancel_scope.cancel()
            elif isinstance(output, OutputFile):
                await self._write_file(output)
            else:
                async for data in self._unwritten():
                    if output:
                        output.add(data)
                        await output.room()
                if output:
                    output.close()
        if not (self._abandoned or self._report.totals.pending):
            await self._note(self._planner.notes(ended=True))

    async def _run_rows(self) -> None:
        report, self._started = self._report, time.monotonic()
        async with self._watcher.watching(self), task_group() as helpers:
            if self._manifest.total is None:
                helpers.start_soon(self._read_pipe)
            if self._printer:
                self._begin_output(open_ended=self._manifest.total is None)
                self._printer.add(self._encoder.header)
            await self._runner.run(self._feed, self._on_end)
            helpers.cancel_scope.cancel()
        report.seconds, report.fatal = time.monotonic() - self._started, self._runner.stopped_by
        activity = self._runner.activity()
        if self._ended or activity.tokens or activity.retries:
            report.activity = activity

    async def _read_pipe(self) -> None:
        with self._reading:
            try:
                await self._manifest.read_pipe(self._plan)
                self._planner.redo.require_all_seen()
            except ConfigError as error:  # the rows before it still run
                self._report.bad_input = error

    async def _feed(self, model: int) -> AsyncIterator[Sequence[Item]]:
        manifest, printer = self._manifest, self._printer
        is_pipe = (
            manifest.total is None
        )  # whose writer may be waiting for the answer to a row that failed before
        async for page in manifest.pages():
            items = [item for item in page if item.model == model]
            if printer:
                printer.add(
                    self._encode(await self._stored([item for item in items if item.stage >= Stage.DONE]))
                )
                await printer.room()
            failed = [item for item in items if item.stage == Stage.FAILED] if is_pipe else []
            yield [item for item in items if item.stage in _TO_RUN] + failed
        if not is_pipe and Stage.FAILED in manifest.stages:
            async for page in manifest.pages():
                yield [item for item in page if item.model == model and item.stage == Stage.FAILED]

    def _on_end(self, item: Item, outcome: Outcome) -> None:
        if outcome.status.finished:
            self._ended[outcome.status] += 1
            if self._printer:
                self._printer.add(self._encode([self.shape.line(item, outcome)]))

    # The output.

    def _begin_output(self, *, open_ended: bool = False) -> None:
        manifest, runner = self._manifest, self._runner
        known = (manifest.columns, runner.models, runner.output, manifest.schemas.values(), runner.pricing)
        self.shape = Shape(*known, sampled=self._options.samples is not None)
        self._encoder: Encoder = self._format.encoder(self.shape, self._rows.dataset, open_ended=open_ended)
        self._report.totals = Totals()

    def _problem(self, item: Item) -> str:
        return f"{self._rows.where(item.row.line)}: {item.row.problem}"

    async def _stored(self, items: list[Item]) -> list[Line]:
        entries = await self._runner.results.entries([item.key for item in items if item.key])
        lines = []
        for item in items:
            outcome = (
                Outcome.stored(entries.get(item.key)) if item.key else Outcome.unusable(self._problem(item))
            )
            if item.checked and outcome.state.done and outcome.state.done.output is None:
                outcome = outcome.checked(item, self._runner.output)
            lines.append(self.shape.line(item, outcome))
        return lines

    def _encode(self, lines: list[Line]) -> bytes:
        for line in lines:
            self._report.totals.add(line)
        if self._printer:
            self._printed += bytes(self._manifest.count - len(self._printed))
            for line in lines:
                self._printed[line.item.number] = True
        if self._kept is not None:
            self._kept.add([line.fields for line in lines])
        return self._encoder.encode(lines) if self._output else b""

    async def _unwritten(self) -> AsyncIterator[bytes]:
        if not self._printer:
            self._begin_output()  # a pipe's columns are all known by now
            yield self._encoder.header
        printed = self._printed
        async for page in self._manifest.pages():
            items = [item for item in page if item.number >= len(printed) or not printed[item.number]]
            yield self._encode(await self._stored(items))
        ending = self._encoder.ending()
        while (data := await anyio.to_thread.run_sync(next, ending, None)) is not None:
            yield data

    async def _write_file(self, output: OutputFile) -> None:
        journal, manifest, report = self._journal, self._manifest, self._report
        assert journal
        done = manifest.finished_before + self._ended[Status.DONE]
        is_whole = done == manifest.total
        was_stopped = self._interrupts or report.fatal or manifest.total is None
        if (
            not is_whole
            and (was_stopped or not self._ended[Status.DONE])
            and await output.holds_more(done, journal)
        ):
            report.output = "kept"
            await self._write_beside(output.partial(), done, journal)
            return
        digest = await output.replace(self._unwritten(), done, journal)
        report.output = "written"
        await output.partial().remove_if_ours(journal)
        if is_whole:
            await journal.write_notes(
                {_COMPLETE_NOTE: {"of": self._completion(digest), "totals": report.totals}}
            )

    async def _write_beside(self, partial: OutputFile, done: int, journal: SQLiteJournal) -> None:
        with suppress(ConfigError):  # someone else's file has that name
            await partial.check(journal)
            self._report.partial = partial.name
        if self._report.partial:
            await partial.replace(self._unwritten(), done, journal)
        else:
            async for _ in self._unwritten():  # for the totals
                pass
