"""Three workers under a SIGTERM, kills, a freeze and a Redis restart, with readers who come and go.

Every answer must be right, and every reader must hold exactly that text. A takeover is timed from the
signal until a stream's first new text or call is in the journal. A tenth of the streams make payments of
two seconds, one after another: none may be made twice, and a SIGTERM may lose the result of none.
"""

import argparse
import asyncio
import contextlib
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
from msgspec.structs import replace

from streamkit_engine import Status, StreamState, Text, ToolCallStart, ToolProgress
from streamkit_engine.workers import RedisService

from . import payments
from .cluster import Cluster, Process, Reader, http_session, prompts
from .measure import table
from .redis_server import RedisServer
from .server import Server

_PROGRESS = {Text, ToolCallStart, ToolProgress}
_PAYING = "SIGTERM, during a payment"
_TARGETS = {
    "SIGTERM": 1,
    _PAYING: 1 + payments.SECONDS,
    "kill -9": 8,
    "freeze": 8,
    "kill -9 of the successor": 8,
}


@dataclass
class Outcome:
    takeovers: dict[str, list[float]] = field(default_factory=dict)
    """For each blow, the seconds that each of its streams took to go on."""
    running_at_restart: int = 0
    connections: int = 0
    payments: str = ""
    faults: list[str] = field(default_factory=list)


class Chaos:
    def __init__(self, cluster: Cluster, service: RedisService, options: list[str]) -> None:
        self.outcome = Outcome()
        self._cluster, self._service, self._options = cluster, service, options
        self._struck: set[int] = set()

    async def run(
        self, streams: int, answer: Callable[[str], str], servers: int = 2, ledger: Path | None = None
    ) -> Outcome:
        """With a `ledger`, a tenth of the streams pay."""
        cluster, service = self._cluster, self._service
        payers = prompts(streams // 10 if ledger else 0, payments.PAYER)
        jobs = prompts(streams - len(payers))
        jobs |= {id: replace(job, tool_data={"ledger": str(ledger)}) for id, job in payers.items()}
        jobs = dict(
            random.Random(0).sample(list(jobs.items()), streams)
        )  # or one worker would get all payers
        states = {}
        starting = [cluster.add_server() for _ in range(servers)]
        started = await asyncio.gather(*starting, *(cluster.add_worker(*self._options) for _ in range(3)))
        urls, readers = [server.name for server in started[:servers]], [Reader(id) for id in jobs]
        await service.submit_many(jobs)
        async with http_session() as session, asyncio.TaskGroup() as group:
            for reader in readers:
                group.create_task(_read_fitfully(reader, session, urls))
            await self._strike()
            async for id, record in service.as_finished(jobs):
                states[id] = state = StreamState(record.entry.chunks if record else ())
                if not state.done or state.text != answer(id):
                    self.outcome.faults.append(f"{id} is wrong: {state.error or state.text!r}")
        faults = self.outcome.faults
        faults += [f"the reader of {r.id} is wrong" for r in readers if r.state.text != answer(r.id)]
        faults += ["a worker ended by itself" for worker in cluster.workers if worker.poll() is not None]
        faults += cluster.tracebacks()
        if ledger:
            wrong, self.outcome.payments = payments.audit(ledger, states, self._struck)
            faults += wrong
        self.outcome.connections = sum(reader.connections for reader in readers)
        return self.outcome

    async def _strike(self) -> None:
        cluster = self._cluster
        while (await self._service.store.counts())[Status.PENDING]:
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
        await self._end("SIGTERM", signal.SIGTERM, self._holder())
        await self._end("kill -9", signal.SIGKILL, self._holder())

        frozen = self._holder()
        lost = set(await self._hit("freeze", signal.SIGSTOP, frozen))
        frozen.send_signal(signal.SIGCONT)
        await asyncio.sleep(1)  # it finds its streams gone, and ends their tasks
        await self._end("kill -9 of the successor", signal.SIGKILL, self._holder(lost))

        cluster.redis.command("SAVE")
        await asyncio.sleep(0.5)  # which Redis will have forgotten
        counts = await self._service.store.counts()
        self.outcome.running_at_restart = sum(n for status, n in counts.items() if not status.finished)
        cluster.redis.kill()
        await asyncio.sleep(1)
        await asyncio.to_thread(cluster.redis.start)

    def _holder(self, among: set[str] | None = None) -> Process:
        """The worker that runs most streams."""
        streams_of = self._cluster.streams_of
        return max(self._cluster.workers, key=lambda w: sum(not among or id in among for id in streams_of(w)))

    async def _end(self, blow: str, number: int, worker: Process) -> None:
        await self._hit(blow, number, worker)
        if (code := await asyncio.to_thread(worker.wait)) and number == signal.SIGTERM:
            self.outcome.faults.append(f"a worker exited with {code} on SIGTERM")
        self._cluster.workers.remove(worker)
        await self._cluster.add_worker(*self._options)

    async def _hit(self, blow: str, number: int, worker: Process) -> list[str]:
        async def goes_on(id: str, cursor: int) -> float | None:
            released = False
            async for batch in self._service.follow(id, cursor):
                for _, entry in batch:
                    if released and (entry.status.finished or _PROGRESS & {*map(type, entry.chunks)}):
                        return time.monotonic() - began
                    released |= entry.status is Status.PENDING
            return None

        ids = self._cluster.streams_of(worker)
        records = await self._service.store.get_many(ids)
        began = time.monotonic()
        worker.send_signal(number)
        if number != signal.SIGTERM:
            self._struck.add(worker.pid)
        cursors = {each.entry.id: each.cursor for each in records if each}
        times = await asyncio.gather(*(goes_on(id, cursor) for id, cursor in cursors.items()))
        self.outcome.takeovers[blow] = []
        for id, seconds in zip(cursors, times, strict=True):
            was_paying = number == signal.SIGTERM and id.startswith(payments.PAYER)
            if seconds is not None:
                self.outcome.takeovers.setdefault(_PAYING if was_paying else blow, []).append(seconds)
        return ids


async def _read_fitfully(reader: Reader, session: Any, urls: list[str]) -> None:
    chance = random.Random(reader.id)
    while not reader.ended:
        await asyncio.sleep(chance.uniform(0, 1))
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(chance.expovariate(1 / 15)):
                await reader.connect(session, chance.choice(urls))


async def _run(streams: int) -> Outcome:
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder)) as redis,
        Server(
            tokens=240, tokens_per_second=4, fault_rate=0.05, max_faults_in_a_row=1, reply=payments.reply
        ) as provider,
        Cluster(redis, provider.url) as cluster,
    ):
        async with RedisService(redis.url) as service, asyncio.timeout(240):
            options = [
                "--concurrency",
                str(streams),
                "--resume",
                "prefill",
                "--tools",
                "benchmarks.payments:pay",
            ]
            return await Chaos(cluster, service, options).run(
                streams, provider.answer, ledger=Path(folder, "ledger")
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    streams = 100 if parser.parse_args().quick else 1000
    outcome = asyncio.run(_run(streams))
    if not (outcome.running_at_restart and all(map(outcome.takeovers.get, _TARGETS))):
        outcome.faults.append("the streams ended before every blow had been struck")
    print(f"{outcome.running_at_restart} streams were running when Redis came back with older data.\n")
    table(
        ["Blow", "Streams", "First", "Median", "90%", "Last", "Target"],
        (
            [blow, len(times), *(f"{at:.2f} s" for at in _spread(times)), f"{_TARGETS[blow]:g} s"]
            for blow, times in outcome.takeovers.items()
            if times
        ),
    )
    if outcome.faults:
        raise SystemExit("\n".join([f"{len(outcome.faults)} faults:", *outcome.faults[:10]]))
    print(f"{streams} answers and {streams} readers right, over {outcome.connections} connections.")
    print(outcome.payments)


def _spread(times: list[float]) -> list[float]:
    return [min(times), statistics.median(times), sorted(times)[len(times) * 9 // 10], max(times)]


if __name__ == "__main__":
    main()
