"""Label a data set with `map`, `streamkit run`, Curator and lm-deluge, against the simulator.

Each gets the same rows, schema and concurrency, in a process of its own. We stream, keep a journal, validate
and work out costs; the others ask for whole replies. Install each of them in an environment of its own
(`pip install bespokelabs-curator`, `pip install lm-deluge`), and name its interpreter.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

from . import labellers
from .measure import table
from .server import Server

NAMES = {"map": "`map`", "run": "`streamkit run`", "curator": "Curator", "deluge": "lm-deluge"}


class Result(NamedTuple):
    cpu: float
    """Without imports, which take Curator some seconds."""
    whole_cpu: float
    seconds: float
    megabytes: float
    wrong: int
    """Given as answered, but not with the right answer."""
    failed: int


def label(tool: str, python: str, rows: int, limit: float, **simulated: Any) -> Result | None:
    """None if it took longer than `limit` seconds."""
    with Server(**simulated) as server, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        notes = (
            {"id": n, "note": f"The parcel came a day late and was left at door {n}"} for n in range(rows)
        )
        (folder / "in.jsonl").write_text("".join(json.dumps(note) + "\n" for note in notes))
        with (folder / "log").open("w") as log:
            command = [python, "-P", labellers.__file__, tool, server.url, name]
            process = subprocess.Popen(command, stdout=log, stderr=log)
        timer = threading.Timer(limit, process.kill)
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        timer.cancel()
        if process.returncode == -signal.SIGKILL:
            return None
        if process.returncode:
            raise SystemExit(f"{tool} failed:\n{(folder / 'log').read_text()[-3000:]}")
        result = json.loads((folder / "result.json").read_text())
    answers = result["answers"]
    wrong = sum(
        answer not in (None, labellers.right_answer(n))
        for n, answer in zip(range(rows), answers, strict=True)
    )
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Result(
        result["cpu"], usage.ru_utime + usage.ru_stime, result["seconds"], peak, wrong, answers.count(None)
    )


def speed(tools: dict[str, str], args: argparse.Namespace) -> None:
    rows = args.rows or (500 if args.quick else 20_000)
    runs: dict[str, list[Result]] = {tool: [] for tool in tools}
    for _ in range(args.repeat):  # in turn, so that a busy moment is not one tool's alone
        for tool, python in tools.items():
            result = label(tool, python, rows, args.limit, reply=labellers.reply)
            if result is None or result.wrong or result.failed:
                raise SystemExit(f"{tool} did not label every row in time, with no faults: {result}")
            runs[tool].append(result)
    medians = {tool: Result(*map(statistics.median, zip(*each, strict=True))) for tool, each in runs.items()}
    table(
        [f"{rows:,} rows", "Rows per CPU-second", "The same, with imports", "Seconds", "MB"],
        [
            [
                NAMES[tool],
                f"{rows / r.cpu:,.0f}",
                f"{rows / r.whole_cpu:,.0f}",
                f"{r.seconds:.1f}",
                f"{r.megabytes:.0f}",
            ]
            for tool, r in medians.items()
        ],
    )
    print(f"map costs {medians['map'].cpu / medians['run'].cpu - 1:+.0%} against run (target: at most +10%)")
    if rivals := [each.cpu for tool, each in medians.items() if tool not in ("map", "run")]:
        for ours in ("map", "run"):
            print(f"{ours}: {min(rivals) / medians[ours].cpu:.2f}x the better rival (target: at least 2x)")
    print()


def faults(tools: dict[str, str], args: argparse.Namespace) -> None:
    rows = args.rows or (200 if args.quick else 20_000)
    simulated = {"reply": labellers.careless_reply, "fault_rate": 0.05, "max_faults_in_a_row": 3}
    results = ((tool, label(tool, python, rows, args.limit, **simulated)) for tool, python in tools.items())
    table(
        [
            f"{rows:,} rows; 5% of requests fail, 2% of first answers are invalid",
            "Wrong",
            "Failed",
            "Seconds",
        ],
        (
            [
                NAMES[tool],
                *((r.wrong, r.failed, f"{r.seconds:.1f}") if r else ("", "", f"over {args.limit:.0f}")),
            ]
            for tool, r in results
        ),
    )


def main() -> None:
    parts = {"speed": speed, "faults": faults}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--curator", metavar="PYTHON")
    parser.add_argument("--deluge", metavar="PYTHON")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--repeat", type=int)
    parser.add_argument("--limit", type=float, default=900, help="seconds for each run")
    args = parser.parse_args()
    args.repeat = args.repeat or (1 if args.quick else 3)
    tools = {"map": sys.executable, "run": sys.executable, "curator": args.curator, "deluge": args.deluge}
    for tool in [tool for tool, python in tools.items() if not python]:
        print(f"{NAMES[tool]} is left out: give --{tool} PYTHON")
        del tools[tool]
    for name, part in parts.items():
        if args.only in (None, name):
            part(tools, args)


if __name__ == "__main__":
    main()
