"""Callbacks that act on the queue, and callbacks that fail or never return."""

import anyio
import pytest

from streamkit_engine import Done, Source, StreamQueue, Text, open_stream, resumable
from streamkit_engine.errors import ConnectionLost
from tests.scripts import answer, shown

pytestmark = pytest.mark.anyio


class Batches(Source):
    def __init__(self, *answers):
        self.answers = list(answers)

    async def run(self, sink):
        sink.push([Text(letter) for letter in self.answers.pop(0)])
        sink.finish(Done())


async def test_a_restart_from_on_chunk_reaches_every_consumer_in_order():
    called, flushed = [], []

    def on_chunk(stream, chunk):
        called.append(chunk)
        if chunk == Text("a"):
            stream.restart()

    def on_flush(updates):
        flushed.extend(updates[0].chunks)

    async with open_stream(Batches("abc", "xyz"), on_chunk=on_chunk, on_flush=on_flush) as stream:
        read = [chunk async for chunk in stream]
    assert [stream.text, shown(called), shown(flushed), shown(read)] == ["xyz"] * 4


async def test_the_last_flush_may_add_a_stream():
    streams = []

    def on_flush(updates):
        if updates[-1].status == "done" and len(streams) < 3:
            streams.append(queue.enqueue(answer(1, "more", 0.001)))

    async with StreamQueue(on_flush=on_flush) as queue:
        streams.append(queue.enqueue(answer(1, "first", 0.001)))
    assert [stream.result().text for stream in streams] == ["first", "more", "more"]


async def test_a_last_flush_that_hangs_can_be_cancelled():
    began = anyio.current_time()
    with anyio.move_on_after(10):
        async with StreamQueue(on_flush=lambda updates: anyio.sleep(1000)) as queue:
            queue.enqueue(answer("a"))
    assert anyio.current_time() - began < 16


async def test_nothing_follows_an_abort_that_the_source_turns_into_an_error():
    async def source():
        try:
            yield Text("a")
            await anyio.sleep_forever()
        finally:
            raise ConnectionLost("closed")

    retries = []
    async with open_stream(resumable(source, on_retry=retries.append)) as stream:
        await anyio.sleep(1)
    assert (stream.status, retries) == ("aborted", [])
