"""`python -m benchmarks.chart FILE` draws the README's chart from `benchmarks.headline --save FILE`."""

import json
import sys
from pathlib import Path

NAMES = {
    "streamkit": "streamkit-engine",
    "aiohttp": "aiohttp + msgspec loop",
    "openai": "openai SDK",
    "litellm": "LiteLLM",
    "pydantic_ai": "pydantic-ai",
}

if __name__ == "__main__":
    costs = json.loads(Path(sys.argv[1]).read_text())["200"]
    size = f'width="720" height="{50 + 30 * len(costs)}"'
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">',
        f'<rect {size} fill="white"/>',
        '<text x="12" y="24" font-weight="bold">Client CPU per token: 200 TLS streams at 50 tokens/s</text>',
    ]
    for row, (name, cost) in enumerate(sorted(costs.items(), key=lambda item: item[1])):
        y, width = 40 + 30 * row, 440 * cost / max(costs.values())
        colour = "#1f5fa8" if name == "streamkit" else "#b5bec8"
        shapes += [
            f'<text x="12" y="{y + 16}">{NAMES[name]}</text>',
            f'<rect x="190" y="{y}" width="{width:.0f}" height="22" fill="{colour}"/>',
            f'<text x="{198 + width:.0f}" y="{y + 16}">{cost:.0f} µs</text>',
        ]
    (Path(__file__).parents[1] / "docs/images/headline.svg").write_text(
        "\n".join([*shapes, "</svg>\n"]), "utf-8"
    )
