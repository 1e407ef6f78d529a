"""One test for each rule of driving a user's async iterable."""

import asyncio
import time

import anyio
import pytest

from streamkit_engine import Done, Retry, StreamQueue, Text, Timeouts, open_stream, resumable
from streamkit_engine.errors import SourceError, StreamTimeout, Truncated
from tests.core.clocks import ASYNCIO
from tests.scripts import answer, finished, script

pytestmark = pytest.mark.anyio
ONCE = Retry(retry=lambda state: False)


async def test_a_source_may_hold_a_task_group_across_its_yields():
    async def source():
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep, 1)
            yield Text("a")
            await anyio.sleep(100)

    stream = await finished(resumable(source, timeouts=Timeouts(idle=5), retry=ONCE))
    assert isinstance(stream.error, StreamTimeout) and stream.text == "a"


async def test_nested_generators_unwind_from_the_inside():
    closed = []

    async def inner():
        try:
            with anyio.CancelScope():
                while True:
                    yield Text("x")
                    await anyio.sleep(0.1)
        finally:
            closed.append("inner")

    async def outer():
        try:
            async for chunk in inner():
                yield chunk
        finally:
            closed.append("outer")

    async with open_stream(outer, on_chunk=lambda stream, chunk: stream.abort()) as stream:
        await stream.wait()
    assert (closed, stream.text) == (["inner", "outer"], "x")


async def test_an_iterator_object_is_closed_under_a_shield():
    class Reply:
        closed = False

        def __aiter__(self):
            return self

        async def __anext__(self):
            await anyio.sleep(1)
            return Text("x")

        async def close(self):
            await anyio.sleep(1)
            self.closed = True

    reply = Reply()

    async def start():
        return reply

    async with open_stream(start):
        await anyio.sleep(1.5)
    assert reply.closed


async def test_a_scope_of_the_source_fires_in_the_source():
    async def source():
        with anyio.CancelScope() as scope:
            scope.cancel()
            for _ in range(3):
                time.sleep(0.005)  # uses up its time slice, so that we await between its chunks
                yield Text("x")
            await anyio.sleep(1)
        yield Done()

    async with StreamQueue() as queue:
        stream, other = queue.enqueue(source), queue.enqueue(answer(1, "fine"))
    assert (stream.result().text, other.result().text) == ("xxx", "fine")


@pytest.mark.parametrize("anyio_backend", [ASYNCIO])
async def test_a_stray_cancelled_error_fails_only_its_stream():
    async def source():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        yield Text("x")
        await future

    async with StreamQueue() as queue:
        stream, other = queue.enqueue(source), queue.enqueue(answer(1, "fine"))
    assert isinstance(stream.error, SourceError) and other.status == "done"


async def test_a_source_that_never_awaits_starves_nobody_and_can_be_stopped():
    async def endless():
        while True:
            yield Text("x")

    async with StreamQueue() as queue:
        greedy = queue.enqueue(endless)
        await queue.enqueue(answer(0, 0, "fine")).wait()
        greedy.abort()
    assert greedy.status == "aborted" and greedy.text


async def test_done_is_reported_at_once_and_the_rest_read_briefly():
    read_on, began = [], anyio.current_time()

    async def source(pause):
        yield Done()
        await anyio.sleep(pause)
        read_on.append(pause)
        yield Text("ignored")
        raise ConnectionError

    async with StreamQueue() as queue:
        streams = [queue.enqueue(resumable(lambda pause=pause: source(pause))) for pause in (0.1, 100)]
        await streams[1].wait()
        assert anyio.current_time() - began < 0.01
    assert read_on == [0.1] and anyio.current_time() - began < 1
    assert [(stream.status, stream.text, stream.attempts) for stream in streams] == [("done", "", 1)] * 2


async def test_a_lone_exception_in_a_group_is_peeled():
    async def source():
        async with anyio.create_task_group():
            yield Text("x")
            raise KeyError("mine")

    assert type((await finished(source)).error) is KeyError


@pytest.mark.parametrize(
    ("factory", "kind", "hint"),
    [
        (script("cut"), Truncated, "yield Done()"),
        (script({"text": "x"}), SourceError, "not dict"),
        (lambda: [Done()], SourceError, "async iterable"),
    ],
)
async def test_a_source_that_breaks_the_rules_is_told_which(factory, kind, hint):
    error = (await finished(factory)).error
    assert type(error) is kind and hint in str(error)


async def test_a_sources_own_text_is_always_encodable():
    stream = await finished(answer("a\ud83d", "\ude00b", "\ud83d", "c", "\ud83d"))
    assert stream.result().text == "a😀b\ufffdc\ufffd"
