import gc

import anyio
import pytest

from streamkit_engine import Done, StreamQueue, Text
from streamkit_engine.runtime.collector import fewer_collections

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def usual():
    before = gc.get_threshold()
    yield before
    gc.set_threshold(*before)


async def test_the_ticks_of_a_crowd_set_off_no_collections(usual):
    go, waiting = anyio.Event(), []

    async def source():
        waiting.append(None)
        await go.wait()
        for _ in range(5):
            yield Text("a")
            await anyio.sleep(0.04)
        yield Done()

    async with StreamQueue(None, on_flush=lambda updates: None) as queue:
        streams = [queue.enqueue(source) for _ in range(500)]
        while len(waiting) < len(streams):
            await anyio.sleep(0)
        gc.collect()
        before = gc.get_stats()
        go.set()
        for stream in streams:
            await stream.wait()
        assert gc.get_stats() == before
    assert gc.get_threshold() == usual


async def test_the_threshold_drops_again_once_the_crowd_has_gone(usual):
    go = anyio.Event()

    async def source():
        await go.wait()
        yield Done()

    async with StreamQueue(None) as queue:
        for _ in range(300):
            queue.enqueue(source)
        assert gc.get_threshold() > usual
        go.set()
        await anyio.wait_all_tasks_blocked()
        assert gc.get_threshold() == usual


async def test_a_few_streams_leave_the_collector_alone(usual):
    async def source():
        yield Text(str(gc.get_threshold()))
        yield Done()

    async with StreamQueue() as queue:
        streams = [queue.enqueue(source) for _ in range(500)]
    assert {stream.text for stream in streams} == {str(usual)}


def test_overlapping_blocks_restore_the_threshold(usual):
    first, second = fewer_collections(), fewer_collections()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert gc.get_threshold() > usual
    second.__exit__(None, None, None)
    assert gc.get_threshold() == usual


def test_a_programs_own_choice_stands():
    with fewer_collections():
        gc.set_threshold(900)
    assert gc.get_threshold()[0] == 900
    gc.set_threshold(0)
    with fewer_collections():
        assert gc.get_threshold()[0] == 0
