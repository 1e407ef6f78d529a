"""One run of a job: from its manifest, through a runner, to its output and a report."""

import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext

import anyio

from ..errors import ConfigError, StreamkitError
from ..journal import SQLiteJournal
from ..runtime.tasks import task_group
from ..state import Status
from .encoding import JsonLines, Table, make_format
from .inputs import Rows
from .manifest import Manifest
from .output import OutputFile, OutputStream
from .report import Report
from .runner import Item, Outcome, Runner

_COMPLETE_NOTE = "run/complete"


class Watcher:
    """What a caller hears while a job runs. This one ignores it all."""

    def model_named(self, model: str) -> None:
        """A row names a model of its own."""

    def watching(self, run: "BatchRun") -> AbstractAsyncContextManager[object]:
        """A block that is open while rows run."""
        return nullcontext()

    def show_rows(self, text: str) -> None:
        """Output whose destination is a terminal."""


@asynccontextmanager
async def open_batch(
    rows: Rows,
    open_runner: Callable[[SQLiteJournal | None], AbstractAsyncContextManager[Runner]],
    journal_path: str | None,
    output: OutputFile | OutputStream,
    format: str,
    watcher: Watcher,
) -> AsyncIterator["BatchRun"]:
    """All that can be refused is refused here, before the first request."""
    async with AsyncExitStack() as stack:
        journal = await stack.enter_async_context(SQLiteJournal(journal_path)) if journal_path else None
        if journal and isinstance(output, OutputFile):
            await output.check(journal)
        runner = await stack.enter_async_context(open_runner(journal))
        manifest = Manifest(rows, stack.enter_context(tempfile.TemporaryFile()), journal, runner)  # noqa: SIM115
        yield BatchRun(manifest, runner, journal, output, format, watcher)


class BatchRun:
    def __init__(
        self,
        manifest: Manifest,
        runner: Runner,
        journal: SQLiteJournal | None,
        output: OutputFile | OutputStream,
        format: str,
        watcher: Watcher,
    ) -> None:
        self.manifest, self.runner = manifest, runner
        self.ended: Counter[Status] = Counter()
        """The rows that this run has brought to an end."""
        self._journal, self._output, self._watcher = journal, output, watcher
        self._report = Report()
        self._totals = self._report.totals
        self._printer = output if isinstance(output, OutputStream) and not output.in_order else None
        """Set if rows are written as they finish, not in order at the end."""
        self._printed = bytearray()
        self._format_name = format
        self._format = self._make_format(open_ended=manifest.total is None)
        self._whole, self._feeding, self._reading = (anyio.CancelScope() for _ in range(3))
        self._begun = False
        self._interrupts = 0

    def _make_format(self, *, open_ended: bool = False) -> JsonLines | Table:
        return make_format(self._format_name, self.manifest.columns, open_ended=open_ended)

    def interrupt(self) -> bool:
        """The first call lets the running rows end, and returns True. The second stops them too.

        The third gives up even on writing the output.
        """
        self._interrupts += 1
        if not self._begun or self._interrupts > 2:
            self._whole.cancel()
        elif self._interrupts == 2:
            self.runner.stop()
        else:
            self._stop_feeding()
            self.runner.wind_down()
            return True
        return False

    def _stop_feeding(self) -> None:
        self._feeding.cancel()
        self._reading.cancel()

    async def run(self) -> Report:
        report = self._report
        with self._whole:
            if self.manifest.total is not None:
                await self.manifest.read(self._watcher.model_named)
            try:
                if not await self._is_complete():
                    await self._run_and_write()
            except StreamkitError as error:
                if not self._begun:
                    raise
                report.failure = error
        report.interrupted, report.cut_short = bool(self._interrupts), self._whole.cancelled_caught
        report.unfinished = bool(
            report.cut_short or self._totals.counts[Status.PENDING] or self.manifest.total is None
        )
        return report

    def _completion(self, output_digest: str | None) -> list[str | None]:
        return [self.manifest.digest.hexdigest(), self._format_name, output_digest]

    async def _is_complete(self) -> bool:
        """Every row is done, and the output already holds just these rows."""
        manifest, output = self.manifest, self._output
        if not (
            self._journal and isinstance(output, OutputFile) and manifest.finished_before == manifest.total
        ):
            return False
        noted = await self._journal.note(_COMPLETE_NOTE)
        if not noted or noted["of"] != self._completion(output.digest()):
            return False
        self._totals.counts[Status.DONE], self._totals.cut = manifest.count, noted["cut"]
        self._report.output = "current"
        return True

    async def _replace(self, output: OutputFile) -> None:
        assert self._journal
        if self.manifest.total is None and output.digest():  # it may hold rows that the pipe never got to
            async for _ in self._unwritten():  # for the totals
                pass
            self._report.output = "kept"
            return
        digest = await output.replace(self._unwritten(), self._journal)
        self._report.output = "written"
        if self._totals.counts[Status.DONE] == self.manifest.total:
            note = {"of": self._completion(digest), "cut": self._totals.cut}
            await self._journal.write_notes({_COMPLETE_NOTE: note})

    async def _run_and_write(self) -> None:
        async with task_group() as writing:
            if isinstance(self._output, OutputStream):
                writing.start_soon(self._output.run, self._watcher.show_rows)
            await self._run_rows()
            if isinstance(self._output, OutputFile):
                await self._replace(self._output)
                return
            async for page in self._unwritten():
                self._output.add(page)
                await self._output.room()
            self._output.close()

    async def _run_rows(self) -> None:
        async with self._watcher.watching(self), task_group() as helpers:
            async with self.runner.running(self._on_end):
                self._begun = True
                if self.manifest.total is None:
                    helpers.start_soon(self._read_pipe)
                with self._feeding:
                    await self._feed()
            helpers.cancel_scope.cancel()

    async def _read_pipe(self) -> None:
        with self._reading:
            try:
                await self.manifest.read(self._watcher.model_named)
            except ConfigError as error:  # the rows before it still run
                self._report.bad_input = error

    async def _feed(self) -> None:
        if self._printer:
            self._printer.add(self._format.header)
        async for page in self.manifest.pages():
            if self._printer:
                self._printer.add(await self._from_store([item for item in page if item.prompt is None]))
                await self._printer.room()
            await self.runner.submit([item for item in page if item.prompt is not None])

    def _on_end(self, item: Item, outcome: Outcome, error: BaseException | None) -> None:
        if outcome.status.finished:
            self.ended[outcome.status] += 1
            if self._printer:
                self._printer.add(self._encode(item, outcome))
        if getattr(error, "fatal", False) and not self._report.fatal:
            self._report.fatal = error
            self._stop_feeding()
            self.runner.stop()

    def _encode(self, item: Item, outcome: Outcome) -> bytes:
        self._totals.add(item.id, outcome)
        if self._printer:
            self._printed += bytes(self.manifest.count - len(self._printed))
            self._printed[item.number] = True
        return self._format.encode(item, outcome)

    async def _from_store(self, items: list[Item]) -> bytes:
        entries = await self.runner.results.entries([item.key for item in items])
        return b"".join([self._encode(item, Outcome.stored(entries.get(item.key))) for item in items])

    async def _unwritten(self) -> AsyncIterator[bytes]:
        if not self._printer:
            self._format = self._make_format()  # a pipe's columns are all known by now
            yield self._format.header
        printed = self._printed
        async for page in self.manifest.pages():
            yield await self._from_store(
                [i for i in page if i.number >= len(printed) or not printed[i.number]]
            )
