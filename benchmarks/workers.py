"""What a durable stream costs in CPU and memory: in the worker, in Redis and in the HTTP server.

Every producer runs in a process of its own, over TLS, against a Redis with an append-only file.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from streamkit_engine import Status, StreamState
from streamkit_engine.workers import Job, RedisService

from .cluster import Cluster, Process, Reader, http_session, prompts
from .measure import in_own_process, short_warm_up, table, trust
from .redis_server import RedisServer
from .server import Server

_PACE = 50
_WARM_UP = "warm-up"

Producer = Callable[[str], Awaitable[Callable[[], Awaitable[str]]]]
"""Runs one prompt, and returns a function that reads its text back."""


def _cpu(process: Any) -> float:
    times = psutil.Process(process.pid).cpu_times()
    return float(times.user + times.system)


def _resident(process: Process) -> int:
    return int(psutil.Process(process.pid).memory_info().rss)


def _redis_memory(redis: RedisServer) -> int:
    info = redis.command("INFO", "memory")
    return int(info["used_memory"] - info["mem_clients_normal"] - info["mem_aof_buffer"])


@contextlib.contextmanager
def _redis() -> Iterator[RedisServer]:
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder), durable=True) as redis:
        yield redis


async def _deltas(sdk: Any, prompt: str) -> AsyncIterator[str]:
    messages = [{"role": "user", "content": prompt}]
    async for chunk in await sdk.chat.completions.create(model="m", messages=messages, stream=True):
        if chunk.choices and chunk.choices[0].delta.content:
            yield chunk.choices[0].delta.content


def _xadd(sdk: Any, url: str) -> Producer:
    from redis.asyncio import Redis

    redis = Redis.from_url(url, socket_timeout=None)

    async def produce(prompt: str) -> Callable[[], Awaitable[str]]:
        async for delta in _deltas(sdk, prompt):
            await redis.xadd(prompt, {"text": delta})

        async def text() -> str:
            return b"".join(fields[b"text"] for _, fields in await redis.xrange(prompt)).decode()

        return text

    return produce


def _resumable_stream(sdk: Any, url: str) -> Producer:
    """With no reader attached, which is its cheapest: it then sends no text to Redis at all."""
    from resumable_stream import create_resumable_stream_context
    from resumable_stream.redis_adapter import RedisPublisher, RedisSubscriber

    publisher, subscriber = RedisPublisher(url), RedisSubscriber(url)
    context = create_resumable_stream_context(publisher=publisher, subscriber=subscriber)

    async def produce(prompt: str) -> Callable[[], Awaitable[str]]:
        if prompt == _WARM_UP:
            await publisher.connect()
            await subscriber.connect()
        stream = await context.create_new_resumable_stream(prompt, lambda: _deltas(sdk, prompt))
        parts = [delta async for delta in stream]

        async def text() -> str:
            return "".join(parts)

        return text

    return produce


def _rival(make: Callable[[Any, str], Producer], url: str, redis_url: str, ids: list[str]) -> Any:
    from openai import AsyncOpenAI
    from redis import Redis

    def redis_cpu() -> float:
        with Redis.from_url(redis_url) as redis:
            info: Any = redis.info("cpu")
        return float(info["used_cpu_user"] + info["used_cpu_sys"])

    async def run() -> tuple[float, float, list[str]]:
        async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none", timeout=None) as sdk:
            produce = make(sdk, f"{redis_url}?max_connections={2 * len(ids)}")
            await produce(_WARM_UP)
            in_redis, own = redis_cpu(), time.process_time()
            readers = await asyncio.gather(*map(produce, ids))
            return time.process_time() - own, redis_cpu() - in_redis, [await text() for text in readers]

    return asyncio.run(run())


def _time_rival(make: Callable[[Any, str], Producer], provider: Server, streams: int) -> tuple[float, float]:
    ids = list(prompts(streams))
    with _redis() as redis:
        own, in_redis, texts = in_own_process(_rival, make, provider.url, redis.url, ids)
    if texts != [provider.answer(id) for id in ids]:
        raise SystemExit(f"{make.__name__} gave a wrong text")
    return own, in_redis


@contextlib.asynccontextmanager
async def _warm_cluster(provider: Server, streams: int) -> AsyncIterator[tuple[Cluster, RedisService]]:
    with _redis() as redis, Cluster(redis, provider.url) as cluster:
        async with RedisService(redis.url) as service:
            await cluster.add_worker("--concurrency", str(streams))
            await service.submit(_WARM_UP, Job([{"role": "user", "content": _WARM_UP}]))
            await anext(service.as_finished([_WARM_UP]))
            yield cluster, service


async def _check(service: RedisService, provider: Server, ids: list[str]) -> None:
    async for id, record in service.as_finished(ids):
        if not record or StreamState(record.entry.chunks).text != provider.answer(id):
            raise SystemExit("a worker gave a wrong text")


async def _time_worker(provider: Server, streams: int) -> tuple[float, float]:
    """Submitting is counted with the worker, and reading the results with Redis."""
    async with _warm_cluster(provider, streams) as (cluster, service):
        jobs, processes = prompts(streams), (cluster.workers[0], cluster.redis.process)
        before, began = [_cpu(each) for each in processes], time.process_time()
        await service.submit_many(jobs)
        submitting = time.process_time() - began
        await _check(service, provider, list(jobs))
        await asyncio.sleep(0.3)  # for the last tasks to be acknowledged
        own, in_redis = (_cpu(each) - start for each, start in zip(processes, before, strict=True))
        return own + submitting, in_redis


def _compare(streams: int, tokens: int, rounds: int) -> None:
    with Server(tls=True, tokens=tokens, tokens_per_second=_PACE, reply=short_warm_up) as provider:
        trust(provider)
        contenders: dict[str, Callable[[], tuple[float, float]]] = {
            "openai SDK, one XADD a token": lambda: _time_rival(_xadd, provider, streams),
            "openai SDK, resumable-stream": lambda: _time_rival(_resumable_stream, provider, streams),
            "streamkit worker": lambda: asyncio.run(_time_worker(provider, streams)),
        }
        runs = [[measure() for measure in contenders.values()] for _ in range(rounds)]
    costs = [
        [statistics.median(part) / (streams * tokens) for part in zip(*each, strict=True)]
        for each in zip(*runs, strict=True)
    ]
    print(f"{streams} streams of {tokens} tokens at {_PACE} a second. Target: 3x the first row.\n")
    table(
        ["", "Producer, µs a token", "Redis, µs a token", "Tokens a CPU-second", "Against XADD"],
        (
            [
                name,
                *(f"{c * 1e6:.1f}" for c in cost),
                f"{1 / sum(cost):,.0f}",
                f"{sum(costs[0]) / sum(cost):.1f}x",
            ]
            for name, cost in zip(contenders, costs, strict=True)
        ),
    )


async def _load(provider: Server, streams: int, readers: int, tokens: int) -> list[tuple[str, str]]:
    """One worker in a steady state: first alone, then with readers on as many different streams."""

    async def shares(*processes: Any) -> list[float]:
        before, began = [_cpu(each) for each in processes], time.monotonic()
        await asyncio.sleep(tokens / _PACE / 6)
        if (await service.store.counts())[Status.STREAMING] < streams:
            raise SystemExit("streams ended while they were being measured: the machine is too busy")
        seconds = time.monotonic() - began
        return [(_cpu(each) - start) / seconds for each, start in zip(processes, before, strict=True)]

    async with _warm_cluster(provider, streams) as (cluster, service), http_session() as session:
        redis, [worker], server, jobs = (
            cluster.redis,
            cluster.workers,
            await cluster.add_server(),
            prompts(streams),
        )
        await Reader(_WARM_UP).connect(session, server.name)
        idle = _resident(worker), _redis_memory(redis), _resident(server)
        await service.submit_many(jobs)
        while (await service.store.counts())[Status.PENDING]:
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)  # for the handshakes
        received, began = redis.command("INFO", "stats")["total_net_input_bytes"], time.monotonic()
        in_worker, in_redis = await shares(worker, redis.process)
        received = redis.command("INFO", "stats")["total_net_input_bytes"] - received
        traffic = received / (time.monotonic() - began)
        following = [Reader(id) for id in list(jobs)[:readers]]
        reading = asyncio.gather(*(reader.connect(session, server.name) for reader in following))
        while not (reading.done() or all(reader.events for reader in following)):
            await asyncio.sleep(0.1)
        [in_server] = await shares(server)
        resident = _resident(worker) - idle[0], _resident(server) - idle[2]
        await reading
        await _check(service, provider, list(jobs))
        if any(reader.state.text != provider.answer(reader.id) for reader in following):
            raise SystemExit("a reader holds a wrong text")
        await asyncio.sleep(0.5)
        with_logs = _redis_memory(redis) - idle[1]
        redis.command("DEL", *redis.command("KEYS", "streamkit:log:*"))  # as they would expire
        return [
            ("Worker CPU, a stream", f"{in_worker / streams * 1e6:.0f} µs/s"),
            ("Redis CPU, a stream", f"{in_redis / streams * 1e6:.0f} µs/s"),
            ("Traffic into Redis, a stream", f"{traffic / streams / 1e3:.1f} kB/s"),
            ("Worker memory, a stream", f"{resident[0] / streams / 1e3:.0f} kB"),
            ("Redis memory, a stream as it ends", f"{with_logs / streams / 1e3:.1f} kB"),
            ("Redis memory, a finished stream", f"{(_redis_memory(redis) - idle[1]) / streams / 1e3:.1f} kB"),
            ("Server CPU, an SSE reader", f"{in_server / readers * 1e6:.0f} µs/s"),
            ("Server memory, an SSE reader", f"{resident[1] / readers / 1e3:.0f} kB"),
        ]


def _overhead(streams: int) -> list[tuple[str, str]]:
    """Of streams of one token: submitting, delivering, connecting and finishing."""
    with Server(tls=True, tokens=1) as provider:
        trust(provider)
        costs = zip(("Worker", "Redis"), asyncio.run(_time_worker(provider, streams)), strict=True)
    return [
        (f"{where} CPU, to start and end a stream", f"{cpu / streams * 1e3:.2f} ms") for where, cpu in costs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", choices=("tokens", "load"))
    args = parser.parse_args()
    if args.only != "load":
        _compare(*(50, 100, 1) if args.quick else (200, 200, 3))
    if args.only != "tokens":
        streams, readers, tokens = (100, 50, 400) if args.quick else (500, 100, 1000)
        with Server(tls=True, tokens=tokens, tokens_per_second=_PACE, reply=short_warm_up) as provider:
            trust(provider)
            print(f"{streams} streams of {tokens} tokens at {_PACE} a second, {readers} of them read.\n")
            rows = asyncio.run(_load(provider, streams, readers, tokens))
        table(["Cost", "Measured"], [*rows, *_overhead(2 * streams)])


if __name__ == "__main__":
    main()
