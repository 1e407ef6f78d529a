"""Put one level of load on an endpoint."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from time import perf_counter

import anyio

from ..providers import Client
from ..queue import StreamQueue
from .figures import Level, Load
from .stopwatch import Stopwatch
from .workload import Request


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


async def run_level(llm: Client, schedule: Schedule, requests: Iterator[Request], watch: Stopwatch) -> Level:
    """The requests that are running when the schedule ends are waited for, and counted."""
    load, ends = schedule.load, watch.began + (schedule.duration or math.inf)
    queue = StreamQueue(
        load.concurrency, max_pending=0, on_chunk=watch.on_chunk, on_done=watch.on_end, on_error=watch.on_end
    )
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch.watch_own_lag)
        async with queue:
            with anyio.CancelScope() as sending:
                for offset in schedule.offsets():
                    # Timed by the schedule: a late client must show in the figures, not thin out the load.
                    due = watch.began + offset if load.rate else None
                    if due:
                        await anyio.sleep(max(due - perf_counter(), 0))
                    if watch.stopped:
                        break
                    request = next(requests)
                    stream = await queue.submit(llm.source(request.turns, **request.params))
                    watch.follow(stream, request, due or perf_counter())
                    if load.concurrency and watch.sent == 1:  # so that even the shortest level has a request
                        sending.deadline = anyio.current_time() + ends - perf_counter()
        if schedule.duration and watch.sent != schedule.requests and not watch.stopped:
            await anyio.sleep(max(ends - perf_counter(), 0))  # or the rates would exceed the load
        tasks.cancel_scope.cancel()
    return watch.level(queue.statistics())
