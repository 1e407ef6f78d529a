"""A benchmark's figures as an SVG chart: a panel for each measure, a row for each level."""

from collections.abc import Sequence
from html import escape

from ..queue import Percentiles
from .load import Level

_LABELS, _BAR, _PANEL, _ROW = 130, 220, 400, 26
_SHADES = ("#1f5fa8", "#6ea3d8", "#c4dbf0")


def chart(model: str, levels: Sequence[Level]) -> str:
    panels = {
        "Time to first token, ms": [_milliseconds(level.time_to_first_token) for level in levels],
        "Time between tokens, ms": [_milliseconds(level.time_between_tokens) for level in levels],
        "Whole reply, ms": [_milliseconds(level.latency) for level in levels],
        "Tokens a second": [[level.tokens_per_second] for level in levels],
    }
    height = 44 + _ROW * len(levels)
    shapes = [_text(12, 26, model, 'font-size="16" font-weight="bold"')]
    shapes.append(
        _text(12, 46, "Times are p50 / p90 / p99, from dark to light. * The client was the bottleneck.")
    )
    for index, (title, rows) in enumerate(panels.items()):
        left, top = _LABELS + index % 2 * _PANEL, 80 + index // 2 * height
        shapes.append(_text(left, top, title, 'font-weight="bold"'))
        scale = _BAR / (max((value for row in rows for value in row), default=0) or 1)
        for number, (level, values) in enumerate(zip(levels, rows, strict=True)):
            y = top + 10 + number * _ROW
            if index % 2 == 0:
                shapes.append(_text(12, y + 14, f"{level.load}{' *' * level.client_is_bottleneck}"))
            for value, shade in reversed(list(zip(values, _SHADES, strict=False))):
                shapes.append(
                    f'<rect x="{left}" y="{y}" width="{value * scale:.1f}" height="18" fill="{shade}"/>'
                )
            label = " / ".join(f"{value:,.0f}" if value >= 100 else f"{value:.1f}" for value in values)
            shapes.append(_text(left + max(values, default=0) * scale + 6, y + 14, label))
    size = f'width="{_LABELS + 2 * _PANEL}" height="{70 + 2 * height}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">\n'
        f'<rect {size} fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _milliseconds(times: Percentiles | None) -> list[float]:
    return [1000 * seconds for seconds in (times.p50, times.p90, times.p99)] if times else []


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(text)}</text>'
