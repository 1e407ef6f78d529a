"""One run of a job, from its planned rows to its output and exit status."""

import argparse
import os
from collections.abc import AsyncIterator

import anyio

from ...errors import ConfigError, StreamkitError
from ...journal import SQLiteJournal
from ...status import Status
from ...tasks import task_group
from .. import BAD_USAGE, INTERRUPTED
from .formats import JsonLines, Table, make_format
from .output import OutputFile, OutputStream
from .plan import Plan
from .runner import Item, Outcome, Runner
from .view import Tally, View, rows, say

FAILED = 1
_COMPLETE_NOTE = "run/complete"


class Job:
    def __init__(
        self,
        args: argparse.Namespace,
        plan: Plan,
        runner: Runner,
        journal: SQLiteJournal | None,
        output: OutputFile | OutputStream,
    ) -> None:
        self._args, self._plan, self._runner = args, plan, runner
        self._journal, self._output = journal, output
        self._resumable = bool(args.store) or isinstance(output, OutputFile)
        self._view = View(plan, runner, quiet=args.quiet, plain=args.verbose)
        self._tally = Tally()
        self._printer = output if isinstance(output, OutputStream) and not args.output else None
        """Set if rows are written as they finish, not in order at the end."""
        self._printed = bytearray()
        extension = os.path.splitext(args.output or "")[1][1:].lower()
        self._format_name = args.output_format or (extension if extension in ("csv", "tsv") else "jsonl")
        self._format = self._make_format(open_ended=plan.total is None)
        self._whole, self._feeding, self._reading = (anyio.CancelScope() for _ in range(3))
        self._begun = False
        self._about_output = ""
        self._interrupts = 0
        self._fatal: BaseException | None = None
        self._bad_input: ConfigError | None = None
        self._other_model_named = False

    def _make_format(self, *, open_ended: bool = False) -> JsonLines | Table:
        return make_format(self._format_name, self._plan.columns, open_ended=open_ended)

    def interrupt(self) -> None:
        """Ctrl-C or SIGTERM. The third gives up even on writing the output."""
        self._interrupts += 1
        if not self._begun or self._interrupts > 2:
            self._whole.cancel()
        elif self._interrupts == 2:
            self._runner.stop()
        else:
            self._stop_feeding()
            self._runner.wind_down()
            say("Stopping: letting the running streams end. Press Ctrl-C again to leave at once.")

    def _stop_feeding(self) -> None:
        self._feeding.cancel()
        self._reading.cancel()

    async def run(self) -> int:
        with self._whole:
            if self._plan.total is not None:
                await self._plan.read(self._check_model)
            try:
                if not await self._is_complete():
                    await self._run_and_write()
            except StreamkitError as error:
                if not self._begun:
                    raise
                say(f"streamkit: {error}")
                return FAILED
            self._view.summarise(self._tally)
        return self._conclude()

    def _completion(self, output_digest: str | None) -> list[str | None]:
        return [self._plan.digest.hexdigest(), self._format_name, output_digest]

    async def _is_complete(self) -> bool:
        """Every row is done, and the output already holds just these rows."""
        plan, output = self._plan, self._output
        if not (self._journal and isinstance(output, OutputFile) and plan.finished_before == plan.total):
            return False
        noted = await self._journal.note(_COMPLETE_NOTE)
        if not noted or noted["of"] != self._completion(output.digest()):
            return False
        self._tally.counts[Status.DONE], self._tally.cut = plan.count, noted["cut"]
        self._about_output = f"{output.name} already holds the {rows(plan.count)}"
        return True

    async def _replace(self, output: OutputFile) -> None:
        assert self._journal
        if self._plan.total is None and output.digest():  # it may hold rows that the pipe never got to
            async for _ in self._unwritten():  # for the tally
                pass
            self._about_output = f"{output.name} was left as it was, since the input was not read to its end"
            return
        digest = await output.replace(self._unwritten(), self._journal)
        self._about_output = f"Wrote {rows(self._plan.count)} to {output.name}"
        if self._tally.counts[Status.DONE] == self._plan.total:
            note = {"of": self._completion(digest), "cut": self._tally.cut}
            await self._journal.write_notes({_COMPLETE_NOTE: note})

    async def _run_and_write(self) -> None:
        async with task_group() as writing:
            if isinstance(self._output, OutputStream):
                writing.start_soon(self._output.run, self._view.print_rows)
            await self._run_rows()
            if isinstance(self._output, OutputFile):
                await self._replace(self._output)
                return
            async for page in self._unwritten():
                self._output.add(page)
                await self._output.room()
            self._output.close()

    async def _run_rows(self) -> None:
        with self._view.shown():
            async with task_group() as helpers:
                async with self._runner.running(self._on_end):
                    self._begun = True
                    helpers.start_soon(self._view.refresh)
                    if self._plan.total is None:
                        helpers.start_soon(self._read_pipe)
                    with self._feeding:
                        await self._feed()
                helpers.cancel_scope.cancel()

    async def _read_pipe(self) -> None:
        with self._reading:
            try:
                await self._plan.read(self._check_model)
            except ConfigError as error:  # the rows before it still run
                self._bad_input = error

    async def _feed(self) -> None:
        if self._printer:
            self._printer.add(self._format.header)
        async for page in self._plan.pages():
            if self._printer:
                self._printer.add(await self._from_store([item for item in page if item.prompt is None]))
                await self._printer.room()
            await self._runner.submit([item for item in page if item.prompt is not None])

    def _on_end(self, item: Item, outcome: Outcome, error: BaseException | None) -> None:
        if outcome.status.finished:
            self._view.ended[outcome.status] += 1
            if self._printer:
                self._printer.add(self._encode(item, outcome))
        if getattr(error, "fatal", False) and not self._fatal:
            self._fatal = error
            self._stop_feeding()
            self._runner.stop()

    def _encode(self, item: Item, outcome: Outcome) -> bytes:
        self._tally.add(item.id, outcome)
        if self._printer:
            self._printed += bytes(self._plan.count - len(self._printed))
            self._printed[item.number] = True
        return self._format.encode(item, outcome)

    async def _from_store(self, items: list[Item]) -> bytes:
        entries = await self._runner.results.entries([item.key for item in items])
        return b"".join([self._encode(item, Outcome.stored(entries.get(item.key))) for item in items])

    async def _unwritten(self) -> AsyncIterator[bytes]:
        if not self._printer:
            self._format = self._make_format()  # a pipe's columns are all known by now
            yield self._format.header
        printed = self._printed
        async for page in self._plan.pages():
            yield await self._from_store(
                [i for i in page if i.number >= len(printed) or not printed[i.number]]
            )

    def _check_model(self, named: str) -> None:
        model = self._args.model or ""
        if not self._other_model_named and named not in (model, model.partition(":")[2]):
            self._other_model_named = True
            used = model or "the workers' model"
            say(f"The input names the model {named[:100]!r}, but every row runs on {used}.")

    def _conclude(self) -> int:
        tally, cut_short = self._tally, self._whole.cancelled_caught
        if self._fatal:
            say(f"streamkit: the job was stopped: {self._fatal}")
        if self._bad_input:
            say(f"streamkit: {self._bad_input}")
        if self._about_output and not self._args.quiet:
            say(self._about_output)
        unfinished = cut_short or tally.counts[Status.PENDING] or self._plan.total is None
        if self._resumable and (unfinished or tally.failed):
            say(f"Run the same command again to {'carry on' if unfinished else 'retry what failed'}.")
        elif unfinished:
            say("Nothing was saved to carry on from. With -o FILE or --store PATH, it would be.")
        if self._interrupts:
            return INTERRUPTED
        if self._bad_input:
            return BAD_USAGE
        return FAILED if unfinished or tally.failed else 0
