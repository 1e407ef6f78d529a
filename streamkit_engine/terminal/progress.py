"""A job's progress: a few lines for a terminal, or one for a log."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..state import Status
from .escapes import one_line
from .status import colour, symbol

_LABELS = {
    Status.DONE: "done",
    Status.ERROR: "failed",
    Status.ABORTED: "aborted",
    Status.STREAMING: "streaming",
    Status.RETRYING: "retrying",
    Status.PENDING: "waiting",
}
_NARROWEST_BAR = 10
_WIDEST_ID = 20


@dataclass(frozen=True, kw_only=True)
class RunProgress:
    """One moment of a job. Make a new one for each frame; `str()` gives the one-line plain form."""

    total: int | None
    counts: Mapping[Status, int] | Mapping[str, int]
    elapsed: float
    """Seconds."""
    tokens_per_second: float = 0.0
    retries: Mapping[str, int] = field(default_factory=dict)
    """By cause."""
    tails: Sequence[tuple[object, Status | str, str]] = ()
    """The id, status and latest text of a few streams."""
    finished_before: int = 0
    """How many of the finished rows an earlier run did. They say nothing about the time left."""

    @property
    def _finished(self) -> int:
        return sum(count for status, count in self.counts.items() if Status(status).finished)

    def _position(self) -> str:
        if not self.total:
            return f"{self._finished:,} finished"
        return f"{self._finished:,}/{self.total:,} ({self._finished * 100 // self.total}%)"

    def _times(self) -> list[str]:
        times = [f"{_clock(self.elapsed)} elapsed"]
        finished_now = self._finished - self.finished_before
        if self.total and finished_now > 0 and self._finished < self.total:
            left = self.elapsed * (self.total - self._finished) / finished_now
            times.append(f"{_clock(max(left, 1))} left")
        return times

    def _figures(self) -> list[Text]:
        counts = {Status(status): count for status, count in self.counts.items()}
        figures = [
            Text(f"{counts[status]:,} {label}", colour(status))
            for status, label in _LABELS.items()
            if counts.get(status)
        ]
        return [*figures, Text(f"{self.tokens_per_second:,.0f} tokens/s")]

    def _causes(self) -> list[str]:
        causes = sorted(self.retries.items(), key=lambda cause: -cause[1])
        return [f"{count:,} {one_line(cause)}" for cause, count in causes if count]

    def __str__(self) -> str:
        parts = [self._position(), *(figure.plain for figure in self._figures()), *self._times()]
        causes = ", ".join(self._causes())
        return ", ".join(parts) + (f"; retries: {causes}" if causes else "")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = options.max_width
        caption = [Text(self._position(), "bold"), *map(Text, self._times())]
        bar = ProgressBar(self.total, self._finished, complete_style="cyan", finished_style="green")
        beside = Text("  ").join(caption)
        grid = Table.grid(expand=True)
        grid.add_column(ratio=1)
        if width - beside.cell_len - 2 >= _NARROWEST_BAR:
            grid.add_row(bar, Text.assemble("  ", beside))
            yield grid
        else:
            grid.add_row(bar)
            yield grid
            yield from _flow(caption, width)
        yield from _flow(self._figures(), width)
        if causes := self._causes():
            yield from _flow([Text("retries:", "yellow"), *map(Text, causes)], width)
        yield from self._tails(console, width)

    def _tails(self, console: Console, width: int) -> Iterable[Text]:
        names = [Text(one_line(str(id)), "bold") for id, _, _ in self.tails]
        name_width = min(max((name.cell_len for name in names), default=0), _WIDEST_ID, max(width // 4, 1))
        room = max(width - name_width - 4, 1)
        for name, (_, status, tail) in zip(names, self.tails, strict=True):
            name.truncate(name_width, overflow="ellipsis", pad=True)
            parts = (symbol(Status(status), console), " ", name, "  ", (_ending(tail, room), "dim"))
            yield Text.assemble(*parts, no_wrap=True, overflow="crop")


def _flow(items: Iterable[Text], width: int) -> Iterable[Text]:
    """Lines that break between items, so that no figure is parted from its label."""
    line = Text()
    for item in items:
        if line and line.cell_len + 2 + item.cell_len > width:
            yield line
            line = Text()
        line = Text.assemble(line, "  " if line else "", item)
    yield line


def _ending(text: str, cells: int) -> str:
    text = one_line(text[-4 * cells :])[-cells:]
    while (excess := cell_len(text) - cells) > 0:
        text = text[(excess + 1) // 2 :]
    return text


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
