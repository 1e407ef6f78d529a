"""Put one level of load on an endpoint, and time every token as it arrives."""

from array import array
from collections import Counter
from collections.abc import Iterator
from time import perf_counter, thread_time
from typing import Any

import anyio
import msgspec

from ..adapters.failures import cause_of
from ..chunks import Chunk, Reasoning, Text, ToolCallDelta
from ..providers import Client
from ..queue import Percentiles, Stream, StreamQueue

Prompt = tuple[str | list[dict[str, Any]], dict[str, Any]]

_HEARTBEAT = 0.02
_BUSY = 0.85
_LATE = 0.005


class Load(msgspec.Struct, frozen=True):
    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.rate:g} requests/s" if self.rate else f"{self.concurrency} at once"

    @property
    def usual_requests(self) -> int:
        return max(round(10 * self.rate) if self.rate else 5 * (self.concurrency or 1), 10)


class Level(msgspec.Struct, frozen=True):
    """Times are in seconds, from when a request was first sent or, at a rate, was due."""

    load: Load
    done: int
    seconds: float
    time_to_first_token: Percentiles | None
    time_between_tokens: Percentiles | None
    latency: Percentiles | None
    tokens_per_second: float
    requests_per_second: float
    errors: dict[str, int]
    retries: dict[str, int]
    first_error: str | None
    stopped: bool
    """An error that every request would meet ended the level early."""
    client_cpu: float
    """The share of a core that this process's event loop used."""
    client_lag: float
    """How late its timers fired, at the 90th percentile."""
    client_is_bottleneck: bool


class _Stopwatch:
    def __init__(self, load: Load) -> None:
        self._load = load
        self.first_tokens, self.gaps, self.latencies = array("d"), array("d"), array("d")
        self.lags = array("d")
        self.tokens = 0
        self.errors: Counter[str] = Counter()
        self.first_error: BaseException | None = None
        self.stopped = False
        self.due: dict[Stream, float] = {}
        self._last_token: dict[Stream, float] = {}

    def on_chunk(self, stream: Stream, chunk: Chunk) -> None:
        if isinstance(chunk, (Text, Reasoning, ToolCallDelta)):
            now = perf_counter()
            if (last := self._last_token.get(stream)) is None:
                if self._load.concurrency and stream.timings.started is not None:
                    self.due[stream] = now - (anyio.current_time() - stream.timings.started)
                self.first_tokens.append(now - self.due[stream])
            else:
                self.gaps.append(now - last)
            self._last_token[stream] = now

    def on_end(self, stream: Stream) -> None:
        due = self.due.pop(stream)
        self._last_token.pop(stream, None)
        if error := stream.error:
            self.errors[cause_of(error)] += 1
            self.first_error = self.first_error or error
            self.stopped |= getattr(error, "fatal", False)
        else:
            self.latencies.append(perf_counter() - due)
            self.tokens += (
                stream.usage.output_tokens + stream.usage.saved_tokens or stream.state.generated_tokens
            )

    async def watch_own_lag(self) -> None:
        while True:
            due = perf_counter() + _HEARTBEAT
            await anyio.sleep(_HEARTBEAT)
            self.lags.append(max(perf_counter() - due, 0))


async def run_level(llm: Client, load: Load, requests: int, prompts: Iterator[Prompt]) -> Level:
    watch = _Stopwatch(load)
    queue = StreamQueue(
        load.concurrency, max_pending=0, on_chunk=watch.on_chunk, on_done=watch.on_end, on_error=watch.on_end
    )
    began, cpu = perf_counter(), thread_time()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch.watch_own_lag)
        async with queue:
            for index in range(requests):
                # Timed by the schedule: a late client must show in the figures, not thin out the load.
                due = began + index / load.rate if load.rate else None
                if due:
                    await anyio.sleep(max(due - perf_counter(), 0))
                if watch.stopped:
                    break
                turns, params = next(prompts)
                stream = await queue.submit(llm.source(turns, **params))
                watch.due[stream] = due or perf_counter()
        tasks.cancel_scope.cancel()
    seconds = perf_counter() - began
    busy, lag = (thread_time() - cpu) / seconds, Percentiles.of(watch.lags or [0])
    assert lag
    return Level(
        load,
        len(watch.latencies),
        seconds,
        Percentiles.of(watch.first_tokens),
        Percentiles.of(watch.gaps),
        Percentiles.of(watch.latencies),
        watch.tokens / seconds,
        len(watch.latencies) / seconds,
        dict(watch.errors),
        queue.statistics().retries,
        str(watch.first_error) if watch.first_error else None,
        watch.stopped,
        busy,
        lag.p90,
        client_is_bottleneck=busy > _BUSY or lag.p90 > _LATE,
    )
