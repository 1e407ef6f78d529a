"""What a token costs in our proxy, in the Rust gateway `smg` and in LiteLLM's proxy, and how late it comes.

The callers are bare sockets, which note when each read came and parse nothing until the end. Every text is
checked. A gateway's CPU is all of its process's, connecting included. benchmarks/gateways.py says how to
install the rivals.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import httptools
import uvloop

from streamkit_engine import StreamState
from streamkit_engine.adapters.formats import FORMATS

from . import gateways
from .gateways import Gateway
from .measure import table
from .server import Server

RAMP = 1.0  # seconds in which each thousand streams start
LONE_REQUESTS = 200
PATHS = {
    "openai": "/v1/chat/completions",
    "openai-responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/m:streamGenerateContent?alt=sse",
}


class Load(NamedTuple):
    streams: int
    rate: float
    tokens: int
    format: str = "openai"

    def __str__(self) -> str:
        return f"{self.streams:,} at {self.rate:g} tokens/s" + f", {self.format}" * (self.format != "openai")


class Caller(asyncio.Protocol):
    def __init__(self) -> None:
        self.ended = asyncio.get_running_loop().create_future()
        self.reads: list[tuple[float, bytes]] = []
        self.transport: Any = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def ask(self, format: str, prompt: str) -> None:
        turns = [
            {"role": "user", **({"parts": [{"text": prompt}]} if format == "gemini" else {"content": prompt})}
        ]
        limit = {"max_tokens": 10_000} if format == "anthropic" else {}
        body = json.dumps({"model": "m", "stream": True, FORMATS[format].turns_field: turns, **limit})
        head = f"host: 127.0.0.1\r\nauthorization: Bearer {gateways.KEY}\r\ncontent-type: application/json"
        self.ended, self.reads = asyncio.get_running_loop().create_future(), []
        self.asked_at = time.perf_counter()
        self.transport.write(
            f"POST {PATHS[format]} HTTP/1.1\r\n{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )

    def data_received(self, data: bytes) -> None:
        self.reads.append((time.perf_counter(), data))
        if data.endswith(b"0\r\n\r\n"):
            self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(None)

    def tokens(self, format: str) -> tuple[str | None, list[float]]:
        """The text, if it is whole, and when each of its tokens came."""
        decoder, state, times = FORMATS[format].decoder(), StreamState(), list[float]()
        self.on_body = lambda data: state.apply(decoder.feed(data))
        parser = httptools.HttpResponseParser(self)
        for moment, data in self.reads:
            parser.feed_data(data)
            times += [moment] * (state.text_deltas - len(times))
        state.apply(decoder.finish())
        return state.text if state.done else None, times


async def connect(port: int) -> Caller:
    return (await asyncio.get_running_loop().create_connection(Caller, "127.0.0.1", port))[1]


async def crowd(port: int, load: Load) -> list[Caller]:
    async def one(number: int) -> Caller:
        await asyncio.sleep(RAMP * number / 1000)
        caller = await connect(port)
        caller.ask(load.format, f"prompt {number}")
        await caller.ended
        caller.transport.close()
        return caller

    return await asyncio.gather(*map(one, range(load.streams)))


class Figures(NamedTuple):
    cpu: float
    """Microseconds a token."""
    lag: float
    """Milliseconds behind the provider's pace, counted from a stream's most punctual token: the p99."""
    megabytes: float


def measure(server: Server, gateway: Gateway | None, load: Load) -> Figures:
    before = gateway.cpu_time() if gateway else 0
    callers = uvloop.run(crowd(gateway.port if gateway else _port(server), load))
    cpu = gateway.cpu_time() - before if gateway else 0
    lags = []
    for number, caller in enumerate(callers):
        text, times = caller.tokens(load.format)
        if text != server.answer(f"prompt {number}"):
            raise SystemExit(f"a wrong text at {load}: {b''.join(data for _, data in caller.reads)[-300:]!r}")
        offsets = [moment - n / load.rate for n, moment in enumerate(times)]
        punctual = min(offsets)
        lags += [offset - punctual for offset in offsets]
    lag = statistics.quantiles(lags, n=100)[-1] * 1000
    return Figures(cpu / (load.streams * load.tokens) * 1e6, lag, gateway.megabytes() if gateway else 0)


async def first_token(port: int) -> float:
    """The median, in milliseconds, for one request at a time on a kept connection."""
    caller, waits = await connect(port), []
    for _ in range(LONE_REQUESTS):
        caller.ask("openai", "Hello")
        await caller.ended
        waits.append(caller.tokens("openai")[1][0] - caller.asked_at)
    caller.transport.close()
    return statistics.median(waits) * 1000


def _port(server: Server) -> int:
    return int(server.url.rpartition(":")[2])


Start = Callable[[str], AbstractContextManager[Gateway]]


def ours(url: str) -> AbstractContextManager[Gateway]:
    return gateways.streamkit("--to", f"openai@{url}")


def compare(load: Load, starts: dict[str, Start], rounds: int) -> list[list[str]]:
    with Server(tokens=load.tokens, tokens_per_second=load.rate) as server, ExitStack() as stack:
        running: dict[str, Gateway | None] = {"no gateway": None}
        running |= {name: stack.enter_context(start(server.url)) for name, start in starts.items()}
        runs = [{name: measure(server, each, load) for name, each in running.items()} for _ in range(rounds)]
    medians = {
        name: Figures(*map(statistics.median, zip(*(run[name] for run in runs), strict=True)))
        for name in running
    }
    return [
        [
            str(load),
            name,
            f"{each.cpu:.1f} µs" if each.cpu else "",
            f"{each.cpu / medians['streamkit'].cpu:.2f}" if each.cpu else "",
            f"{each.lag:.0f} ms",
            f"{each.megabytes:.0f} MB" if each.cpu else "",
        ]
        for name, each in medians.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    alone: dict[str, Start] = {"streamkit": ours}
    fast = alone | ({"smg": gateways.smg} if gateways.is_installed("smg") else {})
    everyone = fast | ({"litellm": gateways.litellm} if gateways.is_installed("litellm") else {})
    cases = [(Load(200, 50, 100), fast)]
    if not args.quick:
        cases = [
            (Load(40, 50, 400), everyone),  # about all that LiteLLM's proxy can keep up with
            (Load(200, 50, 400), everyone),
            (Load(1000, 40, 300), fast),
            (Load(1000, 20, 200), fast),
            (Load(5000, 5, 75), fast),
            *((Load(200, 50, 400, format), alone) for format in PATHS if format != "openai"),
        ]
    rows = (row for load, starts in cases for row in compare(load, starts, 1 if args.quick else 3))
    table(["Streams", "Gateway", "CPU a token", "Times ours", "p99 lag", "Memory"], rows)

    with Server(tokens=3, first_token_delay=0.005) as server:
        direct = uvloop.run(first_token(_port(server)))
        added = []
        for name, start in (fast if args.quick else everyone).items():
            with start(server.url) as gateway:
                added.append([name, f"{uvloop.run(first_token(gateway.port)) - direct:.2f} ms"])
    table(["Gateway", "A lone first token comes later by"], added)
    print(", ".join(gateways.version(name) for name in everyone if name != "streamkit"))


if __name__ == "__main__":
    main()
