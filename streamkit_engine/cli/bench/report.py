"""A benchmark's figures as a table."""

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ...bench.load import Level
from ...queue import Percentiles
from ...terminal import inert

_MOSTLY_IDLE = 0.5  # of a core: below it, late timers are not this process's doing


def print_report(console: Console, levels: list[Level], *, simulated: bool) -> None:
    totals = _table("Tokens/s", "Requests/s", "Done", "Errors", "Retries")
    times = _table("Milliseconds", "p50", "p90", "p99")
    for level in levels:
        counts = level.done, sum(level.errors.values()), sum(level.retries.values())
        speeds = f"{level.tokens_per_second:,.0f}", f"{level.requests_per_second:,.2f}"
        totals.add_row(str(level.load), *speeds, *(f"{count:,}" for count in counts))
        times.add_row(str(level.load), "to first token", *_milliseconds(level.time_to_first_token))
        times.add_row("", "between tokens", *_milliseconds(level.time_between_tokens))
        times.add_row("", "whole reply", *_milliseconds(level.latency))
    console.print(times, "", totals, "")
    for level in levels:
        for note in _notes(level, simulated):
            console.print(Text(inert(f"{level.load}: {note}")), soft_wrap=True)


def _table(*figures: str) -> Table:
    columns = [Column(name, justify="right", overflow="fold") for name in figures]
    return Table("Load", *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)


def _milliseconds(times: Percentiles | None) -> list[str]:
    return [f"{seconds * 1000:,.1f}" for seconds in (times.p50, times.p90, times.p99)] if times else ["-"] * 3


def _notes(level: Level, simulated: bool) -> list[str]:
    notes = [
        f"{kind}: " + ", ".join(f"{count} {cause}" for cause, count in counts.items())
        for kind, counts in (("retries", level.retries), ("errors", level.errors))
        if counts
    ]
    if level.first_error:
        notes.append(f"{'stopped' if level.stopped else 'first error'}: {level.first_error}")
    if level.client_is_bottleneck:
        if simulated:
            cure = "run `streamkit simulate` in its own process"
        elif level.client_cpu < _MOSTLY_IDLE:
            cure = "the machine is busy with other work, so measure from a quieter one"
        else:
            cure = "split the load between processes"
        notes.append(
            f"this client was the bottleneck ({level.client_cpu:.0%} of a core, "
            f"{level.client_lag * 1000:.1f} ms behind), so the figures understate the endpoint; {cure}"
        )
    return notes
