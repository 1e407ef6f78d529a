"""What every store must do."""

import random

import anyio
import pytest

from streamkit_engine import (
    Citation,
    Done,
    Error,
    Reasoning,
    Rewind,
    Status,
    StreamState,
    Text,
    ToolCallDelta,
    ToolCallReady,
    ToolCallStart,
    ToolResult,
    Usage,
)
from streamkit_engine.journal import Claim, Entry

pytestmark = pytest.mark.anyio


def entry(id, *chunks, status=Status.STREAMING, attempts=1, deltas=0, memo=None):
    return Entry(id, list(chunks), status, attempts, deltas, memo)


def state_of(pairs):
    return StreamState(chunk for _, each in pairs for chunk in each.chunks)


async def test_a_claimed_stream_is_pending(store):
    assert list(await store.claim([Claim("a", {"q": 1}), Claim("b", None)])) == [None, None]
    record = await store.get("a")
    assert (record.request, record.entry.status, record.entry.chunks) == ({"q": 1}, "pending", [])
    assert (await store.counts())[Status.PENDING] == 2
    assert await store.get("unknown") is None
    assert not await store.read("unknown")


async def test_entries_fold_into_one_that_outlives_the_store(open_store):
    async with open_store() as store:
        await store.claim([Claim("a", "q"), Claim("b", "q")])
        assert not await store.write([entry("a", Text("Hel"), memo={"x": 1, "y": 1}), entry("b", Text("B"))])
        await store.write([entry("a", Text("lo"), Usage(3, 4), attempts=2, deltas=7, memo={"y": [2]})])
    async with open_store() as store:
        [found] = await store.claim([Claim("a", "q")])
    assert found == entry("a", Text("Hello"), Usage(3, 4), attempts=2, deltas=7, memo={"x": 1, "y": [2]})


async def test_requests_compare_by_meaning_and_keep_their_order(store):
    await store.claim([Claim("a", {"z": 1, "a": {"y": 1.0, "b": True}})])
    await store.write([entry("a", Text("kept"), Done(), status=Status.DONE)])
    [found] = await store.claim([Claim("a", {"a": {"b": True, "y": 1}, "z": 1})])
    assert found.chunks == [Text("kept"), Done()]
    request = (await store.get("a")).request
    assert (list(request), list(request["a"])) == (["z", "a"], ["y", "b"])


@pytest.mark.parametrize("again", [Claim("a", {"n": True}), Claim("a", {"n": 1}, fresh=True)])
@pytest.mark.parametrize("ending", [[], [Done()]])
async def test_another_request_or_a_fresh_claim_starts_afresh(open_store, again, ending):
    async with open_store() as store:
        await store.claim([Claim("a", {"n": 1})])
        status = Status.DONE if ending else Status.STREAMING
        await store.write([entry("a", Text("old"), Usage(1, 1), *ending, status=status, memo={"k": 1})])
        before = await store.read("a")
        assert list(await store.claim([again])) == [None]
        await store.write([entry("a", Text("new"))])
        later = await store.read("a", before[-1][0])
        assert type(later[0][1].chunks[0]) is Rewind
        assert later[0][0] > before[-1][0]
        assert state_of([*before, *later]).text == "new"
    async with open_store() as store:
        record = await store.get("a")
    assert (record.request, record.entry.chunks) == (again.request, [Text("new")])
    assert not record.entry.memo


async def test_a_reader_who_keeps_up_is_never_rewound(store):
    await store.claim([Claim("a", None)])
    seen = list(await store.read("a"))
    for chunk in (Text("one "), Text("two"), Usage(1, 2), Done()):
        await store.write([entry("a", chunk, status=Status.DONE if chunk == Done() else Status.STREAMING)])
        seen += await store.read("a", seen[-1][0] if seen else 0)
    chunks = [chunk for _, each in seen for chunk in each.chunks]
    assert chunks == [Text("one "), Text("two"), Usage(1, 2), Done()]
    assert (await store.get("a")).cursor == seen[-1][0]
    assert not await store.read("a", seen[-1][0])


def random_chunks(chance, state):
    call = f"call-{chance.randrange(10**6)}"
    return chance.choice(
        [
            [Text(chance.choice(["a", "é ", "\n", "😀"]))],
            [Text("b"), Reasoning("hm")],
            [Usage(chance.randrange(9), chance.randrange(9))],
            [ToolCallStart(call, "f"), ToolCallDelta(call, "{")],
            [ToolCallStart(call, "f"), ToolCallReady(call, "f", {"n": 2**70}), ToolResult(call, [None])],
            [Citation([{"url": "u"}])],
            [Rewind(state.text[: len(state.text) // 2], state.reasoning)],
        ]
    )


def outcome(state):
    return state.text, state.reasoning, state.tool_calls, state.attachments, state.usage, state.done


@pytest.mark.parametrize("seed", range(3))
async def test_a_stream_replays_from_any_cursor_even_after_reopening(open_store, seed):
    chance, state = random.Random(seed), StreamState()
    history, moments = [], {0: 0}

    async def check(store):
        for cursor, length in moments.items():
            later = [chunk for _, each in await store.read("a", cursor) for chunk in each.chunks]
            assert outcome(StreamState(history[:length] + later)) == outcome(state)

    for last in (False, True):
        async with open_store() as store:
            await store.claim([Claim("a", None), Claim("other", None)])
            await check(store)
            for step in range(25):
                ends = last and step == 24
                chunks = [Done()] if ends else random_chunks(chance, state)
                state.apply(chunks)
                history += chunks
                status = Status.DONE if ends else Status.STREAMING
                await store.write([entry("other", Text("x")), entry("a", *chunks, status=status)])
                cursor = (await store.get("a")).cursor
                assert cursor > max(moments)
                moments[cursor] = len(history)
            await check(store)
    async with open_store() as store:
        await check(store)


async def test_a_failed_stream_that_runs_again_no_longer_holds_its_error(store):
    await store.claim([Claim("a", None)])
    await store.write([entry("a", Text("par"), Error("no"), status=Status.ERROR)])
    [found] = await store.claim([Claim("a", None)])
    assert found.chunks == [Text("par"), Error("no")]
    await store.write([entry("a", Text("t"), attempts=2)])
    assert (await store.get("a")).entry.chunks == [Text("part")]


async def test_listing_pages_through_streams_by_status(store):
    ids = [f"s{number}" for number in range(450)]
    await store.claim([Claim(id, None) for id in ids])
    await store.write([entry(id, Done(), status=Status.DONE, attempts=3) for id in ids[::3]])

    async def listed(status):
        found = []
        while page := await store.list(status=status, after=found[-1].id if found else None, limit=70):
            assert len(page) <= 70
            found += page
        return found

    assert sorted(each.id for each in await listed(None)) == sorted(ids)
    done = await listed(Status.DONE)
    assert sorted(each.id for each in done) == sorted(ids[::3])
    assert {(each.status, each.attempts) for each in done} == {("done", 3)}
    assert {status: n for status, n in (await store.counts()).items() if n} == {"done": 150, "pending": 300}


async def test_listing_goes_newest_first_and_searches_ids(store):
    ids = [f"s{number}" for number in range(2100)] + ["50%", "a.c", "É"]
    await store.claim([Claim(id, None) for id in ids])
    await store.write([entry("s1205", Done(), status=Status.DONE)])

    async def listed(**options):
        return [each.id for each in await store.list(newest_first=True, **options)]

    assert await listed(limit=4) == ids[:-5:-1]
    assert await listed(after="s2", limit=4) == ["s1", "s0"]
    assert await listed(containing="205", after="s2050") == ["s1205", "s205"]
    assert await listed(containing="205", limit=2) == ["s2059", "s2058"]
    assert await listed(containing="205", status=Status.DONE) == ["s1205"]
    assert [await listed(containing=text) for text in ("%", ".", "É", "S")] == [["50%"], ["a.c"], ["É"], []]


async def test_reading_is_possible_while_writes_are_under_way(store):
    await store.claim([Claim("a", None)])
    texts = []

    async def follow():
        seen = []
        while not (seen and seen[-1][1].status.finished):
            seen += await store.read("a", seen[-1][0] if seen else 0)
            await anyio.sleep(0.001)
        texts.append(state_of(seen).text)

    async with anyio.create_task_group() as group:
        for number in range(40):
            if number % 10 == 0:
                group.start_soon(follow)
            await store.write([entry("a", Text(f"{number},"))])
        await store.write([entry("a", Done(), status=Status.DONE)])
    assert texts == ["".join(f"{number}," for number in range(40))] * 4


async def test_odd_values_from_a_source_are_kept(open_store):
    odd = [Text("half \ud83d \0"), Done(summary={"not": "text"})]
    async with open_store() as store:
        await store.claim([Claim("a/{b} é", "\ud83d"), Claim("tool", None)])
        await store.write(
            [entry("a/{b} é", *odd, status=Status.DONE), entry("tool", ToolResult("c", range(2)))]
        )
    async with open_store() as store:
        assert (await store.claim([Claim("a/{b} é", "\ud83d")]))[0].chunks == odd
        assert StreamState((await store.get("tool")).entry.chunks).tool_calls[0].result == "range(0, 2)"
