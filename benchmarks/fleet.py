"""Rate limits, an outage and hedging, beside the openai SDK with tenacity and a semaphore."""

import argparse
import asyncio
import time
from typing import Any

import openai
import tenacity

from streamkit_engine import Client, StreamQueue
from streamkit_engine.queue import Percentiles

from .clients import chat_text
from .measure import table
from .server import Server


async def streamkit(url: str, prompts: list[str], concurrency: int) -> list[object]:
    async with Client("openai:m", base_url=url, api_key="k") as llm, StreamQueue(concurrency) as queue:
        streams = [queue.enqueue(llm.source(prompt)) for prompt in prompts]
    return [stream.error or stream.text for stream in streams]


async def sdk_with_tenacity(url: str, prompts: list[str], concurrency: int) -> list[object]:
    """Six attempts with random exponential waits of 1 to 60 s."""
    slots = asyncio.Semaphore(concurrency)

    @tenacity.retry(wait=tenacity.wait_random_exponential(min=1, max=60), stop=tenacity.stop_after_attempt(6))
    async def ask(prompt: str) -> str:
        messages: Any = [{"role": "user", "content": prompt}]
        return await chat_text(sdk.chat.completions.create(model="m", messages=messages, stream=True))

    async def one(prompt: str) -> str:
        async with slots:
            return await ask(prompt)

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0) as sdk:
        return await asyncio.gather(*map(one, prompts), return_exceptions=True)


CLIENTS = (streamkit, sdk_with_tenacity)


def not_right(server: Server, prompts: list[str], results: list[object]) -> int:
    return sum(result != server.answer(prompt) for prompt, result in zip(prompts, results, strict=True))


def limited(client: Any, label: str, count: int, options: dict[str, Any]) -> list[object]:
    prompts = [f"prompt {number:04}" for number in range(count)]
    with Server(tokens=20, tokens_per_second=100, record=True, **options) as server:
        results = asyncio.run(client(server.url, prompts, 100))
        served = [request.time for request in server.requests if request.status == 200]
        limit = options.get("request_limit") or options["token_limit"] / (20 + len(prompts[0]) // 4 + 4)
        # The first second's allowance is there from the start, and does not count towards the rate.
        reached = (len(served) - limit) / (max(served) - min(served)) / limit
        refusals = server.statistics().refusals / count
        return [
            label,
            client.__name__,
            not_right(server, prompts, results),
            f"{reached:.0%}",
            f"{refusals:.1%}",
        ]


def limits(scale: float) -> None:
    cases = [
        ("40 requests/s", 800, {"request_limit": 40}),
        ("40 requests/s, Retry-After", 800, {"request_limit": 40, "limit_retry_after": True}),
        ("40 requests/s, fixed window", 800, {"request_limit": 40, "limit_window": "fixed"}),
        ("15 requests/s", 400, {"request_limit": 15}),
        ("150 requests/s", 2400, {"request_limit": 150}),
        ("1,500 tokens/s", 800, {"token_limit": 1500}),
    ]
    print("Unannounced limits, at concurrency 100\n")
    table(
        ["Limit", "Client", "Failed", "Share of the limit reached", "Refusals per prompt"],
        (
            limited(client, label, int(count * scale), options)
            for label, count, options in cases[: 1 if scale < 1 else None]
            for client in CLIENTS
        ),
    )


async def through_outage(client: Any, streams: int, seconds: float) -> list[object]:
    prompts = [f"prompt {number}" for number in range(streams)]
    with Server(tokens=40, tokens_per_second=4, record=True) as server:
        job = asyncio.create_task(client(server.url, prompts, streams))
        while server.statistics().requests < streams:
            await asyncio.sleep(0.1)
        began = time.monotonic()
        server.outage(seconds)
        results = await job
        sent = sum(began + 2 < request.time < began + seconds for request in server.requests)
        after = f"{time.monotonic() - began - seconds:.1f} s"
        return [client.__name__, not_right(server, prompts, results), sent, after]


def outage(scale: float) -> None:
    streams, seconds = int(1000 * scale), 20 * scale
    print(f"An outage of {seconds:g} s under {streams:,} streams, whose answers take 10 s\n")
    table(
        ["Client", "Failed", "Requests after its first 2 s", "Finished after its end"],
        (asyncio.run(through_outage(client, streams, seconds)) for client in CLIENTS),
    )


async def hedged(hedge: float | None, count: int) -> list[object]:
    prompts = [f"prompt {number}" for number in range(count)]
    slow = {"first_token_delay": 0.1, "slow_start_rate": 0.05, "slow_start_delay": 2}
    with Server(tokens=20, tokens_per_second=100, **slow) as server:
        async with Client("vllm:m", base_url=server.url, hedge=hedge) as llm, StreamQueue(100) as queue:
            streams = [queue.enqueue(llm.source(prompt)) for prompt in prompts]
        if not_right(server, prompts, [stream.result().text for stream in streams]):
            raise SystemExit("a hedged stream gave a wrong text")
        seen = server.statistics()
    waits = queue.statistics().time_to_first_token
    assert isinstance(waits, Percentiles)
    extra = [f"{seen.requests / count - 1:.1%}", f"{seen.tokens_generated / count / 20 - 1:.1%}"]
    return [f"after {hedge} s" if hedge else "off", f"{waits.p50:.2f} s", f"{waits.p99:.2f} s", *extra]


def hedging(scale: float) -> None:
    print("Time to first token when 5% of requests start 2 s late\n")
    table(
        ["Hedging", "p50", "p99", "Extra requests", "Extra output tokens"],
        (asyncio.run(hedged(hedge, int(2000 * scale))) for hedge in (None, 0.3)),
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (limits, outage, hedging)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](0.15 if args.quick else 1)
