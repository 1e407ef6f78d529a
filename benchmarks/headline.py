"""Client CPU per token and per request, side by side, over TLS."""

import argparse
import asyncio
import importlib.util
import json
import statistics
import time
from pathlib import Path

from streamkit_engine import Client, open_stream

from . import clients, short
from .measure import Timing, short_warm_up, table, time_client, trust
from .server import Server

# Streams, tokens a reply, tokens a second.
LOADS = {"200": (200, 500, 50), "1000": (1000, 500, 50), "unpaced": (50, 4000, None)}
CLIENTS = ["streamkit", "aiohttp", "openai"]
FRAMEWORKS = ["litellm", "pydantic_ai"]


def compare(load: str, names: list[str], repeats: int, scale: float) -> dict[str, Timing]:
    streams, tokens, pace = LOADS[load]
    tokens = int(tokens * scale)
    runs: dict[str, list[Timing]] = {name: [] for name in names}
    with Server(tls=True, tokens=tokens, tokens_per_second=pace, reply=short_warm_up) as server:
        for repeat in range(repeats):  # in turns, so that a drift in the machine's speed hits all alike
            for name in names:
                if repeat == 0 or name not in FRAMEWORKS:
                    runs[name].append(time_client(getattr(clients, name), server, streams, tokens))
    medians = {name: Timing.median(timings) for name, timings in runs.items()}
    ours = medians["streamkit"].cpu_per_token
    print(f"{streams:,} streams of {tokens:,} tokens, {f'{pace} tokens/s' if pace else 'unpaced'}\n")
    table(
        ["Client", "CPU per token", "Times ours", "Finished in"],
        (
            [
                name,
                f"{each.cpu_per_token:.1f} µs",
                f"{each.cpu_per_token / ours:.1f}",
                f"{each.seconds:.2f} s",
            ]
            for name, each in medians.items()
        ),
    )
    return medians


async def first_token(url: str, repeats: int) -> None:
    waits: dict[str, list[float]] = {"streamkit": [], "aiohttp": []}
    arrivals: list[float] = []

    def arrived(_: object) -> None:
        arrivals.append(time.perf_counter())

    def on_flush(updates: list) -> None:
        if updates[0].chunks:
            arrived(None)

    async with Client("openai:m", base_url=url, api_key="k") as llm, clients.aiohttp_session() as session:

        async def ours() -> None:
            async with open_stream(llm.source("hi"), on_flush=on_flush) as stream:
                await stream.wait()

        for _ in range(repeats):
            for name, ask in (
                ("streamkit", ours),
                ("aiohttp", lambda: clients.aiohttp_read(session, url, "hi", arrived)),
            ):
                arrivals.clear()
                began = time.perf_counter()
                await ask()
                waits[name].append(arrivals[0] - began)
    print("A lone stream's first token, which the server sends after 100 ms\n")
    table(
        ["Client", "Median"],
        ([name, f"{statistics.median(each) * 1e3:.2f} ms"] for name, each in waits.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", default=[*LOADS, *short.LOADS, "first-token"])
    parser.add_argument("--clients", nargs="+", default=CLIENTS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--save", type=Path, help="write the medians here as JSON, for the chart")
    args = parser.parse_args()
    results = {}
    for load in args.loads:
        if load == "first-token":
            with Server(tls=True, tokens=3, tokens_per_second=50, first_token_delay=0.1) as server:
                trust(server)
                asyncio.run(first_token(server.url, 3 if args.quick else 30))
            continue
        if load in short.LOADS:
            short.compare(load, 1 if args.quick else args.repeats, 0.1 if args.quick else 1)
            continue
        names = list(args.clients)
        if load == "200" and args.clients is CLIENTS and not args.quick:
            names += [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
        medians = compare(load, names, 1 if args.quick else args.repeats, 0.1 if args.quick else 1)
        results[load] = {name: timing.cpu_per_token for name, timing in medians.items()}
    if args.save:
        args.save.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
