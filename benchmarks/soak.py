"""Fifteen minutes of faults, aborts and restarts in one queue: memory, descriptors and tasks stay flat.

With `--proxy`, the streams go through `streamkit proxy`, and it is that process which is watched.
"""

import argparse
import gc
import itertools
import random
import statistics
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import psutil

from streamkit_engine import Client, Status, Stream, StreamError, StreamQueue, StreamState, Timeouts, Update
from streamkit_engine.testing.faults import RETRYABLE

from . import gateways
from .measure import run_on, table, trust
from .server import Server

STREAMS = 60
SAMPLES = 200  # few, as they take up blocks themselves
WARM_UP_SECONDS = 420  # until about then, the queue's bounded windows of 4,096 timings are filling
LOAD: dict[str, Any] = {
    "tls": True,
    "tokens": 70,
    "tokens_per_second": 20,
    "fault_rate": 0.3,
    "max_faults_in_a_row": 3,
}
FAULTS = (*RETRYABLE, "stall", "silent_stall", "html_body", "linger", "gzip", "not_streamed", "redirect", 400)
RESTARTING = ("openai", "openai-responses", "gemini")
CONTINUING = ("anthropic", "llamacpp")
WHOLE = ("openai", "anthropic")
ACTIONS = ("wait", "wait", "wait", "read", "read", "break", "abort", "restart")


class Sample(NamedTuple):
    megabytes: float
    python_blocks: int
    descriptors: int
    tasks: int

    @classmethod
    def take(cls, proxies: Sequence[gateways.Gateway] = ()) -> "Sample":
        if proxies:  # from outside there are no blocks to count, and each request under way is a task
            memory = sum(each.megabytes() for each in proxies)
            return cls(
                memory, 0, sum(each.process.num_fds() for each in proxies), sum(map(_running, proxies))
            )
        gc.collect()  # cycles awaiting collection swing the count of blocks by more than a leak would
        process = psutil.Process()
        memory, tasks = process.memory_info().rss / 1e6, len(anyio.get_running_tasks())
        return cls(memory, sys.getallocatedblocks(), process.num_fds(), tasks)

    @classmethod
    def typical(cls, samples: list["Sample"]) -> "Sample":
        return cls(*map(statistics.median_low, zip(*samples, strict=True)))


def _running(proxy: gateways.Gateway) -> int:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{proxy.url}/metrics") as reply:
        return next(int(line.split()[1]) for line in reply if line.startswith(b"streamkit_proxy_running "))


# A leak of one object a stream would exceed the second. The last two swing with the faults of the moment.
ALLOWED_GROWTH = Sample(megabytes=2, python_blocks=5000, descriptors=STREAMS // 4, tasks=STREAMS // 4)


class Users:
    """Each asks one question after another, and treats every stream in a way chosen by chance."""

    def __init__(self, models: list[tuple[Client, Server]]) -> None:
        self.outcomes: Counter[str] = Counter()
        self._models = models
        self._flushed: dict[str, StreamState] = {}
        self._numbers = itertools.count()
        self._chance = random.Random(0)

    def on_flush(self, updates: list[Update]) -> None:
        for update in updates:
            if state := self._flushed.get(update.id):
                state.apply(update.chunks)

    async def ask_until(self, queue: StreamQueue, end: float) -> None:
        while anyio.current_time() < end:
            prompt = f"prompt {next(self._numbers)}"
            llm, server = self._chance.choice(self._models)
            self._flushed[prompt] = flushed = StreamState()
            stream = queue.enqueue(llm.source(prompt), id=prompt)
            views = [flushed, stream.state, *await self._treat(stream)]
            await stream.wait()
            await anyio.sleep(0.2)  # for the last flush
            while stream.status is Status.DONE and flushed.done is None:
                await anyio.sleep(0.1)
            del self._flushed[prompt]
            self.outcomes[_outcome(stream, {view.text for view in views}, server.answer(prompt))] += 1

    async def _treat(self, stream: Stream) -> list[StreamState]:
        """Returns what a reader that went to the end holds."""
        action = self._chance.choice(ACTIONS)
        if action in ("read", "break"):
            read = StreamState()
            with suppress(StreamError):
                async for chunk in stream:
                    if action == "break":
                        return []
                    read.apply([chunk])
            return [read]
        if action != "wait":
            await anyio.sleep(self._chance.uniform(0, 3))
            getattr(stream, action)()
        return []


def _outcome(stream: Stream, texts: set[str], answer: str) -> str:
    if stream.status is Status.DONE:
        return "right" if texts == {answer} else "WRONG"
    if stream.status is Status.ABORTED:
        return "aborted"
    return (
        "refused with a 400" if getattr(stream.error, "status", None) == 400 else f"FAILED: {stream.error!r}"
    )


async def soak(
    restarting: Server, continuing: Server, proxies: list[gateways.Gateway], warm_up: float, seconds: float
) -> bool:
    await anyio.sleep(0)
    cpu_time = (lambda: sum(each.cpu_time() for each in proxies)) if proxies else time.process_time
    before, cpu, samples = Sample.take(proxies), cpu_time(), []
    async with AsyncExitStack() as stack:
        models = []
        for preset in (*RESTARTING, *CONTINUING):
            server = restarting if preset in RESTARTING else continuing
            url, timeouts = server.url, Timeouts(idle=3, first_chunk=5)
            if proxies:  # these find the stalls, and pass on what they cannot heal for the client to retry
                url, timeouts = proxies[server is continuing].url + "/whole" * (preset in WHOLE), Timeouts()
            llm = Client(
                f"{preset}:m", base_url=url + "/v1" * (preset != "gemini"), api_key="k", timeouts=timeouts
            )
            models.append((await stack.enter_async_context(llm), server))
        users = Users(models)
        queue = await stack.enter_async_context(StreamQueue(STREAMS - 10, on_flush=users.on_flush))
        end = anyio.current_time() + warm_up + seconds
        async with anyio.create_task_group() as tasks:
            for _ in range(STREAMS):
                tasks.start_soon(users.ask_until, queue, end)
            await anyio.sleep(warm_up)
            while anyio.current_time() < end:
                samples.append(Sample.take(proxies))
                await anyio.sleep(seconds / SAMPLES)
        retries = sum(queue.statistics().retries.values())
    seconds += warm_up
    share = (cpu_time() - cpu) / seconds
    print(
        f"{users.outcomes.total():,} streams and {retries:,} retries in {seconds:g} s: {share:.0%} of a core"
    )
    print(", ".join(f"{count:,} {outcome}" for outcome, count in users.outcomes.most_common()), end="\n\n")
    await anyio.sleep(1 if proxies else 0)  # for them to notice who has left
    flat = report(
        before, samples, Sample.take(proxies), settled=warm_up > 0, kept=2 * STREAMS * bool(proxies)
    )
    return flat and not any(outcome.startswith(("WRONG", "FAILED")) for outcome in users.outcomes)


def report(before: Sample, samples: list[Sample], after: Sample, *, settled: bool, kept: int) -> bool:
    """`kept` is how many idle connections may stay open."""
    size = len(samples) // 5
    fifths = [Sample.typical(samples[at : at + size]) for at in range(0, 5 * size, size)]
    rows = {"Before": before, **{f"Fifth {n}": each for n, each in enumerate(fifths, 1)}, "After": after}
    table(
        ["When", "RSS", "Python blocks", "Descriptors", "Tasks"],
        (
            [
                name,
                f"{each.megabytes:.1f} MB",
                f"{each.python_blocks:,}" if each.python_blocks else "",
                *each[2:],
            ]
            for name, each in rows.items()
        ),
    )
    verdicts = []
    for name, early, late, allowed in zip(Sample._fields, fifths[0], fifths[4], ALLOWED_GROWTH, strict=True):
        if name == "python_blocks" and not late:
            continue  # they were not counted
        verdicts.append(late - early <= allowed)
        verdict = "flat" if verdicts[-1] else "GROWING"
        print(f"{name}: {verdict} ({round(late - early, 1):+,} from fifth 1 to 5; {allowed:,} allowed)")
    released = after.descriptors <= before.descriptors + kept and after.tasks == before.tasks
    print("All descriptors and tasks were released." if released else "Descriptors or tasks were LEFT OVER.")
    return released and (all(verdicts) or not settled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="after a warm-up of seven")
    parser.add_argument("--loop", choices=["asyncio", "uvloop", "trio"], default="asyncio")
    parser.add_argument("--quick", action="store_true", help="15 seconds: too short for memory to settle")
    parser.add_argument("--proxy", action="store_true", help="soak `streamkit proxy`")
    args = parser.parse_args()
    # A client that continues rightly keeps a reworded attempt, so only the others meet those faults.
    with (
        Server(**LOAD, fault_kinds=(*FAULTS, "different_retry", "shorter_retry")) as restarting,
        Server(**LOAD, fault_kinds=FAULTS) as continuing,
        ExitStack() as stack,
    ):
        assert restarting.ca_file and continuing.ca_file
        with open(restarting.ca_file, "a") as authorities:
            authorities.write(Path(continuing.ca_file).read_text())
        trust(restarting)
        seconds = (0, 15) if args.quick else (WARM_UP_SECONDS, args.minutes * 60)
        limits = "--idle-timeout", "3", "--first-chunk-timeout", "5"
        targets = [f"openai@{restarting.url}", f"llamacpp@{continuing.url}"] if args.proxy else []
        proxies = [stack.enter_context(gateways.streamkit("--to", each, *limits)) for each in targets]
        if not run_on(args.loop, soak, restarting, continuing, proxies, *seconds):
            raise SystemExit(1)


if __name__ == "__main__":
    main()
