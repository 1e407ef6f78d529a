"""The fleet's policies must act on an endpoint's troubles, and on nothing else."""

import random

import anyio
import pytest
import trio.testing
from tenacity import stop_after_attempt

from streamkit_engine import Limits, Retry, StreamQueue, resumable
from streamkit_engine.errors import ProtocolError, ProviderError, RateLimited
from tests.scripts import answer, finished, script

pytestmark = pytest.mark.anyio


async def job(factories, concurrency=None, **options):
    limits = Limits()
    async with StreamQueue(concurrency) as queue:
        return [queue.enqueue(resumable(factory, limits=limits, **options)) for factory in factories]


@pytest.mark.parametrize("first_token", [0.1, 5])
async def test_prompts_that_always_fail_are_no_outage(first_token):
    poison, began = script(0.02, ProviderError("bad prompt", status=500)), anyio.current_time()
    streams = await job(answer(first_token, "a") if n % 10 else poison for n in range(300))
    assert {(type(stream.error), stream.attempts) for stream in streams[::10]} == {(ProviderError, 6)}
    assert anyio.current_time() - began < 17


async def test_a_run_of_refused_prompts_does_not_stop_the_others():
    flagged, began = script(0.02, ProviderError("flagged", status=403, retryable=False)), anyio.current_time()
    streams = await job(flagged if 5 <= n < 15 else answer(1, "a") for n in range(200))
    assert sum(stream.status == "done" for stream in streams) == 190
    assert anyio.current_time() - began < 4


async def test_streams_of_separate_queues_act_together_although_their_ids_are_equal():
    limits, began, streams = Limits(), anyio.current_time(), []

    def start():
        down = anyio.current_time() - began < 20
        return (script(0.02, ProviderError("down", status=503)) if down else answer("a"))()

    async def ask():
        streams.append(await finished(resumable(start, limits=limits)))

    async with anyio.create_task_group() as tasks:
        for _ in range(100):
            tasks.start_soon(ask)
    assert {stream.status for stream in streams} == {"done"}
    assert sum(stream.attempts for stream in streams) < 160


def test_limits_outlive_an_event_loop():
    source = resumable(answer("a"), limits=Limits())

    async def ask():
        with anyio.fail_after(5):
            assert (await finished(source)).text == "a"

    for start in 10_000, 0:  # each run of trio starts its clock somewhere else
        clock = trio.testing.MockClock(autojump_threshold=0)
        clock.jump(start)
        trio.run(ask, clock=clock)
    anyio.run(ask)


async def test_an_endpoint_that_only_ever_says_429_gets_few_requests():
    chance = random.Random(1)
    refusals = [script(chance.uniform(0.01, 0.05), RateLimited("busy")) for _ in range(20)]
    streams = await job(refusals, retry=Retry(stop=stop_after_attempt(2)))
    assert all("busy" in str(stream.error) for stream in streams)
    assert sum(stream.attempts for stream in streams) < 20 + 120 / 2 + 10  # one trial in two seconds


@pytest.mark.parametrize("concurrency", [1, 4])
async def test_a_wrong_address_ends_a_job_of_few_streams_at_a_time(concurrency):
    began = anyio.current_time()
    streams = await job([script(0.02, ProtocolError("<html>"))] * 100, concurrency)
    assert all("<html>" in str(stream.error) for stream in streams)
    assert anyio.current_time() - began < 17


async def test_a_long_outage_is_seen_one_stream_at_a_time():
    streams = await job([script(0.02, ProviderError("down", status=503))] * 100, 1)
    assert streams[-1].attempts == 0
