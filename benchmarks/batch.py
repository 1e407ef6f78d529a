"""What `streamkit run` costs as a whole command: its journal and view, its growth, and its start."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from .measure import in_own_process
from .server import Server


class Cost(NamedTuple):
    seconds: float
    cpu: float
    megabytes: float


def streamkit(*arguments: object, terminal: bool = False, stdout: IO[bytes] | None = None) -> Cost:
    command = [sys.executable, "-m", "streamkit_engine", *map(str, arguments)]
    screen, stderr = os.openpty() if terminal else (None, None)
    if stderr:
        termios.tcsetwinsize(stderr, (30, 110))
    start = time.perf_counter()
    environment = os.environ | {"TERM": "xterm-256color"}
    process = subprocess.Popen(command, stdout=stdout or subprocess.DEVNULL, stderr=stderr, env=environment)
    if screen and stderr:
        os.close(stderr)
        shown = bytearray()
        with open(screen, "rb", buffering=0) as reader, suppress(OSError):
            while data := reader.read(2**16):
                shown += data
        assert b"streaming" in shown, shown[-500:]
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, command
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)


class Batch:
    def __init__(self, server: Server, folder: str, count: int) -> None:
        self._server, self._count = server, count
        home = Path(tempfile.mkdtemp(dir=folder))
        self.output = home / "out.jsonl"
        with (home / "in.jsonl").open("w") as file:
            file.writelines(json.dumps({"prompt": self._prompt(n + 1)}) + "\n" for n in range(count))
        self.command = ("run", home / "in.jsonl", "--model", "openai:any", "--base-url", server.url)

    @staticmethod
    def _prompt(id: int) -> str:
        return f"Write a few words about item {id} of the catalogue, for a reader who has never seen one."

    def run(self, *options: object, journal: bool = True, terminal: bool = False) -> Cost:
        if journal:
            cost = streamkit(*self.command, "-o", self.output, *options, terminal=terminal)
        else:
            with self.output.open("wb") as file:
                cost = streamkit(*self.command, *options, stdout=file)
        seen = bytearray(self._count)
        with self.output.open("rb") as file:
            for row in map(json.loads, file):
                assert row["text"] == self._server.answer(self._prompt(row["id"]))
                seen[row["id"] - 1] += 1
        assert seen.count(1) == self._count
        return cost


def overhead(folder: str, args: argparse.Namespace) -> None:
    streams, tokens = (100, 50) if args.quick else (1000, 500)
    with Server(tls=True, tokens=tokens, tokens_per_second=50) as server:
        os.environ["SSL_CERT_FILE"] = str(server.ca_file)
        pairs = [
            (
                Batch(server, folder, streams).run("--concurrency", streams, "--quiet", journal=False).cpu,
                Batch(server, folder, streams).run("--concurrency", streams, terminal=True).cpu,
            )
            for _ in range(args.repeat)
        ]
        del os.environ["SSL_CERT_FILE"]
    without, full = (statistics.median(each) for each in zip(*pairs, strict=True))
    print(
        f"{streams:,} streams of {tokens} tokens at 50/s over TLS: {without:.2f} s of CPU bare, "
        f"{full:.2f} s with journal and live view: {full / without - 1:+.0%} (target: at most +25%)"
    )


def scale(folder: str, args: argparse.Namespace) -> None:
    sizes = (200, 2000) if args.quick else (20_000, 200_000)
    with Server(tokens=20) as server:
        batches = [Batch(server, folder, size) for size in sizes]
        small, large = costs = [batch.run("--quiet") for batch in batches]
        requests = server.statistics().requests
        again = sorted(batches[1].run("--quiet") for _ in range(args.repeat))[args.repeat // 2]
        assert server.statistics().requests == requests == sum(sizes)
    for size, cost in zip(sizes, costs, strict=True):
        print(f"{size:,} prompts: {cost.seconds:.1f} s, {cost.cpu:.1f} s of CPU, {cost.megabytes:.0f} MB")
    print(
        f"ten times the prompts: {large.megabytes / small.megabytes:.2f}x the memory (target: at most 1.5x)"
    )
    print(f"ten times the prompts: {large.cpu / small.cpu:.1f}x the CPU (target: 10x)")
    print(
        f"a finished job of {sizes[1]:,} rows is recognised in {again.seconds:.1f} s, "
        f"{again.cpu:.1f} s of CPU (target: under 10 s)"
    )


def parquet(folder: str, args: argparse.Namespace) -> None:
    """pyarrow is used in other processes, since a child's peak memory starts at its parent's."""
    sizes = (500, 5000) if args.quick else (100_000, 1_000_000)
    with Server(tokens=5) as server:
        for size in sizes:
            home = Path(tempfile.mkdtemp(dir=folder))
            source, output = home / "in.parquet", home / "out.parquet"
            in_own_process(_write_notes, source, size)
            model = ("--model", "vllm:any", "--base-url", server.url)
            cost = streamkit("run", source, "-o", output, "--template", "Label {note}", *model, "--quiet")
            last = in_own_process(_check_and_give_last, output, size)
            assert last["text"] == server.answer(f"Label {last['note']}")
            print(f"{size:,} Parquet rows: {cost.seconds:.0f} s, {cost.megabytes:.0f} MB")


def _write_notes(path: Path, size: int) -> None:
    import pyarrow
    import pyarrow.parquet

    notes = [Batch._prompt(number) for number in range(size)]
    pyarrow.parquet.write_table(pyarrow.table({"id": range(size), "note": notes}), path)


def _check_and_give_last(path: Path, size: int) -> dict[str, str]:
    import pyarrow.parquet

    rows = pyarrow.parquet.read_table(path, columns=["id", "note", "status", "text"])
    assert rows["id"].to_pylist() == list(range(size)) and rows["status"].unique().to_pylist() == ["done"]
    return dict(rows.slice(size - 1).to_pylist()[0])


def start(folder: str, args: argparse.Namespace) -> None:
    for arguments, target in ((["--help"], " (target: under 300 ms)"), (["run", "--help"], "")):
        seconds = statistics.median(streamkit(*arguments).seconds for _ in range(3 * args.repeat))
        print(f"streamkit {' '.join(arguments)}: {seconds * 1000:.0f} ms{target}")


def main() -> None:
    parts = {"start": start, "overhead": overhead, "scale": scale, "parquet": parquet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--repeat", type=int)
    args = parser.parse_args()
    args.repeat = args.repeat or (1 if args.quick else 3)
    with tempfile.TemporaryDirectory() as folder:
        for name, part in parts.items():
            if args.only in (None, name):
                part(folder, args)


if __name__ == "__main__":
    main()
