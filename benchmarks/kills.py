"""Kill `streamkit run` with SIGKILL at random moments, run it again, and see what was lost.

The server counts every token that it sends, so text that was generated twice shows on its side.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from streamkit_engine import Status, StreamState
from streamkit_engine.errors import JournalError
from streamkit_engine.journal import SQLiteJournal
from streamkit_engine.runtime.tasks import TICK

from .server import Server

TOKENS_PER_SECOND = 50
TARGET_TICKS = 2


@dataclass
class Findings:
    kills: int = 0
    jobs: int = 0
    wrong_outputs: int = 0
    stored_as_finished: int = 0
    asked_again: int = 0
    regenerated: list[float] = field(default_factory=list)
    """Tokens, for each stream that a kill cut."""


async def _finished_answers(journal_path: Path) -> set[str]:
    try:
        async with SQLiteJournal(journal_path, read_only=True) as journal:
            ids = [each.id for each in await journal.list(status=Status.DONE, limit=10**6)]
            return {StreamState(entry.chunks).text for entry in (await journal.entries(ids)).values()}
    except JournalError:  # killed before it was made; the next run shows whether it can be used
        return set()


def _is_right(output: Path, answers: list[str]) -> bool:
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    return [(row["status"], row["text"]) for row in rows] == [("done", answer) for answer in answers]


def run_job(findings: Findings, chance: random.Random, *, kills: int, prompts: int, tokens: int) -> None:
    """One job in two waves of streams, killed `kills` times and then left to finish."""
    texts = [f"prompt {number}" for number in range(prompts)]
    streaming_time = 2 * tokens / TOKENS_PER_SECOND
    with (
        Server(tokens=tokens, tokens_per_second=TOKENS_PER_SECOND, record=True) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        answers = [server.answer(text) for text in texts]
        source, output = Path(folder, "in.txt"), Path(folder, "out.jsonl")
        source.write_text("\n".join(texts))
        command = [sys.executable, "-m", "streamkit_engine", "run", str(source), "-o", str(output), "--quiet"]
        command += ["--model", "openai:any", "--base-url", server.url, "--resume", "prefill"]
        command += ["--concurrency", str(prompts // 2)]
        finished_at: list[tuple[int, set[str]]] = []
        for _ in range(kills):
            before = server.statistics().requests
            with subprocess.Popen(command) as process:
                if chance.random() < 0.1:  # while it starts, opens the journal or plans
                    time.sleep(chance.uniform(0.2, 0.6))
                else:
                    while server.statistics().requests == before and process.poll() is None:
                        time.sleep(0.01)
                    time.sleep(chance.uniform(0, 1.1 * streaming_time / kills))
                findings.kills += process.poll() is None
                process.kill()
            while server.statistics().connections_open:
                time.sleep(0.01)
            findings.wrong_outputs += output.exists() and not _is_right(output, answers)
            finished = anyio.run(_finished_answers, Path(f"{output}.journal"))
            finished_at.append((len(server.requests), finished))
        subprocess.run(command, check=True)
        findings.jobs += 1
        findings.wrong_outputs += not _is_right(output, answers)

        requests = server.requests
        for count, finished in finished_at:
            findings.stored_as_finished += len(finished)
            findings.asked_again += sum(server.answer(later.prompt) in finished for later in requests[count:])
        sent = defaultdict(list)
        for request in requests:
            sent[request.prompt].append(request.tokens_sent)
        cut = [counts for counts in sent.values() if len(counts) > 1]
        findings.regenerated += [(sum(counts) - tokens) / (len(counts) - 1) for counts in cut]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--per-job", type=int, default=1, help="kills before a job is left to finish")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    findings, chance = Findings(), random.Random(args.seed)
    while findings.kills < (2 if args.quick else args.kills):
        run_job(findings, chance, kills=args.per_job, prompts=200, tokens=60)

    ticks = sorted(tokens / TOKENS_PER_SECOND / TICK for tokens in findings.regenerated) or [0.0]
    print(f"{findings.kills} kills in {findings.jobs} jobs of 200 prompts, 100 at a time")
    print(f"wrong outputs: {findings.wrong_outputs} (target 0)")
    print(
        f"requested again: {findings.asked_again} of {findings.stored_as_finished} finished rows (target 0)"
    )
    print(
        f"text generated twice, in ticks, over {len(findings.regenerated)} cut streams: "
        f"median {statistics.median(ticks):.1f}, p99 {ticks[len(ticks) * 99 // 100]:.1f}, "
        f"most {ticks[-1]:.1f} (target: at most {TARGET_TICKS})"
    )
    sys.exit(bool(findings.wrong_outputs or findings.asked_again))


if __name__ == "__main__":
    main()
