import os
import tracemalloc
from contextlib import asynccontextmanager

import anyio
import pytest

from streamkit_engine import Client, ConfigError, Done, Status, StreamState, Text, Usage
from streamkit_engine.agents import Agent, tool
from streamkit_engine.journal import Claim, SQLiteJournal
from streamkit_engine.queue.approval import approval_key, decision
from streamkit_engine.workers.local import LocalService
from streamkit_engine.workers.service import Job
from tests.server.stage import Puppets, until
from tests.workers.helpers import client

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def local(tmp_path):
    @asynccontextmanager
    async def start(llm=None, **options):
        async with SQLiteJournal(tmp_path / "db") as store, LocalService(store, llm, **options) as service:
            yield service

    return start


def job(prompt):
    return Job([{"role": "user", "content": prompt}])


async def followed(service, id):
    return StreamState([c async for batch in service.follow(id) for _, entry in batch for c in entry.chunks])


async def test_a_restart_takes_up_running_and_waiting_streams_with_what_they_were_told(local):
    async with local(puppets := Puppets(), concurrency=1) as service:
        for id in ("running", "waiting", "aborted"):
            await service.submit(id, job(id))
        await puppets["running"].say(Text("one"))
        assert await service.tell("waiting", "key", 1)
        assert not await service.tell("waiting", "key", 2)
        assert await service.abort("aborted")
        assert not await service.tell("aborted", "key", 1)
    assert puppets["waiting"].sink is None
    async with local(puppets := Puppets()) as service:
        assert not await service.submit("running", job("running"))
        await puppets["running"].say(Text(" two"), Done())
        assert (await followed(service, "running")).text == "one two"
        assert (await until(lambda: puppets["waiting"].sink)).memo == {"key": 1}
        assert (await service.store.get("aborted")).entry.status is Status.ABORTED
        assert "aborted" not in puppets


async def test_a_wait_for_approval_survives_a_restart(local, simulator):
    sim, paid = simulator(tool_steps=1, tokens=5), []

    @tool(approval=True)
    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "paid"

    async def asked():
        return StreamState((await service.store.get("a")).entry.chunks).attachments

    async def asked_again():
        return (await service.workers())[0].awaiting_approval == ["a"]

    async with Client("openai:any", base_url=sim.url, api_key="none") as llm:
        async with local(Agent(llm, [pay])) as service:
            await service.submit("a", job("Pay"))
            [approval] = await until(asked)
        async with local(Agent(llm, [pay])) as service:
            await until(asked_again)
            assert (paid, (await service.store.get("a")).entry.attempts) == ([], 1)
            assert await service.tell("a", approval_key(approval.id).name, decision(True))
            state = await followed(service, "a")
    assert (state.text, paid, len(sim.requests)) == (sim.answer("Pay"), [12500], 2)


async def test_a_follower_may_time_out_and_go_on(local):
    async with local(puppets := Puppets()) as service:
        await service.submit("a", job("a"))
        await puppets["a"].say(Text("one"))
        follower = service.follow("a", (await service.store.get("a")).cursor)
        with anyio.move_on_after(0.01) as scope:
            await anext(follower)
        assert scope.cancelled_caught
        await puppets["a"].say(Text("two"), Done())
        entries = [pair async for batch in follower for pair in batch]
        assert [chunk for _, entry in entries for chunk in entry.chunks] == [Text("two"), Done()]
        assert [batch async for batch in service.follow("a", entries[-1][0])] == []
        assert [batch async for batch in service.follow("unknown")] == []


async def test_registered_sources(local):
    async def shout(word):
        yield Text(word.upper())
        yield Done()

    sources = {"shout": lambda job: lambda: shout(**job.params), "slow": lambda job: Puppets()["slow"]}
    async with local(sources=sources) as service:
        await service.submit("a", Job(params={"word": "hi"}, source="shout"))
        assert (await followed(service, "a")).text == "HI"
        await service.submit("b", Job(source="slow"))
        for bad in (Job(source="other"), job("no model")):
            with pytest.raises(ConfigError):
                await service.submit("c", bad)
        assert await service.store.get("c") is None
    async with local() as service:
        assert "no source named 'slow'" in (await followed(service, "b")).error.message


async def test_the_journal_of_an_unfinished_batch_is_refused(local, tmp_path):
    async with SQLiteJournal(tmp_path / "db") as store:
        await store.claim([Claim("row", {"model": "openai:other", "messages": [], "params": {}})])
    with pytest.raises(ConfigError, match="belongs to a batch"):
        async with local(Puppets()):
            pass


async def test_the_backlog_waits_on_disk_and_runs_in_order(local):
    started, go = [], anyio.Event()

    def source(job):
        async def chunks():
            started.append(job.params["number"])
            await go.wait()
            yield Done()

        return chunks

    async with local(sources={"s": source}, concurrency=2) as service:
        tracemalloc.start()
        for number in range(400):
            await service.submit(
                f"s{number}", Job(params={"number": number, "_": os.urandom(25_000).hex()}, source="s")
            )
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < 400 * 50_000 / 3
        assert await service.abort("s2") and await service.abort("s100")  # next in line, and far back
        assert await service.retry("s100")
        go.set()
        assert (await followed(service, "s100")).done
    in_order = [0, 1, *range(3, 100), *range(101, 400), 100]
    assert all(
        abs(in_order.index(number) - at) < 2 for at, number in enumerate(started)
    )  # two start together
    assert sorted(started) == sorted(in_order)


async def test_throughput_follows_ordinary_streams_after_an_estimate_that_was_too_high(local):
    async def tokens():
        return (await service.workers())[0].output_tokens

    async with local(puppets := Puppets()) as service:
        for id in ("long", "plain"):
            await service.submit(id, job(id))
        await puppets["long"].say(Text("x" * 40_000))
        before = await tokens()
        await puppets["long"].say(Usage(1, 1), Done())
        await followed(service, "long")
        await puppets["plain"].say(Text("one"), Text(" two"))
        assert await tokens() == before + 2
    async with local(puppets := Puppets()) as service:
        await puppets["plain"].say(Text(" three"))
        assert await tokens() == 1


async def test_a_stray_401_fails_one_stream_and_a_revoked_key_none(local, simulator):
    async def failures(ids):
        return [id for id in ids if not (await followed(service, id)).done]

    revoked, early, late = [], [f"a{n}" for n in range(40)], [f"b{n}" for n in range(40)]
    sim = simulator(tokens=3, faults=lambda request: 401 if revoked or request.prompt == "a3" else None)
    async with client(sim) as llm, local(llm, concurrency=4) as service:
        for id in early:
            await service.submit(id, job(id))
        assert await failures(early) == ["a3"]
        revoked.append(True)
        for id in late:
            await service.submit(id, job(id))
        await until(llm.limits.halt)
        assert "401" in await service.trouble()
        revoked.clear()
        assert await failures(late) == []
