"""Run a client in a fresh process, check its texts, and time it."""

import asyncio
import multiprocessing
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio

from .server import Server

T = TypeVar("T")
ClientFunction = Callable[[str, list[str]], Awaitable[list[str]]]


@dataclass(frozen=True)
class Timing:
    cpu_per_token: float
    """Microseconds."""
    seconds: float

    @classmethod
    def median(cls, timings: Sequence["Timing"]) -> "Timing":
        return cls(
            *(statistics.median(getattr(each, name) for each in timings) for name in cls.__annotations__)
        )


def in_own_process(function: Callable[..., T], *args: Any) -> T:
    """So that no client runs with another's modules and garbage in memory."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def run_on(loop: str, function: Callable[..., Awaitable[T]], *args: Any) -> T:
    if loop == "uvloop":
        return anyio.run(function, *args, backend_options={"use_uvloop": True})
    return anyio.run(function, *args, backend="trio") if loop == "trio" else asyncio.run(function(*args))  # type: ignore[arg-type]


def trust(server: Server) -> None:
    if server.ca_file:
        os.environ["SSL_CERT_FILE"] = server.ca_file


def _timed(client: ClientFunction, url: str, prompts: list[str], loop: str) -> tuple[float, float, list[str]]:
    async def run() -> tuple[float, float, list[str]]:
        await client(url, ["warm-up"])  # imports and first-use caches are not the cost of a token
        cpu, wall = time.process_time(), time.perf_counter()
        texts = await client(url, prompts)
        return time.process_time() - cpu, time.perf_counter() - wall, texts

    return run_on(loop, run)


def short_warm_up(request: Any) -> str | None:
    return "Ready." if request.prompt == "warm-up" else None


def time_client(
    client: ClientFunction,
    server: Server,
    streams: int,
    tokens: int,
    loop: str = "asyncio",
    padding: str = "",
) -> Timing:
    """All of the process's CPU counts: connecting and handshakes too."""
    trust(server)
    prompts = [f"prompt {number}{padding}" for number in range(streams)]
    cpu, seconds, texts = in_own_process(_timed, client, server.url, prompts, loop)
    if texts != [server.answer(prompt) for prompt in prompts]:
        raise SystemExit(f"{client} gave a wrong text")
    return Timing(cpu / (streams * tokens) * 1e6, seconds)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
