"""Check the times that `streamkit bench` reports against the simulator's known pacing."""

import json
import subprocess
import sys

from .measure import table
from .server import Server

FIRST, GAP, TOKENS = 0.2, 0.02, 50
EXPECTED = {
    "time_to_first_token": FIRST,
    "time_per_output_token": GAP,
    "time_between_tokens": GAP,
    "latency": FIRST + (TOKENS - 1) * GAP,
}


def row(url: str, *load: str) -> list[str]:
    command = [sys.executable, "-m", "streamkit_engine", "bench", "--model", "vllm:m", "--base-url", url]
    (level,) = json.loads(subprocess.run([*command, "--json", "-", *load], capture_output=True).stdout)[
        "levels"
    ]
    medians = [f"{level[name]['p50'] * 1e3:.1f}" for name in EXPECTED]
    close = all(abs(level[name]["p50"] - time) <= max(0.002, time * 0.05) for name, time in EXPECTED.items())
    return [
        " ".join(load[:2]),
        *medians,
        "yes" if close else "no",
        "yes" if level["client_is_bottleneck"] else "no",
    ]


if __name__ == "__main__":
    loads = [("--concurrency", "1"), ("--concurrency", "100"), ("--rate", "50"), ("--concurrency", "2000")]
    with Server(tokens=TOKENS, tokens_per_second=1 / GAP, first_token_delay=FIRST) as server:
        names = [f"{name}, ms ({time * 1e3:g})" for name, time in EXPECTED.items()]
        table(
            ["Load", *names, "Within 2 ms or 5%", "Says it is the bottleneck"],
            (
                row(server.url, *load)
                for load in ([(*loads[1], "--requests", "100")] if "--quick" in sys.argv else loads)
            ),
        )
