"""`StreamQueue(journal=...)`, on every store."""

import anyio
import pytest

from streamkit_engine import (
    Client,
    ConfigError,
    Done,
    Status,
    StreamQueue,
    StreamState,
    Text,
    Usage,
    resumable,
)
from streamkit_engine.errors import JournalError

pytestmark = pytest.mark.anyio


class Model:
    """A user's own source. It stops after "one two" until `go` is set."""

    def __init__(self, *, held=False):
        self.calls = []
        self.go, self.waiting = anyio.Event(), anyio.Event()
        if not held:
            self.go.set()

    async def start(self):
        self.calls.append("start")
        yield Text("one ")
        yield Text("two")
        self.waiting.set()
        await self.go.wait()
        async for chunk in self.rest():
            yield chunk

    def resume(self, attempt):
        self.calls.append(attempt.text_so_far)
        return self.rest()

    async def rest(self):
        yield Text(" three")
        yield Usage(5, 3)
        yield Done()

    @property
    def source(self):
        return resumable(self.start, self.resume)


async def run(open_store, source, **options):
    async with open_store() as store, StreamQueue(journal=store) as queue:
        return queue.enqueue(source, **options)


async def stored_text(store, id):
    return StreamState((await store.get(id)).entry.chunks).text


async def test_a_finished_answer_is_reused_until_its_request_changes(open_store):
    model = Model()
    for request, calls in [({"q": 1}, 1), ({"q": 1}, 1), ({"q": 2}, 2)]:
        result = (await run(open_store, model.source, id="a", request=request)).result()
        assert (result.text, result.usage.output_tokens, result.attempts) == ("one two three", 3, 1)
        assert len(model.calls) == calls


async def test_a_source_of_your_own_needs_an_id(open_store):
    with pytest.raises(ConfigError, match="needs an id"):
        await run(open_store, Model().source)


async def test_a_stream_is_stored_before_it_is_reported(store):
    async with StreamQueue(journal=store) as queue:
        await queue.enqueue(Model().source, id="a").wait()
        assert (await store.get("a")).entry.status is Status.DONE


async def test_an_interrupted_stream_is_continued(open_store):
    first, second = Model(held=True), Model()
    async with open_store() as store:
        with anyio.CancelScope() as scope:
            async with StreamQueue(journal=store) as queue:
                queue.enqueue(first.source, id="a")
                await first.waiting.wait()
                scope.cancel()
    stream = await run(open_store, second.source, id="a")
    assert (stream.text, stream.attempts, second.calls) == ("one two three", 2, ["one two"])


async def test_a_failed_stream_is_tried_again(open_store):
    async def broken():
        yield Text("wrong")
        raise KeyError("bug")

    assert (await run(open_store, broken, id="a")).status is Status.ERROR
    assert (await run(open_store, Model().start, id="a")).result().text == "one two three"
    async with open_store() as store:
        assert await stored_text(store, "a") == "one two three"


@pytest.mark.parametrize("how", ["restart", "hand_over"])
async def test_text_on_its_way_to_the_journal_never_lands_in_the_next_run(store, how):
    model = Model(held=True)
    async with StreamQueue(journal=store) as queue:
        stream = queue.enqueue(model.start, id="a")
        await model.waiting.wait()
        if how == "restart":
            stream.restart()
        else:
            queue.hand_over("a")
            stream = queue.enqueue(model.start, id="a")
        model.go.set()
    assert stream.text == await stored_text(store, "a") == "one two three"


async def test_a_client_continues_a_cut_answer_and_never_asks_twice(open_store, simulator):
    sim = simulator(tokens=60, faults=["stall"])
    answer = sim.answer("Hello")
    async with Client("sim:any", base_url=sim.url, api_key="secret-key-1234") as llm:
        async with open_store() as store, StreamQueue(journal=store) as queue:
            stream = queue.enqueue(llm.source("Hello"), id="a")
            while stream.state.text_deltas < 30:
                await anyio.sleep(0.01)
            queue.hand_over("a")
        for _ in range(2):
            assert (await run(open_store, llm.source("Hello"), id="a")).result().text == answer
    assert [request.tokens_sent for request in sim.requests if request.prompt == "Hello"] == [30, 30]
    async with open_store() as store:
        assert "secret-key" not in repr(await store.get("a"))


async def test_a_failing_journal_ends_the_block_with_one_error_and_starts_nothing(store, monkeypatch):
    async def fail(batch):
        await anyio.lowlevel.checkpoint()
        raise JournalError("the disk is full")

    running, unclaimed = Model(held=True), Model()
    with pytest.raises(JournalError, match="the disk is full"):
        async with StreamQueue(journal=store) as queue:
            queue.enqueue(running.start, id="running")
            await running.waiting.wait()
            monkeypatch.setattr(store, "claim", fail)
            monkeypatch.setattr(store, "write", fail)
            for id in "abc":
                queue.enqueue(unclaimed.start, id=id)
    assert not unclaimed.calls
