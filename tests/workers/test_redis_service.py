"""`RedisService`, with workers in this process."""

import anyio
import pytest

from streamkit_engine import ConfigError, Done, Rewind, Status, StreamState, Text
from streamkit_engine.batch.inputs.params import CONVERTERS
from streamkit_engine.errors import JournalError
from streamkit_engine.journal import Claim, Entry, RedisJournal
from streamkit_engine.workers import IdConflict, Job, Worker
from streamkit_engine.workers.params import FOR_PROGRAMS
from tests.workers.helpers import followed, job, jobs, results, until, until_count, worker

pytestmark = pytest.mark.anyio


async def test_a_job_runs_once_however_often_it_is_submitted(service, redis_url, simulator):
    sim = simulator()
    assert await service.submit("a", job("Hi", temperature=1, seed=2))
    assert (await service.store.get("a")).entry.status is Status.PENDING
    assert not await service.submit("a", job("Hi", seed=2, temperature=1.0))
    async with worker(redis_url, sim):
        assert (await followed(service, "a")).text == sim.answer("Hi")
        assert not await service.submit("a", job("Hi", temperature=1, seed=2))
        with pytest.raises(IdConflict, match="'a'"):
            await service.submit_many({"a": job("Other"), "b": job("Second")})
        assert (await followed(service, "b")).text == sim.answer("Second")
    assert [request.prompt for request in sim.requests] == ["Hi", "Second"]


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"api_key": "secret"}, "api_key"),
        ({"aws_bedrock_runtime_endpoint": "http://127.0.0.1:1"}, "aws_bedrock_runtime_endpoint"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "mcp", "name": "f", "server_url": "http://127.0.0.1:1"}]}, "mcp"),
        ({"tools": [{"functionDeclarations": [], "name": "f", "fileSearch": {}}]}, "fileSearch"),
        ({"tools": {"type": "file_search"}}, "list of objects"),
    ],
)
async def test_a_job_that_would_misuse_the_key_is_neither_stored_nor_run(
    service, redis_url, simulator, monkeypatch, params, named
):
    with pytest.raises(ConfigError, match=named):
        await service.submit("a", job("Hi", **params))
    assert await service.store.get("a") is None

    monkeypatch.setattr("streamkit_engine.workers.remote.check_job", lambda job: None)
    await service.submit("a", job("Hi", **params))
    async with worker(redis_url, sim := simulator()):
        assert named in (await followed(service, "a")).error.message
    assert not sim.requests


async def test_a_job_may_declare_functions_and_set_what_batches_do(service):
    tools = [
        {"type": "function", "function": {"name": "f"}},
        {"name": "f", "description": "", "input_schema": {}},
        {"functionDeclarations": []},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    assert await service.submit("a", job("Hi", tools=tools, user="ann", service_tier="flex", logprobs=True))


def test_a_batch_may_set_every_parameter_column_that_reaches_nothing_else():
    assert CONVERTERS.keys() - FOR_PROGRAMS == {"previous_response_id", "cached_content", "mcp_servers"}


async def test_only_a_keys_own_first_value_stands(service):
    await service.submit("a", job("Hi"))
    told = {"x": 1, "nested": {"x": 2, "y": 3}, "odd": "\ud800\n", "y": 4}
    for key, value in [*told.items()] * 2:
        assert await service.tell("a", key, value)
        assert not await service.tell("a", "x", 2)
    assert (await service.store.get("a")).entry.memo == told


async def test_a_batch_is_retried_and_replaced_in_bulk(service, redis_url, simulator):
    sim = simulator(tokens=5, faults=lambda r: 400 if r.prompt.endswith("7") and r.attempt == first else None)
    first, batch = 1, jobs(300)
    assert await service.submit_many(batch) == list(batch)
    async with worker(redis_url, sim):
        failed = [id for id, state in (await results(service, batch)).items() if state.error]
        assert sorted(failed) == sorted(id for id in batch if id.endswith("7"))
        again = await service.submit_many(batch | {"s0": job("changed")}, retry=True, replace=True)
        assert sorted(again) == sorted(["s0", *failed])
        texts = {id: state.text for id, state in (await results(service, batch)).items()}
    assert texts == {id: sim.answer("changed" if id == "s0" else id) for id in batch}
    assert sim.statistics().requests == 331


async def test_finishes_survive_timeouts_and_name_what_redis_lacks(service):
    await service.submit_many(jobs(2))
    finishes = service.as_finished(["s0", "unknown"])
    assert await anext(finishes) == ("unknown", None)
    with anyio.move_on_after(0.15):
        pytest.fail(f"{await anext(finishes)} has not finished")
    finishes.add(["s1"])
    assert len(finishes) == 2
    assert await service.abort("s0") and await service.abort("s1")
    assert {id: record.entry.status async for id, record in finishes} == {"s0": "aborted", "s1": "aborted"}


async def test_abort_stops_a_stream_wherever_it_is(service, redis_url, simulator):
    sim = simulator(
        tokens=2000, tokens_per_second=50, faults=lambda r: "silent_stall" if r.prompt == "s1" else None
    )
    await service.submit_many(jobs(3))
    assert await service.abort("s2")
    async with worker(redis_url, sim):
        await until_count(service, Status.STREAMING, 2)
        await until(lambda: sim.statistics().tokens_generated > 20)
        assert await service.abort("s0") and await service.abort("s1")
        await until(lambda: sim.statistics().streams_open == 0)
    assert not await service.abort("s0")
    assert not await service.abort("unknown")
    assert not await service.tell("s0", "key", 1)
    assert (await service.store.counts())[Status.ABORTED] == 3
    assert sim.answer("s0").startswith((await followed(service, "s0")).text)
    assert sim.statistics().requests == 2


async def test_abort_cancels_a_background_response(service, redis_url, simulator):
    from streamkit_engine import Client

    sim = simulator(tokens=2000, tokens_per_second=50)
    await service.submit("a", job("Hi", background=True))
    async with (
        Client("openai-responses:any", base_url=sim.url, api_key="none") as llm,
        Worker(redis_url, llm),
    ):
        async for batch in service.follow("a"):
            if any(entry.chunks for _, entry in batch):
                break
        await service.abort("a")
        await until(lambda: any(request.path.endswith("/cancel") for request in sim.requests))


async def test_a_job_that_cannot_be_built_fails_alone(service, redis_url):
    def shout(job):
        async def start():
            yield Text(job.params["word"].upper())
            yield Done()

        return start

    batch = {"good": Job(params={"word": "hi"}, source="shout"), "bug": Job(source="shout")}
    await service.submit_many(batch | {"unknown": Job(source="other"), "no model": job("Hi")})
    async with Worker(redis_url, sources={"shout": shout}):
        found = await results(service, ["good", "bug", "unknown", "no model"])
    assert (found["good"].text, found["bug"].error.kind) == ("HI", "KeyError")
    assert "no source named 'other'" in found["unknown"].error.message
    assert "no model" in found["no model"].error.message


async def test_thousands_of_readers_share_a_connection_and_do_not_poll(service, redis_server):
    def calls():
        return redis_server.command("INFO", "commandstats")["cmdstat_evalsha"]["calls"]

    async def read(id):
        state = StreamState()
        async for batch in service.follow(id):
            state.apply(chunk for _, entry in batch for chunk in entry.chunks)
            texts[anyio.get_current_task().id] = state.text

    ids, texts, whole = list(jobs(100)), {}, ""
    async with RedisJournal(redis_server.url) as journal, anyio.create_task_group() as group:
        await journal.claim([Claim(id, None) for id in ids])
        for id in ids * 20:
            group.start_soon(read, id)
        for number in range(12):
            if number == 2:
                before = calls()
            whole += f"{number},"
            status = Status.DONE if number == 11 else Status.STREAMING
            await journal.write([Entry(id, [Text(f"{number},")], status, 1, 0) for id in ids])
            await until(lambda whole=whole: list(texts.values()) == [whole] * 2000)
        assert calls() - before <= 30  # ten writes, each sent again if a loaded machine is slow to answer
        assert redis_server.command("INFO", "clients")["connected_clients"] < 10


async def test_a_reader_may_time_out_fall_behind_and_lose_its_subscription(service, redis_server):
    async def write(text, status=Status.STREAMING):
        await journal.write([Entry("a", [Text(text)], status, 1, 0)])

    async with RedisJournal(redis_server.url) as journal:
        await journal.claim([Claim("a", None)])
        reader = service.follow("a")
        seen = list(await anext(reader))
        with anyio.move_on_after(0.1):
            seen += await anext(reader)
        for _ in range(100):
            await write("x")
        seen += await anext(reader)
        redis_server.command("CLIENT", "KILL", "TYPE", "pubsub")
        await write("y", Status.ABORTED)
        seen += [pair async for batch in reader for pair in batch]
    chunks = [chunk for _, entry in seen for chunk in entry.chunks]
    assert StreamState(chunks).text == "x" * 100 + "y"
    assert Rewind not in map(type, chunks)
    assert [batch async for batch in service.follow("a", seen[-1][0])] == []
    assert [batch async for batch in service.follow("unknown")] == []


async def test_a_reader_is_told_when_redis_has_lost_its_stream(service, redis_server, monkeypatch):
    monkeypatch.setattr("streamkit_engine.workers.following._RESTORED_WITHIN", 0.1)
    await service.submit("a", job("Hi"))
    reader = service.follow("a")
    await anext(reader)
    redis_server.kill()
    redis_server.start()
    with pytest.raises(JournalError, match="no longer holds"):
        await anext(reader)


async def test_a_full_redis_says_so_and_can_still_be_read(service, redis_server, simulator):
    await service.submit("old", job("Hi"))
    service.store.link.max_wait_for_room = 0
    redis_server.command("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(JournalError, match="is full"):
        await service.submit("new", job("Hi"))
    with pytest.raises(JournalError, match="is full"):
        await anext(service.as_finished(["old"]))
    async with RedisJournal(redis_server.url) as reader:
        assert [each.id for each in await reader.list()] == ["old"]
    redis_server.command("CONFIG", "SET", "maxmemory", 0)
    async with worker(redis_server.url, sim := simulator()):
        assert (await followed(service, "old")).text == sim.answer("Hi")
