"""CPU for each short request, which is what labelling is: 10-token replies, 100 at a time, over TLS.

It is part of `benchmarks.headline`.
"""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from . import clients
from .clients import Texts
from .measure import in_own_process, table, trust
from .server import Server

AT_ONCE = 100
# Requests, and the characters in each prompt.
LOADS = {"short": (10_000, 20), "100 kB": (2000, 100_000)}


async def streamkit(url: str, prompts: list[str]) -> Texts:
    """Default retries, timeouts and limits."""
    from streamkit_engine import Client, StreamQueue

    texts = {}
    async with (
        Client("openai:m", base_url=url, api_key="k") as llm,
        StreamQueue(
            AT_ONCE, max_pending=AT_ONCE, on_done=lambda done: texts.update({done.id: done.text})
        ) as queue,
    ):
        for number, prompt in enumerate(prompts):
            await queue.submit(llm.source(prompt), id=str(number))
    return [texts[str(number)] for number in range(len(prompts))]


async def _in_turns(ask: Callable[[str], Awaitable[str]], prompts: list[str]) -> Texts:
    """A fixed set of tasks, which is cheaper than a task and a semaphore for each prompt."""
    texts, left = [""] * len(prompts), enumerate(prompts)

    async def work() -> None:
        for number, prompt in left:
            texts[number] = await ask(prompt)

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    return texts


async def aiohttp(url: str, prompts: list[str]) -> Texts:
    async with clients.aiohttp_session() as session:
        return await _in_turns(partial(clients.aiohttp_text, session, url), prompts)


async def openai(url: str, prompts: list[str]) -> Texts:
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="k", timeout=600) as sdk:
        create = partial(sdk.chat.completions.create, model="m", stream=True)
        return await _in_turns(
            lambda each: clients.chat_text(create(messages=clients.messages(each))), prompts
        )


def _in_loop(
    client: Callable[[str, list[str]], Awaitable[Texts]], url: str, prompts: list[str]
) -> tuple[float, Texts]:
    began = time.process_time()
    texts = asyncio.run(client(url, prompts))  # type: ignore[arg-type]
    return time.process_time() - began, texts


def _command(url: str, prompts: list[str]) -> tuple[float, Texts]:
    """It also reads and checks a file, keeps a journal and writes the output."""
    from streamkit_engine.cli import main

    with tempfile.TemporaryDirectory() as folder:
        rows, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        model = ["--model", "vllm:m", "--base-url", url, "--concurrency", str(AT_ONCE)]
        began = time.process_time()
        main(["run", str(rows), "-o", str(output), "-q", *model])
        return time.process_time() - began, [json.loads(line)["text"] for line in output.open("rb")]


CLIENTS = {
    "streamkit": partial(_in_loop, streamkit),
    "aiohttp": partial(_in_loop, aiohttp),
    "openai": partial(_in_loop, openai),
    "streamkit run": _command,
}


def _prompts(count: int, characters: int) -> list[str]:
    return [f"prompt {number} ".ljust(characters, "~").replace("~~~~~", " word") for number in range(count)]


def _timed(name: str, url: str, count: int, characters: int) -> tuple[float, Texts]:
    CLIENTS[name](url, ["warm-up"])  # imports and first-use caches are not the cost of a request
    return CLIENTS[name](url, _prompts(count, characters))


def compare(load: str, repeats: int, scale: float) -> dict[str, float]:
    count, characters = LOADS[load]
    count = int(count * scale)
    runs: dict[str, list[float]] = {name: [] for name in CLIENTS}
    with Server(tls=True, tokens=10) as server:
        trust(server)
        right = [server.answer(prompt) for prompt in _prompts(count, characters)]
        for _ in range(repeats):  # in turns, so that a drift in the machine's speed hits all alike
            for name in CLIENTS:
                cpu, texts = in_own_process(_timed, name, server.url, count, characters)
                if texts != right:
                    raise SystemExit(f"{name} gave a wrong text")
                runs[name].append(cpu / count * 1e6)
    medians = {name: statistics.median(each) for name, each in runs.items()}
    print(f"{count:,} requests with prompts of {characters:,} characters, handshakes included\n")
    table(
        ["Client", "CPU per request", "Times ours"],
        ([name, f"{cpu:,.0f} µs", f"{cpu / medians['streamkit']:.2f}"] for name, cpu in medians.items()),
    )
    return medians
