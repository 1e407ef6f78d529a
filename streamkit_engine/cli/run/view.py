"""What a job shows on standard error: live on a terminal, and as plain lines anywhere else."""

import math
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio
from rich.console import Console
from rich.constrain import Constrain
from rich.live import Live

from ...status import Status
from ...tasks import TICK, next_tick
from ...terminal import RunProgress, inert
from ...terminal.escapes import one_line
from .plan import Plan
from .runner import Outcome, Runner

_FRAME = 6 * TICK
_FIRST_LINE, _LINES_APART = 2.0, 30.0
_RATE_FRAMES = 15
_CAUSES_SHOWN = 5
_LONGEST_ERROR = 300


def say(message: str) -> None:
    """A job goes on even if nobody reads its messages."""
    with suppress(OSError):
        print(inert(message), file=sys.stderr, flush=True)


def rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def cause(outcome: Outcome) -> str:
    error = outcome.state.error
    return f"{error.kind}: {error.exception()}" if error else outcome.status


def failure(ids: object, why: str) -> str:
    return "  " + one_line(f"{ids}: {why}"[:_LONGEST_ERROR])


class Tally:
    """The rows of the output."""

    def __init__(self) -> None:
        self.counts: Counter[Status] = Counter()
        self.cut = 0
        self.causes: Counter[str] = Counter()
        """The first few reasons for which rows failed."""
        self.first_ids: dict[str, object] = {}

    def add(self, id: object, outcome: Outcome) -> None:
        self.counts[outcome.status] += 1
        if outcome.status is Status.DONE:
            self.cut += bool(outcome.state.done and outcome.state.done.finish_reason == "length")
        elif outcome.status.finished:
            why = cause(outcome)
            if why in self.causes or len(self.causes) < _CAUSES_SHOWN:
                self.causes[why] += 1
                self.first_ids.setdefault(why, id)

    @property
    def failed(self) -> int:
        return self.counts[Status.ERROR] + self.counts[Status.ABORTED]


class View:
    def __init__(self, plan: Plan, runner: Runner, *, quiet: bool, plain: bool) -> None:
        self.ended: Counter[Status] = Counter()
        """The rows that this run has brought to an end."""
        self._plan, self._runner, self._quiet = plan, runner, quiet
        console = Console(stderr=True)
        self._is_live = console.is_interactive and sys.stderr.isatty() and not (plain or quiet)
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._started = time.monotonic()
        self._seconds = 0.0
        self._samples: deque[tuple[float, int]] = deque([(0.0, 0)], _RATE_FRAMES if self._is_live else 2)

    @contextmanager
    def shown(self) -> Iterator[None]:
        self._started = time.monotonic()
        if self._is_live:
            self._live.start()
        try:
            yield
        finally:
            self._seconds = time.monotonic() - self._started
            self._live.stop()

    async def refresh(self) -> None:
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

    def print_rows(self, text: str) -> None:
        """For standard output when it is a terminal too."""
        if self._live.is_started:
            self._live.console.out(inert(text), end="", highlight=False)
        else:
            print(inert(text), end="", flush=True)

    def _progress(self) -> RunProgress:
        plan, activity, elapsed = self._plan, self._runner.activity(), time.monotonic() - self._started
        self._samples.append((elapsed, activity.tokens))
        since, tokens_then = self._samples[0]
        counts = self.ended + Counter({**activity.running, Status.DONE: plan.finished_before})
        counts[Status.PENDING] = max(plan.count - counts.total(), 0)
        return RunProgress(
            total=plan.total,
            counts=counts,
            elapsed=elapsed,
            tokens_per_second=max(activity.tokens - tokens_then, 0) / max(elapsed - since, TICK),
            retries=activity.retries or {},
            tails=activity.tails,
            finished_before=plan.finished_before,
        )

    def summarise(self, tally: Tally) -> None:
        if not self._quiet:
            say(self._counts(tally))
            if work := self._work():
                say(work)
        for why, count in tally.causes.items():
            id = tally.first_ids[why]
            say(failure(f"{id} and {count - 1:,} more" if count > 1 else id, why))
        if more := tally.failed - tally.causes.total():
            say(f"  ... and {more:,} more")

    def _counts(self, tally: Tally) -> str:
        kinds = {"by an earlier run": self._plan.finished_before, "cut by the token limit": tally.cut}
        of_them = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        waiting = tally.counts[Status.PENDING]
        return (
            f"{tally.counts[Status.DONE]:,} done{f' ({of_them})' if of_them else ''}, "
            f"{tally.failed:,} failed{f', {waiting:,} pending' if waiting else ''}"
        )

    def _work(self) -> str | None:
        activity = self._runner.activity()
        usage, causes = activity.usage, Counter(activity.retries)
        if not (self.ended or activity.tokens or causes):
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
