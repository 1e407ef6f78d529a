"""Say how far a benchmark has come: on a terminal in one line that changes, and else every few seconds."""

import anyio
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ...bench.figures import Level
from ...bench.session import Session
from ...terminal import inert

_PIPED_INTERVAL = 5.0
_TERMINAL_INTERVAL = 0.5


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)

    def say(self, line: str) -> None:
        self._console.print(Text(inert(line)))

    def finished(self, level: Level) -> None:
        good = "" if level.good_share is None else f", {level.good_share:.1%} good"
        counts = f"{level.done:,} of {level.requests:,} done in {level.seconds:.1f} s"
        self.say(f"{level.load}: {counts}, {level.tokens_per_second:,.0f} tokens/s{good}")

    async def follow(self, session: Session) -> None:
        """Until it is cancelled."""
        if not self._console.is_terminal:
            while True:
                await anyio.sleep(_PIPED_INTERVAL)
                self.say(_state(session))
        with Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
            while True:
                live.update(Text(_state(session)), refresh=True)
                await anyio.sleep(_TERMINAL_INTERVAL)


def _state(session: Session) -> str:
    watch = session.watch
    if watch is None:
        return session.activity
    failed, ended = watch.errors.total(), len(watch.records)
    counts = f"{ended - failed:,} done, {failed:,} failed, {watch.running:,} running"
    return f"{watch.load}: {session.activity} for {watch.elapsed:.0f} s, {counts}"
