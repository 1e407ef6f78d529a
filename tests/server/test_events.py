import random
import socket

import anyio
import pytest
from tenacity import wait_none

from streamkit_engine import (
    Citation,
    Done,
    Error,
    Reasoning,
    Retry,
    Rewind,
    SSEClient,
    StreamState,
    Text,
    ToolCallReady,
    Usage,
    open_stream,
)
from streamkit_engine.errors import Aborted, ProviderError
from streamkit_engine.server import create_app
from tests.server.stage import BEARER, TOKEN, Reader, served, until

pytestmark = pytest.mark.anyio

ENTRY = [Reasoning("r"), Text("b"), ToolCallReady("c", "f", {}), Text("c"), Usage(1, 2)]


def sse_client(site):
    return SSEClient(site.url, headers=BEARER, retry=Retry(wait=wait_none()))


async def test_a_reader_cut_after_every_event_gets_each_chunk_once(site, puppets):
    await site.submit("a")
    await puppets["a"].say(Text("a"))
    reader = Reader(site, "a")
    await reader.take(1)
    await puppets["a"].say(*ENTRY)
    await puppets["a"].say(Text("d"), Usage(1, 2), Done())
    while reader.last_id != "end":
        await reader.take(1)
    assert reader.chunks == [Text("a"), *ENTRY[:-1], Text("d"), Usage(2, 4), Done()]
    again = await site.get("/v1/streams/a/events", headers={"Last-Event-ID": "end"})
    assert again.status_code == 204


async def test_a_reader_cut_inside_a_state_that_has_since_changed_is_rewound(site, puppets):
    await site.submit("a")
    await puppets["a"].say(*ENTRY)
    reader = Reader(site, "a")
    await reader.take(2)
    await puppets["a"].say(Text("d"), Done())
    await site.row("a", "done")
    while reader.last_id != "end":
        state = await reader.take(1)
    assert Rewind("") in reader.chunks
    assert (state.text, state.reasoning, len(state.tool_calls), state.usage) == ("bcd", "r", 1, Usage(1, 2))


async def test_readers_that_hop_between_servers_at_random_hold_the_exact_state(site, service, puppets):
    chance, truth = random.Random(7), StreamState()

    async def write():
        for step in range(25):
            choices = [Text(f"t{step}\n"), Reasoning(f"r{step}"), Usage(0, 1), Citation([{"url": str(step)}])]
            chunks = chance.choices(choices, k=chance.randint(1, 5))
            if step % 8 == 7:
                chunks.insert(1, Rewind(truth.text[:5], truth.reasoning[:3]))
            truth.apply(chunks)
            await puppets["a"].say(*chunks)
        truth.apply([Done()])
        await puppets["a"].say(Done())

    async def read(reader, chance):
        while reader.last_id != "end":
            reader.site = chance.choice([site, other])
            await reader.take(chance.randint(1, 6))

    await site.submit("a")
    readers = [Reader(site, "a") for _ in range(8)]
    async with served(create_app(service, token=TOKEN)) as other, anyio.create_task_group() as group:
        group.start_soon(write)
        for seed, reader in enumerate(readers):
            group.start_soon(read, reader, random.Random(seed))
    for state in (reader.state for reader in readers):
        assert (state.mark(), state.attachments, state.usage) == (
            truth.mark(),
            truth.attachments,
            truth.usage,
        )


async def test_an_id_from_the_future_is_rewound_and_nonsense_is_refused(site, puppets):
    await site.submit("a")
    await puppets["a"].say(Text("a"), Done())
    await site.row("a", "done")
    reader = Reader(site, "a")
    reader.last_id = "9" * 25
    await reader.take()
    assert reader.chunks == [Rewind(""), Text("a"), Done()]
    assert (await site.get("/v1/streams/a/events", headers={"Last-Event-ID": "-1"})).status_code == 400


async def test_a_quiet_stream_gets_keep_alives_and_outlives_its_reader(site, puppets):
    await site.submit("a")
    async with site.stream("GET", "/v1/streams/a/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        await anext(line async for line in response.aiter_lines() if line == ": keep-alive")
    await until(lambda: not site.server.server_state.tasks)
    await puppets["a"].say(Text("still here"), Done())
    assert (await site.row("a", "done"))["text"] == "still here"


async def test_a_reader_that_does_not_read_holds_up_nobody_and_is_not_buffered_for(site, puppets):
    piece, pieces = "x" * 500_000, 24
    await site.submit("a")
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", site.base_url.port))
        head = f"GET /v1/streams/a/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
        stalled.sendall(head.encode())
        await until(lambda: len(site.server.server_state.connections) == 2)
        async with site.events("a") as events:
            for _ in range(pieces):
                await puppets["a"].say(Text(piece))
                assert (await anext(events))[1] == Text(piece)
        waiting = max(each.transport.get_write_buffer_size() for each in site.server.server_state.connections)
        assert 0 < waiting < 3 * len(piece)


async def test_our_client_reattaches_and_is_rewound(site, puppets):
    await site.submit("a")
    async with sse_client(site) as client, open_stream(client.source("/v1/streams/a/events")) as stream:
        await puppets["a"].say(Text("one two"))
        await until(lambda: stream.text == "one two")
        site.cut_connections()
        await puppets["a"].say(Text(" tree"))
        await until(lambda: stream.text == "one two tree")
        site.cut_connections()
        await puppets["a"].say(Rewind("one two "), Text("three"), Usage(4, 3), Done("length"))
        result = (await stream.wait()).result()
    assert (result.text, result.finish_reason, result.attempts) == ("one two three", "length", 3)
    assert (result.usage.input_tokens, result.usage.output_tokens) == (4, 3)


async def test_our_client_can_submit_and_read_in_one_request(site, puppets):
    async with sse_client(site) as client:
        async with open_stream(client.source("/v1/streams", json={"id": "a", "prompt": "a"})) as stream:
            await puppets["a"].say(Text("one"))
            await until(lambda: stream.text)
            site.cut_connections()
            await puppets["a"].say(Text(" two"), Done())
            await stream.wait()
        assert stream.result().text == "one two"


@pytest.mark.parametrize("expected", [Aborted, ProviderError])
async def test_a_bad_end_is_an_error_that_is_not_retried(site, puppets, expected):
    await site.submit("a")
    async with sse_client(site) as client, open_stream(client.source("/v1/streams/a/events")) as stream:
        await puppets["a"].say(Text("Half"))
        await until(lambda: stream.text)
        if expected is Aborted:
            await site.delete("/v1/streams/a")
        else:
            await puppets["a"].say(Error("overloaded", status=503, retryable=True))
        await stream.wait()
    assert (type(stream.error), stream.attempts, stream.text) == (expected, 1, "Half")
    late = await Reader(site, "a").take()
    assert (late.done, late.error.kind) == (None, expected.__name__)


async def test_our_client_does_not_take_a_repeated_word_for_a_replay(site, puppets):
    await site.submit("a")
    await site.submit("other")
    async with sse_client(site) as client, open_stream(client.source("/v1/streams/a/events")) as stream:
        await puppets["a"].say(Text("ha"))
        await until(lambda: stream.text)
        site.cut_connections()
        await puppets["other"].say(Text("so that the cursor jumps"))
        await puppets["a"].say(Text("ha"), Citation([]), Done())
        await stream.wait()
    assert (stream.result().text, stream.attempts) == ("haha", 2)


async def test_no_id_is_used_twice_however_often_a_reader_is_rewound(site, puppets):
    """A client may drop an event whose id it has seen, and a dropped rewind doubles the text."""
    await site.submit("a")
    await puppets["a"].say(*ENTRY)
    reader, ids = Reader(site, "a"), []
    for _ in range(8):
        await reader.take(1)
        ids.append(reader.last_id)
        await puppets["a"].say(Text("more"))
    assert reader.chunks.count(Rewind("")) > 1
    assert len(set(ids)) == len(ids)
