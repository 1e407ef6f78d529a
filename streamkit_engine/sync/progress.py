"""The progress of `map`, in one line: in a notebook's cell, on a terminal, or now and then in a log."""

import html
import sys
import time
from typing import Any

from ..batch.report import Progress
from ..state import Status

_LOG_EVERY = 30  # seconds


def _in_words(progress: Progress) -> tuple[int, str]:
    """How many rows have finished, and a line that says so."""
    counts, total = progress.counts, progress.total or 0
    failed = counts.get(Status.ERROR, 0) + counts.get(Status.ABORTED, 0)
    finished = counts.get(Status.DONE, 0) + failed
    parts = [f"{finished:,}/{total:,}"]
    parts += [f"{failed:,} failed"] * bool(failed)
    parts += [f"{counts.get(Status.RETRYING, 0):,} retrying"] * bool(counts.get(Status.RETRYING))
    parts.append(f"{_clock(progress.elapsed)} elapsed")
    if progress.finished_before < finished < total:
        left = progress.elapsed * (total - finished) / (finished - progress.finished_before)
        parts.append(f"{_clock(left)} left")
    return finished, ", ".join(parts)


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


class Bar:
    """Plain lines on standard error. Its subclasses draw in place."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _LOG_EVERY

    def show(self, progress: Progress) -> None:
        if time.monotonic() >= self._due:
            self._due += _LOG_EVERY
            print(_in_words(progress)[1], file=sys.stderr, flush=True)

    def close(self, summary: list[str]) -> None:
        if summary:
            print(*summary, sep="\n", file=sys.stderr, flush=True)


class _TerminalBar(Bar):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn
        from rich.progress import Progress as Bars

        console = Console(stderr=True, force_jupyter=False)
        # Drawn by the caller's thread, and without taking over `sys.stdout`, which other threads use.
        options: Any = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
        self._bars = Bars(BarColumn(30), "{task.description}", console=console, transient=True, **options)
        self._task = self._bars.add_task("", total=None)

    def show(self, progress: Progress) -> None:
        finished, words = _in_words(progress)
        self._bars.start()
        self._bars.update(
            self._task, total=progress.total, completed=finished, description=words, refresh=True
        )

    def close(self, summary: list[str]) -> None:
        self._bars.stop()
        super().close(summary)


class _NotebookBar(Bar):
    """Plain HTML, so that it needs no widget extension."""

    def __init__(self, display: Any) -> None:
        self._display = display
        self._handle: Any = None

    def _draw(self, markup: str, text: str) -> None:
        data = {"text/html": markup, "text/plain": text}
        if self._handle:
            self._handle.update(data, raw=True)
        else:
            self._handle = self._display(data, raw=True, display_id=True)

    def show(self, progress: Progress) -> None:
        finished, words = _in_words(progress)
        self._draw(f'<progress value="{finished}" max="{progress.total or 1}"></progress> {words}', words)

    def close(self, summary: list[str]) -> None:
        if summary:
            self._draw("<br>".join(map(html.escape, summary)), "\n".join(summary))


def choose_bar(wanted: bool | None) -> Bar | None:
    """Unless it is `wanted`, there is none where nobody is watching."""
    if wanted is False:
        return None
    ipython = sys.modules.get("IPython")
    if ipython and getattr(ipython.get_ipython(), "kernel", None) is not None:
        return _NotebookBar(ipython.display.display)
    if sys.stderr is not None and sys.stderr.isatty():
        return _TerminalBar()
    return Bar() if wanted else None
