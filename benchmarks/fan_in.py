"""The cost of a chunk from sources in the same process, beside other ways to merge them."""

import asyncio
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable

import aiostream
import anyio

from streamkit_engine import Chunk, Done, StreamQueue, Text, Update, resumable

from .measure import table

Factory = Callable[[], AsyncIterator[Chunk]]
STREAMS = 100


async def streamkit(source: Factory) -> int:
    seen = 0

    def count(updates: list[Update]) -> None:
        nonlocal seen
        seen += sum(len(chunk.delta) for update in updates for chunk in update.chunks if type(chunk) is Text)

    async with StreamQueue(None, on_flush=count) as queue:
        for _ in range(STREAMS):
            queue.enqueue(resumable(source))
    return seen


async def anyio_memory_stream(source: Factory) -> int:
    send, receive = anyio.create_memory_object_stream[Chunk](1024)

    async def forward(send: anyio.abc.ObjectSendStream[Chunk]) -> None:
        async with send:
            async for chunk in source():
                await send.send(chunk)

    async with anyio.create_task_group() as group, receive:
        with send:
            for _ in range(STREAMS):
                group.start_soon(forward, send.clone())
        return sum([len(chunk.delta) async for chunk in receive if type(chunk) is Text])


async def asyncio_queue(source: Factory) -> int:
    queue: asyncio.Queue[Chunk] = asyncio.Queue(1024)
    seen, running = 0, STREAMS

    async def forward() -> None:
        async for chunk in source():
            await queue.put(chunk)

    async with asyncio.TaskGroup() as group:
        for _ in range(STREAMS):
            group.create_task(forward())
        while running:
            if type(chunk := await queue.get()) is Text:
                seen += len(chunk.delta)
            else:
                running -= 1
    return seen


async def aiostream_merge(source: Factory) -> int:
    async with aiostream.stream.merge(*(source() for _ in range(STREAMS))).stream() as merged:
        return sum([len(chunk.delta) async for chunk in merged if type(chunk) is Text])


def cost(merge: Callable, chunks: int, awaits: bool) -> str:
    async def source() -> AsyncIterator[Chunk]:
        for _ in range(chunks):
            if awaits:
                await asyncio.sleep(0)
            yield Text("x")
        yield Done()

    costs = []
    for _ in range(3):
        began = time.process_time()
        if asyncio.run(merge(source)) != STREAMS * chunks:
            raise SystemExit(f"{merge.__name__} lost chunks")
        costs.append((time.process_time() - began) / (STREAMS * chunks))
    return f"{statistics.median(costs) * 1e6:.2f} µs"


if __name__ == "__main__":
    chunks = 50 if "--quick" in sys.argv else 1000
    print(f"CPU per chunk, {STREAMS} sources of {chunks:,} chunks\n")
    table(
        ["Merged by", "Sources never await", "Sources await before each chunk"],
        (
            [merge.__name__, cost(merge, chunks, False), cost(merge, chunks, True)]
            for merge in (streamkit, anyio_memory_stream, asyncio_queue, aiostream_merge)
        ),
    )
