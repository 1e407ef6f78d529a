"""Workers in this process: capacity, approvals, limits, halts and outages."""

import asyncio
import itertools
import time

import anyio
import pytest

from streamkit_engine import Client, Done, Reasoning, Source, Status, Text, ToolResult, Usage
from streamkit_engine.errors import RateLimited
from streamkit_engine.journal import Entry
from streamkit_engine.policies.limits import Applicant
from streamkit_engine.resume.memo import Key
from streamkit_engine.workers import Job, Worker
from streamkit_engine.workers.deliveries import Deliveries
from streamkit_engine.workers.fleet import Fleet
from tests.workers.helpers import client, followed, job, jobs, results, until, until_count, worker

pytestmark = pytest.mark.anyio


async def test_workers_share_a_backlog_within_their_concurrency(service, redis_url, simulator):
    sim, batch = simulator(tokens=10, tokens_per_second=50, faults=["reset"]), jobs(40)
    await service.submit_many(batch)
    async with worker(redis_url, sim, 10), worker(redis_url, sim, 10):
        found = await results(service, batch)

        async def both_report():
            return [bool(each.output_tokens and each.retries) for each in await service.workers()] == [
                True
            ] * 2

        await until(both_report)
    assert {id: state.text for id, state in found.items()} == {id: sim.answer(id) for id in batch}
    assert sim.statistics().peak_streams <= 20
    assert await service.workers() == []


async def test_nothing_outlives_a_worker(service, redis_server, simulator):
    sim = simulator(tokens=2000, tokens_per_second=50)
    await service.submit_many(jobs(5))
    before = asyncio.all_tasks()
    for outage in (False, True):
        with anyio.CancelScope() as scope:
            async with worker(redis_server.url, sim):
                await until_count(service, Status.STREAMING, 5)
                if outage:
                    redis_server.kill()
                    await anyio.sleep(0.1)
                scope.cancel()
                await anyio.sleep_forever()
        await until(lambda: asyncio.all_tasks() <= before and not sim.statistics().streams_open)
        assert outage or (await service.store.counts())[Status.PENDING] == 5


class Asks(Source):
    def __init__(self, job):
        self.keys = job.params.get("keys", [])

    async def run(self, sink):
        for key in self.keys:
            await sink.receive(Key(key, object))
        answers = [sink.memo[key] for key in self.keys]
        sink.push([Text(repr(answers))])
        sink.finish(Done())


async def test_a_wait_takes_no_capacity_and_survives_a_hand_over(service, redis_url):
    async def has_heard():
        return (await service.store.get("w0")).entry.attempts == 0 and any(
            entry.memo for _, entry in await service.store.read("w0", 1)
        )

    waiting = {f"w{number}": Job(params={"keys": ["a", "b", "c"]}, source="asks") for number in range(3)}
    await service.submit_many(waiting | {"last": Job(source="asks")})
    async with Worker(redis_url, sources={"asks": Asks}, concurrency=1):
        assert (await followed(service, "last")).text == "[]"
        for id in waiting:
            assert await service.tell(id, "a", {"yes": None})
            assert not await service.tell(id, "a", "a second opinion")
        await until(has_heard)
    for id in waiting:
        assert await service.tell(id, "b", 2)
    assert (await service.store.get("w0")).entry.memo == {"a": {"yes": None}, "b": 2}
    async with Worker(redis_url, sources={"asks": Asks}, concurrency=1):
        await service.submit("later", Job(source="asks"))
        await followed(service, "later")
        for id in waiting:
            assert await service.tell(id, "c", "é")
        found = await results(service, waiting)
    assert [state.text for state in found.values()] == ["[{'yes': None}, 2, 'é']"] * 3


async def test_a_stream_whose_submitter_died_halfway_still_runs(
    service, redis_server, simulator, monkeypatch
):
    async def die(self, ids):
        raise KeyError

    sim = simulator()
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(Deliveries, "add", die)
        await service.submit("a", job("Hi"))
    assert redis_server.command("ZADD", "streamkit:loose", "XX", "CH", 0, "a") == 1  # skip the wait
    async with worker(redis_server.url, sim):
        assert (await followed(service, "a")).text == sim.answer("Hi")


@pytest.mark.parametrize("saved", [False, True])
async def test_a_worker_rides_out_a_restart_that_loses_data(service, redis_server, saved):
    async def start():
        runs.append(1)
        for number in itertools.count():
            yield Text(words.append(f"{number},") or words[-1])
            await anyio.sleep(0.01)
            if may_end.is_set():
                break
        yield Done()

    async def read():
        texts.append((await followed(service, "long")).text)

    runs, words, texts, may_end = [], [], [], anyio.Event()
    sources = {"long": lambda job: start, "asks": Asks}
    await service.submit_many(
        {"long": Job(source="long"), "idle": Job(params={"keys": ["a"]}, source="asks")}
    )
    async with Worker(redis_server.url, sources=sources), anyio.create_task_group() as group:
        group.start_soon(read)
        await until(lambda: len(words) > 10)
        if saved:
            redis_server.command("SAVE")
        await until(lambda at=len(words): len(words) > at + 10)  # noqa: B008
        redis_server.kill()
        await anyio.sleep(0.3)
        redis_server.start()
        await service.submit("new", Job(source="asks"))
        assert (await followed(service, "new")).text == "[]"  # while the old ones still run
        await until(lambda: service.tell("idle", "a", 1))
        assert (await followed(service, "idle")).text == "[1]"
        may_end.set()
    assert (texts, runs) == (["".join(words)], [1])


async def test_rpm_holds_for_all_workers_together(service, redis_url, simulator):
    sim, batch = simulator(tokens=2), jobs(30)
    async with worker(redis_url, sim, 5, rpm=1200), worker(redis_url, sim, 5, rpm=1200):
        began = time.monotonic()
        await service.submit_many(batch)
        await results(service, batch)
        assert time.monotonic() - began > 27 / 20


async def test_tpm_is_shared_and_settled_and_a_pause_reaches_the_others(redis_url, simulator):
    sim = simulator()
    one, other = client(sim, tpm=60_000), client(sim, tpm=60_000)
    async with Worker(redis_url, one), Worker(redis_url, other):
        ticket = await one.limits.admit(Applicant(49_999, 1))
        assert await other.limits.shared.exchange() > 30
        one.limits.settle(ticket, Usage(1, 1), None)
        await one.limits.shared.exchange()
        assert await other.limits.shared.exchange() == 0
        tickets = [await one.limits.admit(Applicant(0, 1)) for _ in range(8)]
        for ticket in tickets[2:]:
            one.limits.settle(ticket, None, RateLimited("slow down", retry_after=50))
        await one.limits.shared.exchange()
        assert await other.limits.shared.exchange() > 30
        with anyio.move_on_after(0.2):
            await other.limits.admit(Applicant(0, 1))
            pytest.fail("a request went during the pause")


async def test_a_worker_with_a_bad_key_leaves_the_backlog_to_others(service, redis_url, simulator):
    async def halted():
        return any("AuthFailed" in (each.halted or "") for each in await service.workers())

    sim, batch = simulator(tokens=5, api_key="right-key"), jobs(100)
    await service.submit_many(batch)
    async with worker(redis_url, sim, 8, api_key="wrong-key"):
        await until(halted)
        assert "wrong-key" not in repr(await service.workers())
        assert (await service.store.counts())[Status.ERROR] == 0
        assert sim.statistics().requests <= 16
        async with worker(redis_url, sim, api_key="right-key"):
            found = await results(service, batch)
    assert {id: state.text for id, state in found.items()} == {id: sim.answer(id) for id in batch}


async def test_a_pools_workers_share_the_sum_of_its_members_limits(redis_url, simulator):
    urls = [simulator().url for _ in range(3)]
    one, other = (Client("openai:any", base_url=urls, api_key="none", rpm=1) for _ in range(2))
    async with Worker(redis_url, one), Worker(redis_url, other):
        await one.limits.admit(Applicant())
        assert 10 < await other.limits.shared.exchange() <= 20


async def test_a_worker_that_alone_sees_an_outage_gives_its_streams_back(
    service, redis_url, simulator, monkeypatch
):
    monkeypatch.setattr("streamkit_engine.workers.worker._REPORT_EVERY", 0.05)
    cut_off, healthy, batch = simulator(), simulator(tokens=5), jobs(12)
    cut_off.outage(600)
    await service.submit_many(batch)
    async with worker(redis_url, cut_off):
        await until(lambda: len(cut_off.requests) >= len(batch))
        async with worker(redis_url, healthy):
            found = await results(service, batch)
            assert [each.halted for each in await service.workers()] == [None, None]
    assert {id: state.text for id, state in found.items()} == {id: healthy.answer(id) for id in batch}


async def test_with_no_fit_worker_streams_wait_and_say_why_until_the_endpoint_is_back(
    service, redis_url, simulator
):
    async def halted():
        return any(each.halted for each in await service.workers())

    def fault(request):
        return 402 if spent else None

    spent, batch = [True], jobs(20)
    sim = simulator(tokens=5, faults=fault)
    await service.submit_many(batch)
    async with worker(redis_url, sim, 4):
        await until(halted)
        assert "402" in await service.trouble()
        spent.clear()
        assert all(state.done for state in (await results(service, batch)).values())


async def test_a_worker_with_a_bad_key_and_a_good_fallback_works_on(service, redis_url, simulator):
    bad, good, batch = simulator(api_key="other"), simulator(tokens=30, tokens_per_second=25), jobs(20)
    await service.submit_many(batch)
    async with worker(redis_url, bad, fallback=client(good)):
        assert all(state.done for state in (await results(service, batch)).values())
        assert [each.halted for each in await service.workers()] == [None]
    assert good.statistics().requests == 20


async def test_the_neighbours_of_a_job_that_kills_workers_are_not_blamed(service, redis_url):
    async def bury():
        async def gone():
            await fleet.call("beat", "watcher", 10**6, 60_000, "{}", True, [])
            return not any(entry.status is Status.STREAMING for entry in await entries())

        await until(gone)

    async def entries():
        return [record.entry for record in await service.store.get_many(ids)]

    # Each round is a worker that takes what it may. With the poison it dies; without, it finishes them.
    ids, deaths = list(jobs(40)), 0
    await service.submit_many(jobs(40))
    async with Fleet(redis_url, retention=60, max_wait=5) as fleet:
        while left := [entry.id for entry in await entries() if not entry.status.finished]:
            name = f"worker-{deaths}"
            answers = await fleet.call_for_each("take", [(id, "ticket") for id in left], name, 10**9)
            taken = {id: answer for id, answer in zip(left, answers, strict=True) if answer != "later"}
            status = Status.STREAMING if "s25" in taken else Status.DONE
            for id, answer in taken.items():
                fleet.journal.hold(id, *answer[:2])
            assert not await fleet.journal.write([Entry(id, [], status, 1, 0) for id in taken])
            if "s25" in taken:
                await fleet.call("take", [], name, 0)  # its lease ends now
                await bury()
                deaths += 1
    assert [entry.id for entry in await entries() if entry.status is not Status.DONE] == ["s25"]
    assert 4 <= deaths <= 10


@pytest.mark.parametrize("progress", [ToolResult("whole", "paid"), Reasoning("Hm")])
async def test_a_result_or_a_thought_clears_a_stream_of_earlier_deaths(service, redis_server, progress):
    def deaths():
        return redis_server.command("HGET", "streamkit:stream:a", "deaths")

    source = Holds()
    await service.submit("a", Job(source="holds"))
    redis_server.command("HSET", "streamkit:stream:a", "deaths", 2)
    async with Worker(redis_server.url, sources={"holds": lambda job: source}, lease=0.5):
        await until(lambda: source.sink)
        source.sink.push([ToolResult("cut", error="Outcome unknown")])
        await anyio.sleep(0.2)
        assert deaths() == b"2"
        source.sink.push([progress])
        await until(lambda: deaths() is None)


async def test_a_stream_that_was_handed_over_goes_ahead_of_the_backlog(service, redis_url):
    async def slow():
        await anyio.sleep(0.2)
        yield Done()

    sources = {"asks": Asks, "slow": lambda job: slow}
    await service.submit("first", Job(params={"keys": ["a"]}, source="asks"))
    await service.submit_many({id: Job(source="slow") for id in jobs(300)})
    async with Worker(redis_url, sources=sources, concurrency=1, lease=0.5):
        await until_count(service, Status.DONE, 1)
    await service.tell("first", "a", 1)
    async with Worker(redis_url, sources=sources, concurrency=1, lease=0.5):
        assert (await followed(service, "first")).text == "[1]"
    assert (await service.store.counts())[Status.PENDING] > 100


class Holds(Source):
    """Says what the test pushes, and never ends."""

    sink = None

    async def run(self, sink):
        self.sink = sink
        await anyio.sleep_forever()


@pytest.mark.parametrize("connections_cut", [False, True])
async def test_a_worker_that_leaves_stores_its_last_tick(service, redis_server, connections_cut):
    source = Holds()
    await service.submit("a", Job(source="holds"))
    async with Worker(redis_server.url, sources={"holds": lambda job: source}):
        await until(lambda: source.sink)
        source.sink.begin_attempt()
        await source.sink.persist()
        source.sink.push([Text("last words")])
        source.sink.remember(Key("tool", str), "its result")
        if connections_cut:  # as a proxy does to idle ones
            redis_server.command("CLIENT", "KILL", "TYPE", "normal")
    entry = (await service.store.get("a")).entry
    assert (entry.chunks, entry.memo) == ([Text("last words")], {"tool": "its result"})
    assert entry.status is Status.PENDING


async def test_a_stream_that_has_waited_for_longer_than_the_retention_is_put_back(service, redis_server):
    await service.submit("idle", Job(params={"keys": ["a"]}, source="asks"))
    async with Worker(redis_server.url, sources={"asks": Asks}, retention=2):
        await until(lambda: redis_server.command("HGET", "streamkit:stream:idle", "owner"))
        await anyio.sleep(2.1)  # on Redis's clock
        redis_server.command("FLUSHALL")
        await until(lambda: service.tell("idle", "a", 1))
        assert (await followed(service, "idle")).text == "[1]"
