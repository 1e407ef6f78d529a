"""`streamkit bench` beside aiperf: how many tokens a second each times rightly from one core.

The simulator's pacing is known. Each tool gets a rising rate of requests until one of its medians is over 5%
off, or it fails to send 95% of the rate, twice running.

All of a tool's processes share one core, and the simulator has another, so this needs Linux and an idle
machine. Install aiperf in an environment of its own and pass `--aiperf`. It downloads GPT-2's tokenizer.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

from .measure import table
from .server import Server

FIRST, GAP, TOKENS, INPUT = 0.2, 0.02, 200, 500
EXPECTED = [1000 * seconds for seconds in (FIRST, GAP, GAP, FIRST + (TOKENS - 1) * GAP)]
MEASURES = ["First token", "Per output token", "Between tokens", "Whole reply"]
RATES = [10, 40, 65, 80, 100, 150, 200, 225, 250, 300, 350, 400, 450, 500, 600]

Medians = list[float]
"""In milliseconds, one for each of `MEASURES`."""
Tool = Callable[[str, int, int], Medians]
"""It is given a URL, a rate and a number of requests."""


def on_one_core(*command: object) -> str:
    pin = partial(os.sched_setaffinity, 0, {min(os.sched_getaffinity(0))})
    ran = subprocess.run(list(map(str, command)), capture_output=True, text=True, preexec_fn=pin)
    if ran.returncode:
        raise SystemExit(ran.stdout + ran.stderr)
    return ran.stdout


def streamkit(url: str, rate: int, requests: int) -> Medians:
    options = f"--model vllm:m --base-url {url} --rate {rate} --requests {requests} --json -"
    options += f" --input-tokens {INPUT} --output-tokens {TOKENS}"
    printed = on_one_core(sys.executable, "-m", "streamkit_engine", "bench", *options.split())
    (level,) = json.loads(printed)["levels"]
    names = "time_to_first_token", "time_per_output_token", "time_between_tokens", "latency"
    return [1000 * level[name]["p50"] for name in names]


def aiperf(program: str, url: str, rate: int, requests: int) -> Medians:
    """With all that it need not do turned off: the display, the telemetry, and tokenizing the replies."""
    options = f"--model m --url {url} --endpoint-type chat --streaming --tokenizer openai-community/gpt2"
    options += f" --request-rate {rate} --arrival-pattern constant --request-count {requests}"
    options += f" --isl {INPUT} --osl {TOKENS} --use-server-token-count"
    options += " --ui none --no-gpu-telemetry --no-server-metrics --export-level summary"
    with tempfile.TemporaryDirectory() as folder:
        on_one_core(program, "profile", *options.split(), "--artifact-dir", folder)
        figures = json.loads(Path(folder, "profile_export_aiperf.json").read_text())
    names = "time_to_first_token", "inter_token_latency", "inter_chunk_latency", "request_latency"
    return [figures[name]["p50"] for name in names]


def trial(name: str, tool: Tool, rate: int, seconds: int) -> tuple[bool, list[str]]:
    with Server(tokens=TOKENS, tokens_per_second=1 / GAP, first_token_delay=FIRST, record=True) as server:
        for thread in psutil.Process(server.pid).threads():
            os.sched_setaffinity(thread.id, {max(os.sched_getaffinity(0))})
        medians = tool(server.url, rate, rate * seconds)
        times = [request.time for request in server.requests][-rate * seconds :]
        behind = server.statistics().max_lag
    sent = (len(times) - 1) / (times[-1] - times[0])
    errors = [abs(found / right - 1) for found, right in zip(medians, EXPECTED, strict=True)]
    is_right = max(errors) <= 0.05 and sent >= 0.95 * rate
    figures = [
        f"{rate * TOKENS:,}",
        f"{sent * TOKENS:,.0f}",
        *(f"{median:,.1f}" for median in medians),
    ]
    return is_right, [name, *figures, "yes" if is_right else "no", f"{behind * 1000:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aiperf", default=shutil.which("aiperf"), metavar="PROGRAM")
    parser.add_argument("--only", choices=["streamkit", "aiperf"])
    parser.add_argument("--rates", type=int, nargs="+", default=RATES, help="requests a second")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    tools: dict[str, Tool] = {"streamkit": streamkit}
    if args.aiperf:
        tools["aiperf"] = partial(aiperf, args.aiperf)
    else:
        print("aiperf was not found, so it is left out.\n")
    rates, seconds = (args.rates[:1], 2) if args.quick else (args.rates, 12)
    best = {name: 0 for name in tools if args.only in (None, name)}

    def rows() -> Iterator[list[str]]:
        for name in best:
            misses = 0
            for rate in rates:
                is_right, row = trial(name, tools[name], rate, seconds)
                yield row
                misses = 0 if is_right else misses + 1
                if is_right:
                    best[name] = rate * TOKENS
                if misses == 2:
                    break

    medians = [f"{name}, ms ({right:,g})" for name, right in zip(MEASURES, EXPECTED, strict=True)]
    table(["Tool", "Tokens/s asked", "sent", *medians, "Right", "Simulator's worst lag, ms"], rows())
    print("Most tokens/s timed rightly:", ", ".join(f"{name} {most:,}" for name, most in best.items()))
    if best.get("aiperf") and not (args.quick or args.only):
        print(f"Times aiperf's: {best['streamkit'] / best['aiperf']:.1f}. Target: at least 5.")


if __name__ == "__main__":
    main()
