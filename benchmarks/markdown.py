"""CPU per token of showing a streamed reply, from 1,000 to 1,000,000 tokens.

Each frame appends its tokens, prints the finished blocks and draws the tail, as a live display does.
Printing the last block at the end is timed apart: for one giant block, that is rich drawing it whole.
"""

import argparse
import io
import re
import statistics
import time
from collections.abc import Iterator
from itertools import cycle, islice

from rich.console import Console

from streamkit_engine.terminal import StreamingMarkdown

TOKENS_PER_FRAME = 200
TARGET = 2.0
SENTENCE = "A reply with *some* stress and `code` runs on for a MARK while longer. "
CODE = "total = sum(MARK for x in rows)\nprint(total)\n\n"
MIXED = (
    f"## Part\n\n{SENTENCE * 4}\n\n- one thing\n- another MARK thing\n\n"
    f"```python\n{CODE}```\n\n| a | b |\n|---|---|\n| 1 | MARK |\n\n"
)
SHAPES = {
    "mixed": ("", MIXED),
    "mixed, rewinds": ("", MIXED),
    "one paragraph": ("", SENTENCE),
    "one open fence": ("```python\n", CODE),
}


def frames(repeated: str, tokens: int) -> Iterator[list[str]]:
    stream = islice(cycle(re.findall(r"\s*\S{1,4}|\s+", repeated)), tokens)
    while frame := list(islice(stream, TOKENS_PER_FRAME)):
        yield frame


def measure(shape: str, tokens: int) -> tuple[float, float]:
    """Microseconds per token while streaming, and at the end."""
    opening, repeated = SHAPES[shape]
    rewind_every = tokens // TOKENS_PER_FRAME // 4 if "rewinds" in shape else 0
    printed = io.StringIO()
    above = Console(file=printed, width=100, height=40, force_terminal=True)
    markdown = StreamingMarkdown(opening)
    tail = markdown.tail()
    start = time.process_time()
    for number, frame in enumerate(frames(repeated, tokens), 1):
        if rewind_every and number % rewind_every == 0:
            kept = markdown.text
            markdown.append(" a wrong turn")
            markdown.update(kept)
        for token in frame:
            markdown.append(token)
        if finished := markdown.take_finished():
            above.print(finished)
        assert 0 < len(above.render_lines(tail)) <= 12
    streamed = time.process_time()
    markdown.finish()
    above.print(markdown.take_finished() or "")
    ended = time.process_time()
    assert printed.getvalue().count("MARK") == markdown.text.count("MARK") > 0, "text was lost or doubled"
    return (streamed - start) / tokens * 1e6, (ended - streamed) / tokens * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="stop at 10,000 tokens")
    parser.add_argument("--shape", choices=SHAPES, help="only this one")
    options = parser.parse_args()
    sizes = {1_000: 5, 10_000: 3} | ({} if options.quick else {100_000: 1, 1_000_000: 1})
    print(f"µs of CPU per token, streaming + final print; {TOKENS_PER_FRAME} tokens a frame; runs: {sizes}")
    for shape in [options.shape] if options.shape else SHAPES:
        measure(shape, 1_000)
        totals = []
        for tokens, runs in sizes.items():
            times = [measure(shape, tokens) for _ in range(runs)]
            streaming, ending = map(statistics.median, zip(*times, strict=True))
            totals.append(streaming + ending)
            print(f"{shape:16}{tokens:>10,}  {streaming:6.1f} + {ending:5.1f}", flush=True)
        print(f"{shape:16}longest / shortest: {totals[-1] / totals[0]:.2f} (target: flat, under {TARGET})")


if __name__ == "__main__":
    main()
