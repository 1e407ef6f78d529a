"""What is particular to the Redis store: fences, repeated writes, lost data and retention."""

import asyncio
import subprocess
import sys
import time
import traceback

import anyio
import pytest

from streamkit_engine import ConfigError, Done, Rewind, Source, Status, StreamQueue, StreamState, Text
from streamkit_engine.errors import JournalError, TakenOver
from streamkit_engine.journal import Claim, Entry, RedisJournal

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def entry(*chunks, status=Status.STREAMING, id="a"):
    return Entry(id, list(chunks), status, 1, 0)


def text_of(pairs):
    return StreamState(chunk for _, each in pairs for chunk in each.chunks).text


async def test_only_the_last_to_claim_can_write(redis_url):
    async with RedisJournal(redis_url) as first, RedisJournal(redis_url) as second:
        await first.claim([Claim("a", 1), Claim("b", 1)])
        await first.write([entry(Text("one "))])
        [found] = await second.claim([Claim("a", 1)])
        assert found.chunks == [Text("one ")]
        late = [entry(Text("late"), Done(), status=Status.DONE), entry(Text("B"), id="b")]
        assert list(await first.write(late)) == ["a"]
        assert not await second.write([entry(Text("two"))])
        assert (text_of(await first.read("a")), text_of(await first.read("b"))) == ("one two", "B")
        assert (await first.counts())[Status.DONE] == 0


async def test_a_stream_that_was_taken_over_never_gets_past_persist(redis_url):
    acted = []

    class Acts(Source):
        async def run(self, sink):
            await other.claim([Claim("a", None)])
            await sink.persist()
            acted.append(True)

    async with (
        RedisJournal(redis_url) as journal,
        RedisJournal(redis_url) as other,
        StreamQueue(journal=journal) as queue,
    ):
        stream = queue.enqueue(Acts(), id="a")
    assert isinstance(stream.error, TakenOver)
    assert not acted


class Relay:
    """Passes bytes to Redis and back. `on_reply`, once set, decides the fate of the next reply."""

    def __init__(self, port):
        self.port, self.on_reply = port, None

    async def serve(self, client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)

        async def pump(source, sink, replies):
            while data := await source.read(65536):
                if replies and (hook := self.on_reply):
                    self.on_reply = None
                    if not await hook():
                        break
                sink.write(data)
            sink.close()

        await asyncio.gather(pump(client_reader, writer, False), pump(reader, client_writer, True))


@pytest.fixture
async def relay(redis_server):
    relay = Relay(redis_server.port)
    async with await asyncio.start_server(relay.serve, "127.0.0.1", 0) as server:
        relay.url = f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield relay


async def test_a_write_whose_answer_is_lost_counts_once(relay):
    async def lose():
        return False

    async with RedisJournal(relay.url) as journal:
        await journal.claim([Claim("a", None)])
        for each in (entry(Text("one ")), entry(Text("two"), Done(), status=Status.DONE)):
            relay.on_reply = lose
            assert not await journal.write([each])
            assert relay.on_reply is None
            if not each.status.finished:
                cursor = (await journal.get("a")).cursor
        assert [each.chunks for _, each in await journal.read("a", cursor)] == [[Text("two"), Done()]]
        assert text_of(await journal.read("a")) == "one two"


async def test_an_answer_that_lay_waiting_is_not_taken_for_ownership(relay, redis_url):
    async def take_over_and_freeze():
        await other.claim([Claim("a", None)])
        time.sleep(1.05)
        return True

    async with RedisJournal(relay.url) as journal, RedisJournal(redis_url) as other:
        await journal.claim([Claim("a", None)])
        relay.on_reply = take_over_and_freeze
        assert list(await journal.write([entry(Text("x"))])) == ["a"]


@pytest.mark.parametrize("saved_after", [None, -1, 0, 1, 2])
async def test_a_writer_puts_back_what_redis_has_lost(redis_server, saved_after):
    async with RedisJournal(redis_server.url) as journal, anyio.create_task_group() as group:
        await journal.claim([Claim("a", {"q": 1})])
        if saved_after == -1:  # before the claim that we hold
            redis_server.command("SAVE")
        await journal.claim([Claim("a", {"q": 1})])
        for number, word in enumerate(["one ", "two "]):
            if saved_after == number:
                redis_server.command("SAVE")
            await journal.write([entry(Text(word))])
        if saved_after == 2:
            redis_server.command("SAVE")
        seen = await journal.read("a")
        redis_server.kill()
        group.start_soon(anyio.to_thread.run_sync, redis_server.start)
        assert not await journal.write([entry(Text("three"))])
        assert not await journal.write([entry(Text("."), Done(), status=Status.DONE)])
        record = await journal.get("a")
        assert (record.request, record.entry.chunks) == ({"q": 1}, [Text("one two three."), Done()])
        assert text_of([*seen, *await journal.read("a", seen[-1][0])]) == "one two three."
        assert [(each.id, each.status) for each in await journal.list()] == [("a", "done")]


async def test_a_reader_of_lost_text_is_rewound_when_another_writes_in_its_place(redis_server):
    async with RedisJournal(redis_server.url) as first, RedisJournal(redis_server.url) as second:
        await first.claim([Claim("a", None)])
        await first.write([entry(Text("The "))])
        redis_server.command("SAVE")
        await first.write([entry(Text("cat"))])
        seen = await first.read("a")
        redis_server.kill()
        redis_server.start()
        await second.claim([Claim("a", None)])
        for word in ("dog ", "barks ", "loudly"):
            await second.write([entry(Text(word))])
        assert list(await first.write([entry(Text(" purrs"))])) == ["a"]
        later = await first.read("a", seen[-1][0])
        assert later[0][1].chunks[0] == Rewind("")
        assert text_of([*seen, *later]) == "The dog barks loudly"


async def test_finished_streams_go_after_their_retention_and_stay_gone(redis_server):
    url = redis_server.url
    async with RedisJournal(url, retention=0.05) as journal, RedisJournal(url, retention=0.05) as frozen:
        await frozen.claim([Claim("a", None)])
        await journal.claim([Claim("a", None), Claim("running", None)])
        await journal.write([entry(Text("x"), Done(), status=Status.DONE)])
        await anyio.sleep(0.1)
        assert list(await frozen.write([entry(Text("late"))])) == ["a"]
        assert await journal.get("a") is None
        assert [each.id for each in await journal.list()] == ["running"]
        assert sum((await journal.counts()).values()) == 1
    assert not redis_server.command("KEYS", "*:a")


async def test_a_stream_is_read_from_its_snapshot_once_its_log_has_gone(redis_server):
    async with RedisJournal(redis_server.url) as journal:
        await journal.claim([Claim("a", None)])
        await journal.write([entry(Text("one "))])
        seen = await journal.read("a")
        await journal.write([entry(Text("two"), status=Status.ABORTED)])
        [log] = redis_server.command("KEYS", "streamkit:log:*")
        assert 0 < redis_server.command("TTL", log) <= 30
        redis_server.command("DEL", log)
        seen += await journal.read("a", seen[-1][0])
        assert text_of(seen) == "one two"
        await journal.claim([Claim("a", None)])
        await journal.write([entry(Text(" three"))])
        later = await journal.read("a", seen[-1][0])
        assert [chunk for _, each in later for chunk in each.chunks] == [Text(" three")]
        assert text_of(await journal.read("a")) == "one two three"
        assert redis_server.command("TTL", "streamkit:stream:a") == -1


async def test_another_version_and_a_lasting_outage_are_errors(redis_server):
    async with RedisJournal(redis_server.url, max_wait=0.2) as journal:
        redis_server.command("HSET", "streamkit:meta", "version", "2")
        with pytest.raises(JournalError, match="version 2"):
            async with RedisJournal(redis_server.url):
                pass
        redis_server.kill()
        with pytest.raises(JournalError, match=f"Redis at 127.0.0.1:{redis_server.port}"):
            await journal.counts()


@pytest.mark.parametrize(
    "shape",
    [
        "redis://:s3cret@127.0.0.1:{}",
        "redis://127.0.0.1:{}?password=s3cret",
        "redis://:s3cret/x@127.0.0.1:{}",
        "redis://:s3cret#x@127.0.0.1:{}",
        "redis://:s3cret?x@127.0.0.1:{}",
        "redis://127.0.0.1:{}?s3cret=1",
        "http://:s3cret@127.0.0.1:{}",
    ],
)
async def test_no_error_holds_the_password(redis_server, shape):
    redis_server.command("CONFIG", "SET", "requirepass", "another")
    with pytest.raises((ConfigError, JournalError)) as raised:
        async with RedisJournal(shape.format(redis_server.port)):
            pass
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


def test_trio_gets_a_clear_error(redis_url):
    async def enter():
        async with RedisJournal(redis_url):
            pass

    with pytest.raises(ConfigError, match="asyncio only"):
        anyio.run(enter, backend="trio")


@pytest.mark.parametrize("missing", ["redis", "docket"])
def test_a_missing_extra_says_what_to_install(missing):
    script = (
        f"import sys; sys.modules[{missing!r}] = None\n"
        "from streamkit_engine.workers import Job, LocalService; print('local works')\n"
        "from streamkit_engine.workers import RedisService"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.stdout == "local works\n"
    assert "ConfigError" in ended.stderr
    assert "pip install 'streamkit-engine[workers]'" in ended.stderr


@pytest.mark.parametrize("status", [Status.ERROR, Status.ABORTED])
async def test_a_stream_that_ends_as_it_did_before_is_finished_again(redis_server, status):
    async with RedisJournal(redis_server.url) as journal:
        for _ in range(2):
            await journal.claim([Claim("a", None)])
            await journal.write([entry(status=status)])
            assert [each.status for each in await journal.list()] == [status]
            assert redis_server.command("TTL", "streamkit:stream:a") > 0


async def test_a_stream_that_has_run_for_longer_than_the_retention_is_put_back(redis_server):
    async with RedisJournal(redis_server.url, retention=1) as journal:
        await journal.claim([Claim("a", None)])
        await anyio.sleep(1.05)  # on Redis's clock
        await journal.write([entry(Text("one "))])
        redis_server.command("FLUSHALL")
        assert not await journal.write([entry(Text("two"))])
        assert [each.id for each in await journal.list(status=Status.STREAMING)] == ["a"]
        assert text_of(await journal.read("a")) == "one two"


@pytest.mark.parametrize("id_is_used_again", [False, True])
async def test_every_label_goes_with_its_stream(redis_server, id_is_used_again):
    async with RedisJournal(redis_server.url, retention=0.01) as journal:
        await journal.claim([Claim("a", None), Claim("b", None)])
        for name, id in [("first", "a"), ("moved", "a"), ("", "a"), ("last", "a"), ("moved", "b")]:
            await journal.label(name, id)
        await journal.write([entry(Done(), status=Status.DONE)])
        while await journal.get("a"):
            await anyio.sleep(0.01)
        await (journal.claim([Claim("a", None)]) if id_is_used_again else journal.counts())
        found = [await journal.labelled(name) for name in ("first", "", "last", "moved")]
        assert found == [None, None, None, "b"]
        assert redis_server.command("HLEN", "streamkit:label-of") == 1
