"""What users stored with each released version opens, whole, and its requests are still recognised."""

import gzip
import json
from pathlib import Path

import pytest

from streamkit_engine import Agent, Chat, Client, StreamState
from streamkit_engine.journal import SQLiteJournal
from streamkit_engine.workers import LocalService, RedisService, Worker
from tests.released import scenes

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["1d894b4"])
def files(request, tmp_path):
    for packed in (Path(__file__).parent / request.param).glob("*.gz"):
        (tmp_path / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    return tmp_path


@pytest.fixture
def sim(simulator):
    scenes.paid.clear()
    return simulator(**scenes.SIMULATED)


def rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.mark.parametrize("outputs_kept", [True, False])
def test_a_batch_asks_for_nothing_again(files, sim, outputs_kept):
    outputs = [files / f"{name}.jsonl" for name in ("plain", "template", "tools")]
    before = [row for output in outputs for row in rows(output)]
    for output in () if outputs_kept else outputs:
        output.unlink()
    assert scenes.run_jobs(files, sim.url) == [0, 0, 0]
    assert sim.requests == []
    after = [row for output in outputs for row in rows(output)]
    assert len(before) == 9
    for old, new in zip(before, after, strict=True):
        assert old.pop("usage").items() <= new["usage"].items()
        assert old.items() <= new.items()


async def carry_on(service, sim):
    done = await service.store.get("done")
    assert (done.entry.status, StreamState(done.entry.chunks).text) == ("done", sim.answer("done"))
    assert not await service.submit("done", scenes.job("done"))

    [approval] = scenes.approvals((await service.store.get("waiting")).entry)
    assert await service.tell("waiting", f"approval:{approval}", {"approved": True})
    ended = await scenes.stored(service, "waiting", lambda entry: entry.status.finished)
    assert (ended.entry.status, StreamState(ended.entry.chunks).text) == ("done", sim.answer("waiting"))
    assert (scenes.paid, [request.prompt for request in sim.requests]) == ([12500], ["waiting"])


async def test_a_servers_file(files, sim):
    async with (
        Client("anthropic:m", base_url=sim.url) as llm,
        SQLiteJournal(files / "server.db") as store,
        LocalService(store, Agent(llm, [scenes.pay], system="Be careful.")) as service,
    ):
        await carry_on(service, sim)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_redis_database(files, sim, redis_server):
    redis_server.kill()
    (files / "dump.rdb").replace(files / "redis/dump.rdb")
    redis_server.start()
    async with (
        Client("anthropic:m", base_url=sim.url) as llm,
        RedisService(redis_server.url) as service,
        Worker(redis_server.url, Agent(llm, [scenes.pay], system="Be careful.")),
    ):
        await carry_on(service, sim)


async def test_a_saved_chat(files, sim):
    async with Client("anthropic:m", base_url=sim.url) as llm, Chat(Agent(llm, [scenes.look_up])) as chat:
        chat.load(files / "chat.json")
        assert [message.role for message in chat.messages] == ["user", "assistant", "tool", "assistant"]
        assert (chat.messages[2].tool_results[0].result, chat.messages[3].text) == (
            "sunny",
            sim.answer("Hello"),
        )
        assert (await chat.send("More").wait()).status == "done"
    assert len(sim.requests[0].body["messages"]) == 5
