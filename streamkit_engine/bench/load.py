"""Put one level of load on an endpoint."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from time import perf_counter

import anyio

from ..queue import StreamQueue
from ..runtime.tasks import task_group
from .figures import Level, Load
from .readers import Readers
from .stopwatch import Stopwatch
from .workload import Request

_MOST_IN_ONE_TURN = 256


@dataclass(frozen=True)
class Schedule:
    """When requests start. It ends after `requests` or `duration`, whichever comes first."""

    load: Load
    requests: int | None = None
    duration: float | None = None
    poisson: Random | None = None
    """Draws the gaps between requests at a rate. Without it they are even."""

    def offsets(self) -> Iterator[float]:
        """For each request, the seconds from the level's start at which it is due."""
        rate, chance = self.load.rate, self.poisson
        offsets: Iterator[float] = itertools.repeat(0)
        if rate and chance:
            offsets = itertools.accumulate(map(chance.expovariate, itertools.repeat(rate)), initial=0)
        elif rate:
            offsets = (number / rate for number in itertools.count())
        in_time = itertools.takewhile(lambda offset: offset < (self.duration or math.inf), offsets)
        return itertools.islice(in_time, self.requests)


async def run_level(
    readers: Readers, schedule: Schedule, requests: Iterator[Request], watch: Stopwatch
) -> Level:
    """The requests that are running when the schedule ends are waited for, and counted."""
    queue = StreamQueue(schedule.load.concurrency, on_done=watch.on_end, on_error=watch.on_end)

    def send(due: float) -> None:
        request = next(requests)
        llm = readers.choose(request, watch)
        stream = queue.enqueue(llm.source(request.turns, **request.params))
        watch.follow(stream, request, due, batched=llm is readers.batched)

    async with task_group() as tasks:
        tasks.start_soon(watch.watch_own_lag)
        async with queue:
            await (_send_at_rate if schedule.load.rate else _keep_running)(schedule, send, watch)
        if schedule.duration and watch.sent != schedule.requests and not watch.stopped:
            await anyio.sleep(max(schedule.duration - watch.elapsed, 0))  # or the rates would exceed the load
        tasks.cancel_scope.cancel()
    return watch.level(queue.statistics())


async def _send_at_rate(schedule: Schedule, send: Callable[[float], None], watch: Stopwatch) -> None:
    """Requests are timed from when they were due: a late client must show, and not thin out the load."""
    for number, offset in enumerate(schedule.offsets(), 1):
        # A busy loop turns slowly, so all that are due leave in one turn.
        if offset > watch.elapsed or number % _MOST_IN_ONE_TURN == 0:
            await anyio.sleep(max(offset - watch.elapsed, 0))
        if watch.stopped:
            return
        send(watch.began + offset)


async def _keep_running(schedule: Schedule, send: Callable[[float], None], watch: Stopwatch) -> None:
    for _ in schedule.offsets():
        while watch.running == schedule.load.concurrency:
            await watch.one_ended.wait()
        if watch.stopped or (watch.sent and watch.elapsed >= (schedule.duration or math.inf)):
            return
        send(perf_counter())
