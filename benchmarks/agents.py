"""Agents: side effects under cuts and kill -9, CPU per run beside pydantic-ai, and of validation."""

import argparse
import asyncio
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import anyio
from tenacity import stop_after_attempt, wait_fixed

from benchmarks.server import Server
from streamkit_engine import Agent, Client, Retry, StreamQueue
from streamkit_engine.agents.output import checked_source
from streamkit_engine.journal import SQLiteJournal

TOOL_STEPS = 2  # and then the answer: three steps
DROPS = ["reset", "close", "eof", "eof_in_event", "cut_tool_call"]
CONCURRENCY = 50
TARGET = 10


def prompts(count: int) -> list[str]:
    return [f"order-{number}" for number in range(count)]


def right_payments(count: int) -> set[tuple[str, int]]:
    """The simulator's arguments name their prompt and step."""
    return {(f"{prompt}/{step}", 12500 + step) for prompt in prompts(count) for step in range(TOOL_STEPS)}


async def pay_with_journal(url: str, folder: Path, count: int) -> None:
    """The process that gets killed."""
    ledger = os.open(folder / "payments", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def pay(to: str, amount: int) -> str:
        """Send money."""
        time.sleep(0.005)  # so that kills land on both sides of the effect
        os.write(ledger, f"{to} {amount}\n".encode())
        time.sleep(0.005)
        return "paid"

    retry = Retry(stop=stop_after_attempt(50), wait=wait_fixed(0.02))
    async with (
        Client("openai:any", base_url=url, api_key="none", retry=retry) as llm,
        SQLiteJournal(folder / "journal.db") as journal,
        StreamQueue(CONCURRENCY, journal=journal) as queue,
    ):
        agent = Agent(llm, tools=[pay])
        streams = [queue.enqueue(agent.source(prompt), id=prompt) for prompt in prompts(count)]
    results = {stream.id: stream.result() for stream in streams}
    report = {
        id: [
            result.text,
            [(call.args["to"], call.status, call.outcome_unknown) for call in result.tool_calls],
        ]
        for id, result in results.items()
    }
    print(json.dumps(report))


@dataclass
class Kills:
    kills: int
    dropped: float
    """The share of attempts."""
    payments: int
    twice: int
    cut: int
    unknown: int
    unaccounted: int
    """Calls that were neither made and reported as made, nor reported as unknown."""
    wrong_answers: int


def kill_experiment(count: int, kills: int, seed: int = 0) -> Kills:
    """Each process is killed once a random number of payments has been made, and the last one finishes."""
    chance = random.Random(seed)
    options = {"tokens": 20, "tokens_per_second": 200, "fault_rate": 0.3, "fault_kinds": DROPS}
    with (
        Server(tool_steps=TOOL_STEPS, seed=seed, **options) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        ledger = Path(folder, "payments")
        ledger.touch()
        command = [sys.executable, "-m", "benchmarks.agents", "--victim", server.url, folder, str(count)]
        root, killed = Path(__file__).parents[1], 0
        for mark in sorted(chance.sample(range(1, count * TOOL_STEPS * 2 // 3), kills)):
            mark = max(mark, ledger.read_text().count("\n") + 1)
            with subprocess.Popen(command, cwd=root, stdout=subprocess.DEVNULL) as process:
                while process.poll() is None and ledger.read_text().count("\n") < mark:
                    time.sleep(0.002)
                time.sleep(chance.uniform(0, 0.05))
                killed += process.poll() is None
                process.kill()
        report = json.loads(subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout)
        made = Counter((to, int(amount)) for to, amount in map(str.split, ledger.read_text().splitlines()))
        served = server.statistics()
    right = right_payments(count)
    calls = [call for _, its_calls in report.values() for call in its_calls]
    unknown = {to for to, _, is_unknown in calls if is_unknown}
    confirmed = {to for to, status, _ in calls if status == "success"} & {to for to, _ in made}
    return Kills(
        kills=killed,
        dropped=served.faults / served.requests,
        payments=made.total(),
        twice=made.total() - len(made),
        cut=len(made.keys() - right),
        unknown=len(unknown),
        unaccounted=len({to for to, _ in right} - confirmed - unknown),
        wrong_answers=sum(report[prompt][0] != server.answer(prompt) for prompt in prompts(count)),
    )


async def with_streamkit(url: str, pay, batch: list[str]) -> tuple[float, list[str]]:
    async with Client("openai:any", base_url=url, api_key="none") as llm:
        agent = Agent(llm, tools=[pay])
        started = time.process_time()
        async with StreamQueue(CONCURRENCY, on_flush=len) as queue:  # someone follows the streams live
            streams = [queue.enqueue(agent.source(prompt)) for prompt in batch]
        texts = [stream.result().text for stream in streams]
        return time.process_time() - started, texts


async def with_pydantic_ai(url: str, pay, batch: list[str]) -> tuple[float, list[str]]:
    import pydantic_ai
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as sdk:
        model = OpenAIChatModel("any", provider=OpenAIProvider(openai_client=sdk))
        agent, slots = pydantic_ai.Agent(model, tools=[pay]), asyncio.Semaphore(CONCURRENCY)

        async def one(prompt: str) -> str:
            async with slots, agent.run_stream(prompt) as run:
                return await run.get_output()

        started = time.process_time()
        texts = await asyncio.gather(*map(one, batch))
        return time.process_time() - started, texts


def cpu_per_run(server: Server, client, count: int) -> float:
    made = []

    async def pay(to: str, amount: int) -> str:
        """Send money."""
        made.append((to, amount))
        return "paid"

    seconds, texts = asyncio.run(client(server.url, pay, prompts(count)))
    if texts != [server.answer(prompt) for prompt in prompts(count)] or sorted(made) != sorted(
        right_payments(count)
    ):
        sys.exit(f"{client.__name__} gave a wrong answer or made a wrong call")
    return seconds / count


def compare_cpu(count: int, rounds: int) -> None:
    for pace, label in ((100, "100 tokens/s"), (None, "unpaced")):
        with Server(tool_steps=TOOL_STEPS, tokens=100, tokens_per_second=pace) as server:
            clients = (with_streamkit, with_pydantic_ai)
            for client in clients:
                cpu_per_run(server, client, 2)  # imports and caches
            samples = [[cpu_per_run(server, client, count) for client in clients] for _ in range(rounds)]
        ours, theirs = map(statistics.median, zip(*samples, strict=True))
        print(
            f"CPU per streamed run (2 calls, 100 tokens), {label}: streamkit {ours * 1e3:.2f} ms, "
            f"pydantic-ai {theirs * 1e3:.1f} ms; {theirs / ours:.1f}x less (target: {TARGET}x)"
        )


LABEL = '{"label": "billing", "score": 4}'
LABEL_SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": ["billing", "other"]}, "score": {"type": "integer", "maximum": 5}},
    "required": ["label", "score"],
}
LABEL_PARAMS = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "label", "schema": LABEL_SCHEMA}}
}


async def cpu_per_row(url: str, count: int, *, checked: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        async with (
            Client("openai:any", base_url=url, api_key="none") as llm,
            SQLiteJournal(Path(folder, "journal.db")) as journal,
        ):
            gc.collect()  # or one side may pay for a collection that earlier work has made due
            started = time.process_time()
            async with StreamQueue(CONCURRENCY, journal=journal) as queue:
                streams = [
                    queue.enqueue(
                        checked_source(llm, prompt, LABEL_PARAMS)
                        if checked
                        else llm.source(prompt, **LABEL_PARAMS)
                    )
                    for prompt in prompts(count)
                ]
            seconds = time.process_time() - started
    expected = json.loads(LABEL) if checked else None
    if any((stream.text, stream.result().output) != (LABEL, expected) for stream in streams):
        sys.exit("a row has a wrong answer")
    return seconds / count


def compare_validation(count: int, rounds: int) -> None:
    always_label = f"{{{LABEL}}}".format  # it ignores the request and, unlike a lambda, can be pickled
    with Server(reply=always_label) as server:
        samples = [
            [asyncio.run(cpu_per_row(server.url, count, checked=checked)) for checked in (False, True)]
            for _ in range(rounds + 1)
        ]
    plain, checked = map(statistics.median, zip(*samples[1:], strict=True))  # the first round imports
    print(
        f"CPU per short row with a schema and a journal: {plain * 1e6:.0f} µs unchecked, "
        f"{checked * 1e6:.0f} µs validated ({checked / plain - 1:+.0%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    parser.add_argument("--only", choices=["kill", "cpu", "validation"])
    parser.add_argument("--victim", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.victim:
        url, folder, count = args.victim
        anyio.run(pay_with_journal, url, Path(folder), int(count))
        return
    if args.only in (None, "kill"):
        count, kills = (60, 2) if args.quick else (500, 12)
        found = kill_experiment(count, kills)
        print(
            f"{count} three-step agents, {found.dropped:.0%} of attempts dropped, {found.kills} kills: "
            f"{found.payments} side effects, {found.unknown} calls reported as unknown.\n"
            f"Twice: {found.twice}; cut arguments: {found.cut}; unaccounted for: {found.unaccounted}; "
            f"wrong answers: {found.wrong_answers} (target: 0 each)"
        )
        if found.twice or found.cut or found.unaccounted or found.wrong_answers:
            sys.exit(1)
    if args.only in (None, "cpu"):
        compare_cpu(*((10, 1) if args.quick else (50, 3)))
    if args.only in (None, "validation"):
        compare_validation(*((200, 1) if args.quick else (3000, 7)))


if __name__ == "__main__":
    main()
