"""A benchmark's figures as tables, with notes on whatever makes them less than they seem."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ...bench.figures import Level, Record, Summary, side_by_side
from ...bench.session import Session
from ...terminal import inert

_MOSTLY_IDLE = 0.5  # of a core: below it, late timers are not this process's doing
_NEAR_ENOUGH = 0.1  # of a length that was asked for


def print_report(console: Console, sessions: Sequence[Session]) -> None:
    marks = [f" #{number}" * (len(sessions) > 1) for number in range(1, len(sessions) + 1)]
    measurements = [session.measurement for session in sessions]
    rows = [(f"{level.load}{marks[index]}", level) for index, level in side_by_side(measurements)]

    def say(line: str) -> None:
        console.print(Text(inert(line)), soft_wrap=True)

    for mark, measurement in zip(marks, measurements, strict=True):
        say(f"{mark} {measurement}".strip())
    console.print("", _times(rows), "", _speeds(rows), "", _counts(rows), "")
    for mark, session in zip(marks, sessions, strict=True):
        for level, records in zip(session.measurement.levels, session.records, strict=True):
            for note in (*level_notes(level, simulated=session.llm.simulated), *_length_notes(records)):
                say(f"{level.load}{mark}: {note}")
        for note in _session_notes(session):
            say(f"{mark.strip()}: {note}" if mark else note)


def _table(*figures: str) -> Table:
    columns = [Column(name, justify="right", overflow="fold") for name in figures]
    return Table(
        "Load", *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True
    )


def _times(rows: list[tuple[str, Level]]) -> Table:
    table = _table("Milliseconds", "mean", "p50", "p90", "p99")
    for name, level in rows:
        table.add_row(name, "to first token", *_milliseconds(level.time_to_first_token))
        table.add_row("", "per output token", *_milliseconds(level.time_per_output_token))
        table.add_row("", "between tokens", *_milliseconds(level.time_between_tokens))
        table.add_row("", "whole reply", *_milliseconds(level.latency))
    return table


def _milliseconds(times: Summary | None) -> list[str]:
    if times is None:
        return ["-"] * 4
    return [f"{seconds * 1000:,.1f}" for seconds in (times.mean, times.p50, times.p90, times.p99)]


def _speeds(rows: list[tuple[str, Level]]) -> Table:
    with_targets = rows[0][1].goodput is not None
    table = _table("Tokens/s", "Requests/s", *["Goodput/s"] * with_targets, "Mean in", "cached", "out")
    for name, level in rows:
        speeds = [f"{level.tokens_per_second:,.0f}", f"{level.requests_per_second:,.2f}"]
        speeds += [f"{level.goodput:,.2f}"] if with_targets else []
        tokens = level.input_tokens, level.cached_tokens, level.output_tokens
        table.add_row(name, *speeds, *(f"{each.mean:,.0f}" if each else "-" for each in tokens))
    return table


def _counts(rows: list[tuple[str, Level]]) -> Table:
    with_targets = rows[0][1].goodput is not None
    table = _table("Done", "Errors", "Retries", "Cut", "Stalled", *["Good"] * with_targets)
    for name, level in rows:
        counts = level.done, sum(level.errors.values()), sum(level.retries.values()), level.cut, level.stalled
        good = [f"{level.good_share:.1%}"] if with_targets else []
        table.add_row(name, *(f"{count:,}" for count in counts), *good)
    return table


def level_notes(level: Level, *, simulated: bool) -> Iterator[str]:
    answered_by = level.answered_by if len(level.answered_by) > 1 else {}
    for kind, counts in ("retries", level.retries), ("errors", level.errors), ("answers", answered_by):
        if counts:
            yield f"{kind}: " + ", ".join(f"{count} {cause}" for cause, count in counts.items())
    if level.first_error:
        yield f"{'stopped' if level.stopped else 'first error'}: {level.first_error}"
    if level.batched:
        yield f"the time between tokens is that of a sample of {level.requests - level.batched:,} requests"
    if level.client_is_bottleneck:
        if simulated:
            cure = "run `streamkit simulate` in its own process"
        elif level.client_cpu < _MOSTLY_IDLE:
            cure = "the machine is busy with other work, so measure from a quieter one"
        else:
            cure = "split the load between processes"
        yield (
            f"this client was the bottleneck ({level.client_cpu:.0%} of a core, "
            f"{level.client_lag * 1000:.1f} ms behind), so the figures understate the endpoint; {cure}"
        )


def _length_notes(records: list[Record]) -> Iterator[str]:
    done = [record for record in records if record.error is None]
    for kind, field in ("prompts", "input_tokens"), ("replies", "output_tokens"):
        wanted = sum(getattr(record, f"{field}_wanted") or 0 for record in done)
        found = sum(getattr(record, field) for record in done)
        if wanted and (found or kind == "replies") and abs(found / wanted - 1) > _NEAR_ENOUGH:
            found, wanted = round(found / len(done)), round(wanted / len(done))
            yield f"the {kind} had {found:,} tokens on average, not the {wanted:,} asked for"


def _session_notes(session: Session) -> Iterator[str]:
    measured, share = session.measurement, session.procedure.search_for_share
    if measured.calibration and not measured.calibration.measured:
        yield "The server gave no usage to calibrate by, so each word of a prompt was taken for a token."
    if share and measured.levels and not measured.levels[-1].stopped:
        rates, best = [level.load.rate or 0 for level in measured.levels], measured.highest_rate
        goal = f"{share * 100:g}% of requests within the targets"
        if best is None:
            yield f"No rate down to {min(rates):g} requests/s had {goal}. Try a lower --rate."
        elif best == max(rates):
            yield f"Every rate tried, up to {best:g} requests/s, had {goal}."
        else:
            missed = min(rate for rate in rates if rate > best)
            yield f"The highest rate with {goal} is {best:g} requests/s; {missed:g} was too many."
