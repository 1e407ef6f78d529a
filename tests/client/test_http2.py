"""Multiplexing: when it is used, and what a broken connection costs."""

import logging
from collections import Counter
from functools import partial

import anyio
import pytest

from streamkit_engine import StreamQueue, Timeouts
from streamkit_engine.providers.curl import lanes
from tests.client.asking import client

pytestmark = pytest.mark.anyio


@pytest.fixture
def serve(simulator, certificate, monkeypatch):
    authority, server = certificate
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    monkeypatch.setattr(lanes, "_CROWD", 5)
    monkeypatch.setattr(lanes, "_WIDTH", 10)
    return partial(simulator, cert_file=server, http2=True, tokens=10, tokens_per_second=20)


async def flowing(queue, llm, prompts):
    streams = [queue.enqueue(llm.source(str(prompt)), id=str(prompt)) for prompt in prompts]
    while not all(stream.text for stream in streams):
        await anyio.sleep(0.005)
    return streams


def sharing(sim):
    return sorted(Counter(request.connection for request in sim.requests).values())


def all_right(sim, streams):
    return all(stream.result().text == sim.answer(stream.id) for stream in streams)


@pytest.mark.parametrize(
    ("streams", "http2", "offered", "shared"),
    [
        (5, None, True, [1] * 5),
        (25, None, True, [1] * 5 + [10, 10]),
        (25, None, False, [1] * 25),
        (25, False, True, [1] * 25),
        (5, True, True, [5]),
    ],
)
async def test_only_a_crowd_shares_connections_unless_told(serve, streams, http2, offered, shared):
    sim = serve(http2=offered, tokens=2000)
    async with client(sim, http2=http2) as llm, StreamQueue() as queue:
        streams = await flowing(queue, llm, range(streams))
        queue.abort_all()
    assert all(sim.answer(stream.id).startswith(stream.text) for stream in streams)
    assert sharing(sim) == shared


@pytest.mark.parametrize("how", ["reset", "goaway_and_close", "goaway"])
async def test_a_broken_connection_is_no_outage(serve, how, caplog):
    sim = serve(tokens=20)
    with caplog.at_level(logging.INFO, "streamkit"):
        async with client(sim, http2=True) as llm, StreamQueue() as queue:
            streams = await flowing(queue, llm, range(20))
            sim.disrupt(how, sim.requests[0].connection)
            streams += await flowing(queue, llm, range(20, 25))
    assert all_right(sim, streams)
    assert sum(stream.attempts - 1 for stream in streams) == (0 if how == "goaway" else 10)
    assert "endpoint.down" not in caplog.text


async def test_a_refused_stream_costs_no_attempt(serve):
    sim = serve()
    async with client(sim, http2=True) as llm, StreamQueue() as queue:
        streams = await flowing(queue, llm, range(2))
        sim.disrupt("refuse")
        streams += await flowing(queue, llm, range(2, 8))
    assert all_right(sim, streams)
    assert {stream.attempts for stream in streams} == {1}


async def test_a_stalled_connection_gets_no_new_streams(serve, monkeypatch):
    monkeypatch.setattr(lanes, "_SILENT", 0.3)
    sim = serve(tokens=20)
    async with client(sim, http2=True, timeouts=Timeouts(idle=1.5)) as llm, StreamQueue() as queue:
        stalled = await flowing(queue, llm, range(3))
        sim.disrupt("stall")
        await anyio.sleep(0.5)
        later = await flowing(queue, llm, range(3, 6))
    assert all_right(sim, stalled + later)
    assert [stream.attempts for stream in stalled + later] == [2, 2, 2, 1, 1, 1]


async def test_a_first_token_is_read_at_once_beside_flowing_streams(serve, monkeypatch):
    monkeypatch.setattr("streamkit_engine.providers.curl.reader.next_tick", lambda now: now + 3600)
    monkeypatch.setattr(lanes, "_WIDTH", 100)
    sim = serve(tokens=2000, tokens_per_second=100, first_token_delay=0.1)
    async with client(sim, http2=True) as llm, StreamQueue() as queue:
        await flowing(queue, llm, range(20))
        await anyio.sleep(0.1)
        with anyio.fail_after(10):
            await flowing(queue, llm, ["late"])
        queue.abort_all()
    assert sharing(sim) == [21]
