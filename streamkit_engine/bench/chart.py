"""A benchmark's figures as an SVG chart: a panel for each measure, a row for each level."""

from collections.abc import Callable, Sequence
from html import escape

from .figures import Level, Measurement, Summary, side_by_side

_LABELS, _BAR, _PANEL, _ROW = 160, 230, 410, 24
_COLOURS = ("#1f5fa8", "#c85a00", "#16805c", "#8c4ba8", "#a3283c", "#555555")
_OPACITIES = (1, 0.45, 0.2)


def chart(measurements: Sequence[Measurement], names: Sequence[str]) -> str:
    """`names` are shown for the measurements, and must hold no control characters."""
    rows = side_by_side(measurements)
    several = len(measurements) > 1
    shapes = []
    for index, name in enumerate(names):
        style = f'font-size="16" font-weight="bold" fill="{_COLOURS[index % len(_COLOURS)]}"'
        shapes.append(_text(12, 26 + 22 * index, f"#{index + 1}  {name}" if several else name, style))
    note = "Times are p50 / p90 / p99, from dark to light."
    if any(level.client_is_bottleneck for _, level in rows):
        note += " * The client was the bottleneck."
    shapes.append(_text(12, 26 + 22 * len(names), note))
    first_top, height = 60 + 22 * len(names), 44 + _ROW * len(rows)
    panels = _panels(with_goodput=any(level.goodput is not None for _, level in rows))
    for number, (title, measure) in enumerate(panels.items()):
        left, top = _LABELS + number % 2 * _PANEL, first_top + number // 2 * height
        shapes.append(_text(left, top, title, 'font-weight="bold"'))
        scale = _BAR / (max((value for _, level in rows for value in measure(level)), default=0) or 1)
        for place, (index, level) in enumerate(rows):
            y = top + 10 + place * _ROW
            if number % 2 == 0:
                label = f"{level.load}{f'  #{index + 1}' * several}{' *' * level.client_is_bottleneck}"
                shapes.append(_text(_LABELS - 10, y + 14, label, 'text-anchor="end"'))
            shapes += _bar(left, y, measure(level), scale, _COLOURS[index % len(_COLOURS)])
    size = f'width="{_LABELS + 2 * _PANEL}" height="{first_top - 14 + len(panels) // 2 * height}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">\n'
        f'<rect {size} fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _panels(*, with_goodput: bool) -> dict[str, Callable[[Level], list[float]]]:
    return {
        "Time to first token, ms": lambda level: _milliseconds(level.time_to_first_token),
        "Whole reply, ms": lambda level: _milliseconds(level.latency),
        "Time per output token, ms": lambda level: _milliseconds(level.time_per_output_token),
        "Time between tokens, ms": lambda level: _milliseconds(level.time_between_tokens),
        "Output tokens a second": lambda level: [level.tokens_per_second],
        "Goodput, requests a second" if with_goodput else "Requests a second": lambda level: [
            level.requests_per_second if level.goodput is None else level.goodput
        ],
        "Replies cut, %": lambda level: [100 * level.cut / level.requests],
        "Replies stalled, %": lambda level: [100 * level.stalled / level.requests],
    }


def _bar(left: float, y: float, values: list[float], scale: float, colour: str) -> list[str]:
    place = f'x="{left}" y="{y}" height="18" fill="{colour}"'
    shapes = [
        f'<rect {place} width="{value * scale:.1f}" opacity="{opacity}"/>'
        for value, opacity in zip(values, _OPACITIES, strict=False)
    ]
    label = " / ".join(f"{value:,.0f}" if value >= 100 else f"{value:.1f}" for value in values)
    return [*shapes, _text(left + max(values, default=0) * scale + 6, y + 14, label or "none")]


def _milliseconds(times: Summary | None) -> list[float]:
    return [1000 * seconds for seconds in (times.p50, times.p90, times.p99)] if times else []


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(text)}</text>'
