"""What a job shows on standard error: live on a terminal, and as plain lines anywhere else."""

import json
import math
import sys
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from rich.console import Console
from rich.constrain import Constrain
from rich.live import Live

from ...batch.estimate import Estimate
from ...batch.job import BatchRun, Watcher
from ...batch.report import Report, counted
from ...runtime.tasks import TICK, next_tick, task_group
from ...terminal import RunProgress, inert
from ...terminal.escapes import one_line

_FRAME = 6 * TICK
_FIRST_LINE, _LINES_APART = 2.0, 30.0
_RATE_FRAMES = 15
_LONGEST_ERROR = 300
_ABOUT_OUTPUT = {
    "written": "Wrote {rows} to {name}",
    "current": "{name} already holds the {rows}",
    "kept": "{name} was left as it was, since it has more finished rows than this run; see --overwrite",
}


def say(message: str) -> None:
    """A job goes on even if nobody reads its messages."""
    with suppress(OSError):
        print(inert(message), file=sys.stderr, flush=True)


def show_estimate(estimate: Estimate) -> None:
    for request in estimate.requests:
        shown = json.dumps(request, indent=2, ensure_ascii=False, default=str)
        print(inert(shown) if sys.stdout.isatty() else shown, flush=True)
    say(f"{estimate}\nThis was a dry run, and nothing was sent.")


def failure(ids: object, why: str) -> str:
    return "  " + one_line(f"{ids}: {why}"[:_LONGEST_ERROR])


class View(Watcher):
    def __init__(self, *, quiet: bool, plain: bool) -> None:
        self._quiet = quiet
        console = Console(stderr=True)
        self._is_live = console.is_interactive and sys.stderr.isatty() and not (plain or quiet)
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._samples: deque[tuple[float, int]] = deque([(0.0, 0)], _RATE_FRAMES if self._is_live else 2)

    def notice(self, message: str) -> None:
        say(message)

    @asynccontextmanager
    async def watching(self, job: BatchRun) -> AsyncIterator[None]:
        self._job = job
        if self._is_live:
            self._live.start()
        try:
            async with task_group() as tasks:
                tasks.start_soon(self._refresh)
                yield
                tasks.cancel_scope.cancel()
        finally:
            self._live.stop()

    async def _refresh(self) -> None:
        gap = _FIRST_LINE
        while self._is_live:
            # On a full last line, the terminal's echo of Ctrl-C would wrap and strand part of the view.
            width = self._live.console.width - len("^C^C")
            self._live.update(Constrain(self._progress(), width), refresh=True)
            await anyio.sleep_until(next_tick(anyio.current_time() + _FRAME - TICK) + TICK / 2)
        while True:
            await anyio.sleep(math.inf if self._quiet else gap)
            say(str(self._progress()))
            gap = min(gap * 1.5, _LINES_APART)

    def show_rows(self, text: str) -> None:
        """For standard output when it is a terminal too."""
        if self._live.is_started:
            self._live.console.out(inert(text), end="", highlight=False)
        else:
            print(inert(text), end="", flush=True)

    def _progress(self) -> RunProgress:
        now = self._job.progress()
        self._samples.append((now.elapsed, now.tokens))
        since, tokens_then = self._samples[0]
        return RunProgress(
            total=now.total,
            counts=now.counts,
            elapsed=now.elapsed,
            tokens_per_second=max(now.tokens - tokens_then, 0) / max(now.elapsed - since, TICK),
            retries=now.retries,
            tails=now.tails,
            finished_before=now.finished_before,
        )

    def conclude(self, report: Report, output: str, *, resumable: bool) -> None:
        totals = report.totals
        if report.failure:
            say(f"streamkit: {report.failure}")
            if resumable:
                say("The finished rows are kept. Once that is mended, run the same command to carry on.")
            return
        if not report.cut_short:
            self._summarise(report)
        if report.fatal:
            say(f"streamkit: the job was stopped: {report.fatal}")
        if report.bad_input:
            say(f"streamkit: {report.bad_input}")
        if report.output == "kept" or (report.output and not self._quiet):
            rows = counted(totals.done + totals.failed + totals.pending, "row")
            say(_ABOUT_OUTPUT[report.output].format(name=output, rows=rows))
        if report.output == "kept":
            say(f"This run's rows are in {report.partial or 'the journal'}")
        if resumable and (report.unfinished or totals.failed):
            say(f"Run the same command again to {'carry on' if report.unfinished else 'retry what failed'}.")
        elif report.unfinished:
            say("Nothing was saved to carry on from. With -o FILE or --store PATH, it would be.")

    def _summarise(self, report: Report) -> None:
        for line in () if self._quiet else report.summary():
            say(line)
        causes = report.totals.causes
        for why, (id, count) in causes.items():
            say(failure(f"{id} and {count - 1:,} more" if count > 1 else id, why))
        if more := report.totals.failed - sum(count for _, count in causes.values()):
            say(f"  ... and {more:,} more")
