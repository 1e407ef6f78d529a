"""The CPU time from `Client.source` to the transport's door, and back, with no network and no reply."""

import argparse
import time
from collections.abc import Coroutine
from typing import Any

import anyio

from streamkit_engine import Client, StreamState
from streamkit_engine.resume.attempt import Attempt
from streamkit_engine.resume.source import Sink
from streamkit_engine.runtime.slices import TimeSlices

from .measure import table

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": f"tool_{n}", "parameters": CITY}} for n in range(5)]
CASES: dict[str, tuple[Any, dict[str, Any]]] = {
    "A prompt": ("Hello", {}),
    "With two parameters": ("Hello", {"max_tokens": 10, "temperature": 0}),
    "A 100 kB prompt": ("word " * 20_000, {}),
    "Nine messages and five tools": (
        [{"role": ("user", "assistant")[n % 2], "content": "Hello"} for n in range(9)],
        {"tools": TOOLS},
    ),
}
PRESETS = ["openai", "vllm", "openai-responses", "anthropic", "gemini"]


class EndedAttempt:
    """Takes the place of the engine's attempt, whose cost is not measured here."""

    ended, started, error, on_headers = True, True, None, None

    def push(self, chunks: object) -> None:
        pass

    salvage = push


async def send_nothing(request: object, on_head: object) -> None:
    pass


def without_loop(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("it waited")


def microseconds(llm: Any, prompt: Any, params: dict[str, Any], rounds: int) -> float:
    sink, first, attempt = Sink("id", StreamState(), TimeSlices()), Attempt(1, "", None), EndedAttempt()

    async def requests() -> None:
        for _ in range(200):
            plan = await llm.source(prompt, **params).routes(sink)[0].plan(first)
            plan.run.args[1].ended = True  # reading the reply is the decoders' cost
            await plan.run(attempt)

    times = []
    for _ in range(rounds):
        began = time.thread_time()
        without_loop(requests())
        times.append(time.thread_time() - began)
    return min(times) / 200 * 1e6


async def measure(rounds: int) -> None:
    rows = []
    for preset in PRESETS:
        async with Client(f"{preset}:m", base_url="http://127.0.0.1:1", api_key="a-made-up-key") as llm:
            llm._transport.send = send_nothing
            rows.append([preset, *(f"{microseconds(llm, *case, rounds):.1f}" for case in CASES.values())])
    table(["µs a request", *CASES], rows)
    print("Target for a prompt: under 15 µs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    anyio.run(measure, 5 if parser.parse_args().quick else 40)


if __name__ == "__main__":
    main()
