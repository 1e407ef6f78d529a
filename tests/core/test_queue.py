import asyncio
import contextvars
import gc
import itertools
import random
import weakref

import anyio
import pytest

from streamkit_engine import (
    Budget,
    ConfigError,
    Done,
    Error,
    Rewind,
    StreamQueue,
    Text,
    Usage,
    open_stream,
    resumable,
)
from streamkit_engine.errors import Aborted, BudgetExceeded
from tests.scripts import answer, finished, in_turn, script, shown

pytestmark = pytest.mark.anyio


def noting(log, name, *steps):
    def factory():
        log.append(name)
        return answer(*steps)()

    return factory


async def test_factories_are_called_in_order_and_only_with_a_slot():
    called = []
    async with StreamQueue(2) as queue:
        for name in "abcd":
            queue.enqueue(noting(called, name, 1))
        queue.enqueue(noting(called, "urgent", 1), priority=1)
        await anyio.sleep(0.5)
        assert called == ["a", "b"]
        stats = queue.statistics()
        assert (stats.streaming, stats.pending) == (2, 3)
    assert called == ["a", "b", "urgent", "c", "d"]
    assert queue.statistics().done == 5


async def test_the_cap_changes_while_running():
    async with StreamQueue(1) as queue:
        for _ in range(100):
            queue.enqueue(answer(1))
        for limit, streaming in (1, 1), (3, 3), (0, 3), (None, 100):
            queue.concurrency = limit
            await anyio.sleep(0.1)
            assert queue.statistics().streaming == streaming


@pytest.mark.parametrize("max_pending", [0, 2])
async def test_submit_waits_for_room(max_pending):
    began, times = anyio.current_time(), []
    async with StreamQueue(1, max_pending=max_pending) as queue:
        for _ in range(5):
            await queue.submit(answer(1))
            times.append(round(anyio.current_time() - began))
    assert times == [max(index - max_pending, 0) for index in range(5)]


async def test_one_failure_touches_no_other_stream_and_keeps_its_text():
    bug, failed = KeyError("oops"), []
    async with StreamQueue(on_error=failed.append) as queue:
        bad, good = queue.enqueue(script("half", bug)), queue.enqueue(answer(1, "whole"))
    assert (bad.status, bad.text, failed) == ("error", "half", [bad])
    assert good.result().text == "whole"
    with pytest.raises(KeyError) as raised:
        bad.result()
    assert raised.value is bug


async def test_abort_running_and_waiting_streams():
    called = []
    async with StreamQueue(1) as queue:
        running = queue.enqueue(noting(called, "a", "half", 100), id="a")
        waiting = queue.enqueue(noting(called, "b"))
        await anyio.sleep(1)
        waiting.abort()
        assert queue.abort("a") and not queue.abort("a")
        third = queue.enqueue(answer(100))
        queue.abort_all()
    assert [stream.status for stream in (running, waiting, third)] == ["aborted"] * 3
    assert (called, running.text) == (["a"], "half")
    with pytest.raises(Aborted):
        running.result()


async def test_a_slot_is_freed_only_after_clean_up():
    events = []

    async def slow_to_close():
        try:
            yield Text("x")
            await anyio.sleep(100)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(1)
            events.append("closed")

    async with StreamQueue(1) as queue:
        first = queue.enqueue(slow_to_close)
        queue.enqueue(noting(events, "next"))
        await anyio.sleep(1)
        first.abort()
    assert events == ["closed", "next"]


async def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="async with"):
        StreamQueue().enqueue(answer())
    with pytest.raises(ConfigError, match="at least 1"):
        StreamQueue(0)
    async with StreamQueue() as queue:
        stream = queue.enqueue(answer(1), id="x")
        with pytest.raises(ValueError, match="'x' is already"):
            queue.enqueue(answer(), id="x")
        with pytest.raises(TypeError, match="pass the function itself"):
            queue.enqueue(answer()())
        with pytest.raises(RuntimeError, match="still pending"):
            stream.result()
    with pytest.raises(RuntimeError, match="has ended"):
        queue.enqueue(answer())


async def test_results_as_they_complete():
    async with StreamQueue() as queue:
        streams = [queue.enqueue(answer(pause), id=str(pause)) for pause in (3, 1, 2)]
        assert [stream.id async for stream in queue.as_completed()] == ["1", "2", "3"]
        late = queue.enqueue(answer(1))
        queue.enqueue(answer(100))
        assert [stream async for stream in queue.as_completed([late, streams[0]])] == [streams[0], late]
        queue.abort_all()


async def test_one_flush_a_tick_with_only_what_changed():
    flushes = []
    async with StreamQueue(on_flush=lambda updates: flushes.append((anyio.current_time(), updates))) as queue:
        queue.enqueue(answer(*["x", 0.001] * 1000), id="busy")
        queue.enqueue(answer(5, "late"), id="quiet")
    times = [time for time, _ in flushes]
    assert min(b - a for a, b in itertools.pairwise(times[:-1])) > 0.032
    assert 28 < len(flushes) < 36  # and none in the four silent seconds
    updates = [update for _, batch in flushes for update in batch]
    busy = [update for update in updates if update.id == "busy"]
    assert shown(chunk for update in busy for chunk in update.chunks) == "x" * 1000
    assert all(sum(type(chunk) is Text for chunk in update.chunks) <= 1 for update in busy)
    assert len(updates) - len(busy) <= 3
    assert (updates[-1].status, updates[-1].chunks[-1]) == ("done", Done())


async def test_irregular_text_waits_one_tick_at_most():
    chance, sent, flushed = random.Random(1), [], []

    async def source():
        for _ in range(500):
            await anyio.sleep(chance.expovariate(30))
            sent.append(anyio.current_time())
            yield Text("x")
        await anyio.sleep(1)
        yield Done()

    def on_flush(updates):
        flushed.extend(anyio.current_time() for _ in shown(updates[0].chunks))

    await finished(source, on_flush=on_flush)
    assert max(late - early for early, late in zip(sent, flushed, strict=True)) < 0.036
    assert min(b - a for a, b in itertools.pairwise(sorted(set(flushed)))) > 0.032


async def test_a_lone_first_token_does_not_wait_for_the_tick():
    began, arrivals = anyio.current_time(), []

    def on_flush(updates):
        if updates[0].chunks:
            arrivals.append(anyio.current_time() - began)

    await finished(answer(0.5, "x", 1), on_flush=on_flush)
    assert arrivals[0] == pytest.approx(0.5, abs=0.001)


async def test_a_slow_flush_coalesces_and_holds_up_no_stream():
    batches, began = [], anyio.current_time()

    async def on_flush(updates):
        await anyio.sleep(1)
        batches.append(updates[0])

    async with StreamQueue(on_flush=on_flush) as queue:
        await queue.enqueue(answer(*["x", 0.01] * 150)).wait()
        assert anyio.current_time() - began < 1.6
    assert len(batches) <= 3 and batches[-1].status == "done"
    assert shown(chunk for update in batches for chunk in update.chunks) == "x" * 150


async def test_an_exception_aborts_the_streams_and_still_flushes():
    updates = []
    with pytest.raises(ZeroDivisionError):
        async with StreamQueue(1, on_flush=updates.extend) as queue:
            streams = [queue.enqueue(answer("x", 100)) for _ in range(2)]
            await anyio.sleep(1)
            raise ZeroDivisionError
    assert (
        [stream.status for stream in streams] == [update.status for update in updates[-2:]] == ["aborted"] * 2
    )


@pytest.mark.parametrize("name", ["on_done", "on_chunk", "on_flush", "on_error"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_callback_bug_propagates_and_is_not_retried(name, is_async):
    def bug(*args):
        raise ConnectionError("in the callback")

    async def async_bug(*args):
        bug()

    called = []
    with pytest.raises(ConfigError if (name, is_async) == ("on_chunk", True) else ConnectionError):
        async with StreamQueue(**{name: async_bug if is_async else bug}) as queue:
            stream = queue.enqueue(resumable(noting(called, "once", "x")))
            queue.enqueue(script(KeyError()))
    assert not called or (called == ["once"] and stream.error is None)


async def test_async_callbacks_finish_inside_the_block_and_may_enqueue():
    texts = []

    async def on_done(stream):
        await anyio.sleep(1)
        texts.append(stream.text)
        if stream.text == "first":
            queue.enqueue(answer("second"))

    async with StreamQueue(on_done=on_done) as queue:
        queue.enqueue(answer("first"))
    assert texts == ["first", "second"]


async def test_finished_streams_are_not_kept_alive():
    async with StreamQueue(1, on_flush=len) as queue:
        queue.enqueue(answer(1))
        refs = [weakref.ref(queue.enqueue(source)) for source in (answer("x"), script(KeyError()), answer())]
        refs[-1]().abort()
        queue.enqueue(answer(100))
        await anyio.sleep(5)
        gc.collect()
        assert [ref() for ref in refs] == [None] * 3
        queue.abort_all()


async def test_a_stream_runs_in_the_context_of_whoever_enqueued_it():
    variable = contextvars.ContextVar("variable")

    async def source():
        yield Text(variable.get())
        variable.set("leaked")
        yield Done()

    async with StreamQueue(1) as queue:
        streams = []
        for value in "ab":
            variable.set(value)
            streams.append(queue.enqueue(source))
    assert [stream.text for stream in streams] == ["a", "b"]


async def test_break_closes_the_source():
    closed = []

    async def source():
        try:
            yield Text("x")
            await anyio.sleep(100)
        finally:
            closed.append(True)

    async with open_stream(source) as stream:
        async for _ in stream:
            break
    assert closed and stream.status == "aborted"


async def test_readers_catch_up_and_get_the_error():
    async with open_stream(script("a", "b", 2, "c", Error("no", retryable=False))) as stream:
        await anyio.sleep(1)
        seen = []
        with pytest.raises(Exception, match=r"^no$"):
            async for chunk in stream:
                seen.append(chunk)
    assert seen == [Text("ab"), Text("c")]


@pytest.mark.parametrize("first", [answer("old", 100), answer("old")])
async def test_restart_of_a_running_or_finished_stream(first):
    seen = []
    async with open_stream(
        in_turn(first, answer("new")), on_chunk=lambda _, chunk: seen.append(chunk)
    ) as stream:
        await anyio.sleep(1)
        stream.restart()
        await stream.wait()
    assert Rewind("") in seen
    assert shown(seen) == stream.result().text == "new"


async def test_restart_from_a_callback():
    async with StreamQueue(on_error=lambda stream: stream.restart()) as queue:
        stream = queue.enqueue(in_turn(script("old", KeyError()), answer("new")))
    assert stream.result().text == "new"


@pytest.mark.parametrize("when", [0, 0.1, 1.1])  # before its start, streaming, and backing off
async def test_cancellation_leaves_no_task(when, anyio_backend_name):
    before, streams = len(anyio.get_running_tasks()), []

    async def job():
        async with StreamQueue(on_flush=len) as queue:
            streams.append(queue.enqueue(resumable(script("x", 1, ConnectionError()))))

    with anyio.move_on_after(when):
        await job()
    if anyio_backend_name == "asyncio":
        task = asyncio.create_task(job())
        await asyncio.sleep(when)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert {stream.status for stream in streams} == {"aborted"}
    assert len(anyio.get_running_tasks()) == before


async def test_statistics():
    flaky = in_turn(script(ConnectionError()), answer("x", 2, Usage(3, 100)))
    async with StreamQueue(on_flush=len) as queue:
        queue.enqueue(answer(0.25, "x", 2, Usage(3, 100)))
        queue.enqueue(resumable(flaky))
    stats = queue.statistics()
    assert (stats.done, stats.retries, stats.usage) == (2, {"ConnectionLost": 1}, Usage(6, 200))
    assert stats.time_to_first_token.p50 == pytest.approx(0.25)
    assert stats.tokens_per_second.p99 == pytest.approx(50)
    assert stats.tick_lag.p99 < 0.001


async def test_a_stream_budget_stops_a_runaway_but_not_a_whole_answer():
    async with StreamQueue(budget=Budget(stream=10)) as queue:
        runaway = queue.enqueue(answer(*["x", 0.01] * 100))
        whole = queue.enqueue(answer("x", Usage(50, 1)))
    assert isinstance(runaway.error, BudgetExceeded) and runaway.text == "x" * 11
    assert whole.status == "done"


async def test_a_job_budget_leaves_the_rest_untried():
    called = []
    async with StreamQueue(1, budget=Budget(job=250)) as queue:
        streams = [queue.enqueue(noting(called, n, "x", Usage(50, 50))) for n in range(5)]
    assert called == [0, 1, 2]
    assert [stream.status for stream in streams] == ["done"] * 3 + ["error"] * 2
    assert streams[-1].error.fatal


async def test_a_stream_that_comes_after_a_drain_is_handed_over_unsent():
    async with StreamQueue() as queue:
        await queue.drain()
        stream = queue.enqueue(answer("a"))
    assert (stream.status, stream.attempts) == ("aborted", 0)
