"""Thousands of TLS streams in one process: lag, memory and idle CPU. And the cost of very long replies."""

import argparse
import bisect
import functools
import itertools
import statistics
import time
from dataclasses import dataclass
from typing import Any

import anyio
import psutil

from streamkit_engine import Client, StreamQueue, StreamState, Text, Update
from streamkit_engine.testing import Fault, answers
from streamkit_engine.testing.options import Options
from streamkit_engine.testing.playback import Playback

from .measure import in_own_process, run_on, short_warm_up, table, time_client, trust
from .server import Server

TIMED_SHARE = 20  # one stream in so many has each of its tokens timed
OPENING_SECONDS = 60  # streams that have not begun by then are dropped, and the table says so
REPLY_SECONDS = 2 * OPENING_SECONDS


class _TimedTransport:
    def __init__(self, playback: Playback) -> None:
        self._transport, self._record = playback.connection.transport, playback.record
        self._times = playback.record.body["write_times"] = []

    def write(self, data: bytes) -> None:
        self._times += [time.monotonic()] * (self._record.tokens_sent - len(self._times))
        self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


@functools.cache
def _time_writes() -> None:
    start = Playback.start

    def timed_start(playback: Playback, headers: dict[str, str]) -> None:
        if (playback.record.prompt or "").startswith("timed"):
            playback._transport = _TimedTransport(playback)  # type: ignore[assignment]
        start(playback, headers)

    Playback.start = timed_start  # type: ignore[method-assign, assignment]


def reply_with_timed_writes(request: Any) -> str | None:
    """Runs in the simulator's process, which then notes in a request's record when each token left."""
    _time_writes()
    return short_warm_up(request)


@dataclass
class Held:
    """What a client saw while all its streams were open."""

    opening_seconds: float
    retries: int
    began: float
    ended: float
    core_share: float
    kilobytes: float
    texts: dict[str, str]
    flushes: dict[str, tuple[list[int], list[float]]]
    """For each timed stream: how many characters it had, and by when. Pairs would set off collections."""


async def _hold(url: str, streams: int, settle: float, seconds: float) -> Held:
    prompts = [f"{'other' if number % TIMED_SHARE else 'timed'} {number}" for number in range(streams)]
    flushes = {prompt: ([0], [0.0]) for prompt in prompts[::TIMED_SHARE]}

    def on_flush(updates: list[Update]) -> None:
        now = time.monotonic()
        for update in updates:
            if seen := flushes.get(update.id):
                gained = sum(len(chunk.delta) for chunk in update.chunks if type(chunk) is Text)
                seen[0].append(seen[0][-1] + gained)
                seen[1].append(now)

    async with (
        Client("openai:m", base_url=url, api_key="k", http2=None) as llm,
        StreamQueue(None, on_flush=on_flush) as queue,
    ):
        (await queue.enqueue(llm.source("warm-up")).wait()).result()
        memory, opened = psutil.Process().memory_info().rss, time.monotonic()
        held = [queue.enqueue(llm.source(prompt), id=prompt) for prompt in prompts]
        with anyio.move_on_after(OPENING_SECONDS):
            for stream in held:
                while stream.timings.first_chunk is None:
                    await anyio.sleep(0.1)
        opening_seconds = time.monotonic() - opened
        for stream in held:
            if stream.timings.first_chunk is None:
                stream.abort()
                flushes.pop(stream.id, None)
        held = [stream for stream in held if stream.timings.first_chunk is not None]
        await anyio.sleep(settle)
        began, cpu = time.monotonic(), time.process_time()
        await anyio.sleep(seconds)
        ended, cpu = time.monotonic(), time.process_time() - cpu
        kilobytes = (psutil.Process().memory_info().rss - memory) / len(held) / 1000
        await anyio.sleep(2)  # for the tokens still on their way
        if gone := [stream for stream in held if stream.status.finished]:
            raise SystemExit(f"{len(gone):,} streams ended early, the first with {gone[0].error!r}")
        retries, texts = sum(stream.attempts - 1 for stream in held), {each.id: each.text for each in held}
        queue.abort_all()
    return Held(opening_seconds, retries, began, ended, cpu / (ended - began), kilobytes, texts, flushes)


def hold(server: Server, streams: int, seconds: float, loop: str, settle: float = 1) -> Held:
    trust(server)
    held: Held = in_own_process(run_on, loop, _hold, server.url, streams, settle, seconds)
    if not all(text and server.answer(prompt).startswith(text) for prompt, text in held.texts.items()):
        raise SystemExit("a stream has a wrong text")
    return held


def _p50_p99(seconds: list[float]) -> str:
    percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
    return f"{percentiles[49] * 1e3:,.0f} / {percentiles[98] * 1e3:,.0f} ms"


def flowing(streams: int, pace: int, seconds: float, loop: str, http2: bool) -> list[str]:
    options: dict[str, Any] = {"tokens": pace * REPLY_SECONDS, "tokens_per_second": pace}
    with Server(tls=True, http2=http2, record=True, reply=reply_with_timed_writes, **options) as server:
        held = hold(server, streams, seconds, loop)
        records = {record.prompt: record for record in server.requests}
    lags, delays = [], []
    for prompt, (characters, times) in held.flushes.items():
        record = records[prompt]
        lengths = itertools.accumulate(map(len, answers.answer(Options(**options), prompt)))
        for number, (written, length) in enumerate(zip(record.body["write_times"], lengths, strict=False)):
            if held.began <= written < held.ended:
                flush = bisect.bisect_left(characters, length)
                # A token that never came counts with the two seconds that it was waited for.
                lags.append((times[flush] if flush < len(times) else held.ended + 2) - written)
                delays.append(written - (record.time + number / pace))
    rate = len(lags) / len(held.flushes) / (held.ended - held.began)
    return [f"{streams:,} at {pace}", f"{rate:.1f}", _p50_p99(lags), _p50_p99(delays), *_costs(held)]


def silent(streams: int, seconds: float, loop: str, http2: bool) -> list[str]:
    with Server(tls=True, http2=http2, tokens=5, faults=fall_silent) as server:
        # libcurl wakes once more for each connection, when its 10 s for connecting would have run out.
        held = hold(server, streams, seconds, loop, settle=11)
    return [f"{streams:,} silent", "0", "", "", *_costs(held)]


def fall_silent(request: Any) -> Fault | None:
    return None if request.prompt == "warm-up" else Fault("silent_stall", after=1)


def _costs(held: Held) -> list[str]:
    opening = f"{len(held.texts):,} in {held.opening_seconds:.1f} s, {held.retries:,} retries"
    return [f"{held.core_share:.1%}", f"{held.kilobytes:.0f} KB", opening]


def reword_twice(request: Any) -> str | None:
    """Each of these attempts is cut halfway, and each is taken back in part by the next."""
    return "different_retry" if request.prompt != "warm-up" and request.attempt % 3 else None


async def long_texts(url: str, prompts: list[str]) -> list[str]:
    """A million tokens are some 310 MB of events, which is over the default limit."""
    shown = {prompt: StreamState() for prompt in prompts}

    def on_flush(updates: list[Update]) -> None:
        for update in updates:
            shown[update.id].apply(update.chunks)

    async with (
        Client("openai:m", base_url=url, api_key="k", max_reply_bytes=2**30) as llm,
        StreamQueue(None, on_flush=on_flush) as queue,
    ):
        for prompt in prompts:
            queue.enqueue(llm.source(prompt), id=prompt)
    return [state.text for state in shown.values()]


def long_replies(lengths: list[int], loop: str) -> None:
    rows = []
    for tokens in lengths:
        streams, row = max(1, lengths[-1] // 10 // tokens), [f"{tokens:,}"]
        for faults, sent in ((), tokens), (reword_twice, 2 * tokens):
            with Server(tls=True, tokens=tokens, faults=faults, reply=short_warm_up) as server:
                row.append(f"{time_client(long_texts, server, streams, sent, loop).cpu_per_token:.2f} µs")
        rows.append(row)
    print("CPU per token received, unpaced. Target: flat.\n")
    table(["Tokens in a reply", "Without faults", "Cut twice and rewound"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["flowing", "many", "fast", "silent", "long"])
    parser.add_argument("--streams", type=int, help="in place of 10,000")
    parser.add_argument("--loop", choices=["asyncio", "uvloop", "trio"], default="asyncio")
    parser.add_argument("--no-http2", action="store_true", help="the server offers only HTTP/1.1")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    streams, seconds = args.streams or (300 if args.quick else 10_000), 2 if args.quick else args.seconds
    setup = seconds, args.loop, not args.no_http2
    rows = []
    if "flowing" in args.parts:
        rows.append(flowing(streams, 5, *setup))
    if "many" in args.parts:
        rows.append(flowing(2 * streams, 2, *setup))
    if "fast" in args.parts:
        rows.append(flowing(streams // 2, 10, *setup))
    if "silent" in args.parts:
        rows.append(silent(streams, *setup))
    if rows:
        print("Targets: p99 lag under 100 ms; at 10,000, at most 50 KB a stream and all open within 5 s.")
        print("A simulator that is behind its pace sends fewer tokens than asked: an easier load.\n")
        lag, delay = "Write to on_flush, p50 / p99", "Simulator behind, p50 / p99"
        table(["Streams, tokens/s", "Tokens/s sent", lag, delay, "Core", "RSS a stream", "Opened"], rows)
    if "long" in args.parts:
        long_replies([10**power for power in range(3, 6 if args.quick else 7)], args.loop)


if __name__ == "__main__":
    from benchmarks import scale  # under this name, the other processes can find its functions

    scale.main()
