"""What a job shows on standard error: live on a terminal, and as plain lines anywhere else."""

import math
import sys
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from rich.console import Console
from rich.constrain import Constrain
from rich.live import Live

from ...batch.report import Report, Totals
from ...batch.run import BatchRun, Watcher
from ...runtime.tasks import TICK, next_tick, task_group
from ...state import Status
from ...terminal import RunProgress, inert
from ...terminal.escapes import one_line

_FRAME = 6 * TICK
_FIRST_LINE, _LINES_APART = 2.0, 30.0
_RATE_FRAMES = 15
_LONGEST_ERROR = 300
_ABOUT_OUTPUT = {
    "written": "Wrote {rows} to {name}",
    "current": "{name} already holds the {rows}",
    "kept": "{name} was left as it was, since the input was not read to its end",
}


def say(message: str) -> None:
    """A job goes on even if nobody reads its messages."""
    with suppress(OSError):
        print(inert(message), file=sys.stderr, flush=True)


def row_count(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def failure(ids: object, why: str) -> str:
    return "  " + one_line(f"{ids}: {why}"[:_LONGEST_ERROR])


class View(Watcher):
    def __init__(self, model: str | None, *, quiet: bool, plain: bool) -> None:
        self._model, self._quiet = model or "", quiet
        self._other_model_named = False
        console = Console(stderr=True)
        self._is_live = console.is_interactive and sys.stderr.isatty() and not (plain or quiet)
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._started = time.monotonic()
        self._seconds = 0.0
        self._samples: deque[tuple[float, int]] = deque([(0.0, 0)], _RATE_FRAMES if self._is_live else 2)

    def model_named(self, model: str) -> None:
        if not self._other_model_named and model not in (self._model, self._model.partition(":")[2]):
            self._other_model_named = True
            used = self._model or "the workers' model"
            say(f"The input names the model {model[:100]!r}, but every row runs on {used}.")

    @asynccontextmanager
    async def watching(self, run: BatchRun) -> AsyncIterator[None]:
        self._run, self._started = run, time.monotonic()
        if self._is_live:
            self._live.start()
        try:
            async with task_group() as tasks:
                tasks.start_soon(self._refresh)
                yield
                tasks.cancel_scope.cancel()
        finally:
            self._seconds = time.monotonic() - self._started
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
        manifest, activity, elapsed = (
            self._run.manifest,
            self._run.runner.activity(),
            time.monotonic() - self._started,
        )
        self._samples.append((elapsed, activity.tokens))
        since, tokens_then = self._samples[0]
        counts = self._run.ended + Counter({**activity.running, Status.DONE: manifest.finished_before})
        counts[Status.PENDING] = max(manifest.count - counts.total(), 0)
        return RunProgress(
            total=manifest.total,
            counts=counts,
            elapsed=elapsed,
            tokens_per_second=max(activity.tokens - tokens_then, 0) / max(elapsed - since, TICK),
            retries=activity.retries or {},
            tails=activity.tails,
            finished_before=manifest.finished_before,
        )

    def conclude(self, run: BatchRun, report: Report, output: str, *, resumable: bool) -> None:
        self._run = run
        if report.failure:
            return say(f"streamkit: {report.failure}")
        if not report.cut_short:
            self._summarise(report.totals)
        if report.fatal:
            say(f"streamkit: the job was stopped: {report.fatal}")
        if report.bad_input:
            say(f"streamkit: {report.bad_input}")
        if report.output and not self._quiet:
            say(_ABOUT_OUTPUT[report.output].format(name=output, rows=row_count(run.manifest.count)))
        if resumable and (report.unfinished or report.totals.failed):
            say(f"Run the same command again to {'carry on' if report.unfinished else 'retry what failed'}.")
        elif report.unfinished:
            say("Nothing was saved to carry on from. With -o FILE or --store PATH, it would be.")
        return None

    def _summarise(self, totals: Totals) -> None:
        if not self._quiet:
            say(self._counts(totals))
            if work := self._work():
                say(work)
        for why, count in totals.causes.items():
            id = totals.first_ids[why]
            say(failure(f"{id} and {count - 1:,} more" if count > 1 else id, why))
        if more := totals.failed - totals.causes.total():
            say(f"  ... and {more:,} more")

    def _counts(self, totals: Totals) -> str:
        kinds = {
            "by an earlier run": self._run.manifest.finished_before,
            "cut by the token limit": totals.cut,
        }
        of_them = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        waiting = totals.counts[Status.PENDING]
        return (
            f"{totals.counts[Status.DONE]:,} done{f' ({of_them})' if of_them else ''}, "
            f"{totals.failed:,} failed{f', {waiting:,} pending' if waiting else ''}"
        )

    def _work(self) -> str | None:
        activity = self._run.runner.activity()
        usage, causes = activity.usage, Counter(activity.retries)
        if not (self._run.ended or activity.tokens or causes):
            return None
        tokens = usage.output_tokens or activity.tokens
        spent = f"about {tokens:,} tokens out" if tokens else "no tokens out"
        if usage.output_tokens:
            spent = f"{usage.input_tokens:,} tokens in and {tokens:,} out"
        spent += f" in {self._seconds:,.1f} s ({tokens / max(self._seconds, TICK):,.0f} tokens/s)"
        if activity.retries is None:
            return spent
        retries = f"{causes.total():,} {'retry' if causes.total() == 1 else 'retries'}"
        if causes:
            retries += f" ({', '.join(f'{count:,} {cause}' for cause, count in causes.most_common())})"
        return f"{spent}, {retries}"
