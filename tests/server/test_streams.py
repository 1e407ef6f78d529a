import asyncio
from contextlib import AsyncExitStack
from urllib.parse import quote

import anyio
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.routing import Mount

from streamkit_engine import Approval, Done, Error, Text, ToolCallReady, Usage
from streamkit_engine.errors import JournalError
from streamkit_engine.journal import SQLiteJournal
from streamkit_engine.server import create_app
from streamkit_engine.workers import Job, LocalService, RedisService
from tests.server.stage import TOKEN, Reader, served, until

pytestmark = pytest.mark.anyio


async def test_a_submitted_stream_gives_the_row_of_run(site, puppets):
    await site.submit("a")
    await puppets["a"].say(Text("Hi"), Usage(3, 1), Done(model="some:model"))
    assert await site.row("a", "done") == {
        "id": "a",
        "status": "done",
        "text": "Hi",
        "reasoning": "",
        "tool_calls": [],
        "finish_reason": "stop",
        "usage": {"input_tokens": 3, "output_tokens": 1},
        "attempts": 1,
        "error": None,
        "model": "some:model",
    }


async def test_submit_is_idempotent_by_id(site):
    statuses = []

    async def post(prompt):
        statuses.append((await site.post("/v1/streams", json={"id": "a", "prompt": prompt})).status_code)

    async with anyio.create_task_group() as group:
        for _ in range(5):
            group.start_soon(post, "same")
    await post("other")
    assert sorted(statuses) == [200, 200, 200, 200, 201, 409]
    made = [(await site.post("/v1/streams", json={"prompt": str(n)})).json()["id"] for n in range(2)]
    assert made[0] != made[1]


async def test_bad_bodies_are_refused_with_their_cause(site):
    for body, cause in [
        (b"", "truncated"),
        (b"[]", "Expected `object`"),
        (b'{"prompt": "\xff"}', "utf-8"),
        (b'{"id": "a"}', "prompt or messages"),
        (b'{"prompt": "  "}', "not empty"),
        (b'{"prompt": "x", "messages": []}', "not both"),
        (b'{"messages": [{"content": "x"}]}', "message 1 has no role"),
        (b'{"prompt": "x", "model": "other"}', "unknown field `model`"),
        (b'{"prompt": "x", "params": {"api_base": "http://127.0.0.1:1"}}', "cannot set api_base"),
        (b'{"prompt": "x", "params": {"a": %b}}' % (b"[" * 20_000 + b"]" * 20_000), "recursion"),
        (b'{"prompt": "x", "params": {"a": %b}}' % (b"[" * 500 + b"]" * 500), "nested"),
        *[(b'{"prompt": "x", "id": "%b"}' % id, "an id is") for id in (b"", b"..", b"a/b", b"a\\n", b"a~1")],
        (b'{"prompt": "x", "id": "%b"}' % (b"a" * 129), "an id is"),
    ]:
        response = await site.post("/v1/streams", content=body)
        assert response.status_code == 400, body[:80]
        assert cause in response.json()["error"]["message"]
    assert (await site.get("/v1/streams")).json() == {"streams": [], "next": None}
    assert (await site.get(f"/v1/streams/{'a' * 513}")).status_code == 400


async def test_bodies_are_limited_whether_or_not_they_say_their_size(site):
    async def pieces():
        for _ in range(11):
            yield b" " * 10_000

    for content in (b" " * 100_001, pieces()):
        assert (await site.post("/v1/streams", content=content)).status_code == 413


async def test_abort_keeps_the_text_and_stops_the_source(site, puppets):
    await site.submit("a")
    await puppets["a"].say(Text("Half"))
    assert (await site.delete("/v1/streams/a")).json() == {"id": "a", "aborted": True}
    assert (await site.row("a", "aborted"))["text"] == "Half"
    await until(lambda: puppets["a"].sink.stopped)
    assert (await site.delete("/v1/streams/a")).json() == {"id": "a", "aborted": False}


@pytest.mark.parametrize("ending", ["error", "aborted"])
async def test_a_stream_that_did_not_finish_can_be_retried(site, service, puppets, ending):
    async def retried():
        return (await site.post("/v1/streams/a/retry")).json()["retried"]

    await site.submit("a")
    await puppets["a"].say(Text("Half"))
    assert not await retried()
    await (
        puppets["a"].say(Error("no", retryable=False)) if ending == "error" else site.delete("/v1/streams/a")
    )
    reader = Reader(site, "a")
    assert (await reader.take()).error
    await until(lambda: puppets["a"].sink.stopped)
    assert [await retried(), await retried()] == [True, False]
    await puppets["a"].say(Text(" and"))
    assert not [c for _, entry in await anext(service.follow("a")) for c in entry.chunks if type(c) is Error]
    assert (await reader.take(2)).error is None
    await puppets["a"].say(Text(" whole"), Done())
    assert (await reader.take()).text == "Half and whole"
    row = await site.row("a", "done")
    assert (row["text"], row["error"], row["attempts"], await retried()) == ("Half and whole", None, 2, False)


async def test_a_full_backlog_gets_a_429_and_a_stream_says_why_it_waits(store_url, puppets):
    async def post(id):
        return await site.post("/v1/streams", json={"id": id, "prompt": id})

    async with AsyncExitStack() as stack:
        if isinstance(store_url, str):
            service, why = await stack.enter_async_context(RedisService(store_url)), "no worker is running"
        else:
            store, why = await stack.enter_async_context(SQLiteJournal(store_url)), "the server is stopping"
            service = await stack.enter_async_context(LocalService(store, puppets))
            await service.drain()
        site = await stack.enter_async_context(served(create_app(service, token=TOKEN, max_pending=3)))
        answers = await asyncio.gather(*map(post, "abcdef"))
        assert sorted(each.status_code for each in answers) == [201] * 3 + [429] * 3
        accepted, refused = (min(answers, key=lambda each: each.status_code * way) for way in (1, -1))
        assert "limit of 3" in refused.text and refused.headers["retry-after"]
        chat = {"id": "chat", "messages": [{"role": "user", "parts": [{"type": "text", "text": "Hi"}]}]}
        assert (await site.post("/v1/chat", json=chat)).status_code == 429
        id = accepted.json()["id"]
        assert (accepted.json()["waiting"], (await site.row(id, "pending"))["waiting"]) == (why, why)
        assert (await post(id)).status_code == 200
        await site.delete(f"/v1/streams/{id}")
        assert (await post("later")).status_code == 201


async def test_a_full_redis_is_named(redis_server):
    async with RedisService(redis_server.url) as service, served(create_app(service, token=TOKEN)) as site:
        service.store.link.max_wait_for_room = 0
        redis_server.command("CONFIG", "SET", "maxmemory", 1)
        response = await site.post("/v1/streams", json={"prompt": "x"})
        assert (response.status_code, "is full" in response.text) == (503, True)
        assert (await site.get("/v1/overview")).json()["trouble"] == "Redis is full"


async def test_streams_that_wait_for_approval_are_counted_and_listed(site, puppets):
    async def listed():
        query = {"awaiting_approval": True, "order": "newest"}
        return [each["id"] for each in (await site.get("/v1/streams", params=query)).json()["streams"]]

    async def both():
        return await listed() == ["c", "a"]

    for id in "abc":
        await site.submit(id)
        await puppets[id].say(Text("Hi") if id == "b" else Approval("p", "Pay?"))
    await until(both)
    assert (await site.get("/v1/overview")).json()["workers"][0]["awaiting_approval"] == 2
    assert "approval" in (await site.row("a", "streaming"))["waiting"]


async def test_an_unknown_stream_is_a_404(site):
    reads = [("GET", path) for path in ("", "/events", "/approvals", "/details", "/request")]
    for method, path in [*reads, ("DELETE", ""), ("POST", "/retry")]:
        assert (await site.request(method, f"/v1/streams/none{path}")).status_code == 404


@pytest.mark.parametrize("id", ["a/b", "a/events", "/é/", "a%2Fb"])
async def test_a_program_may_choose_an_id_with_a_slash(site, service, puppets, id):
    await site.submit("a")
    await service.submit(id, Job([{"role": "user", "content": id}]))
    await puppets[id].say(Text("Hi"), Approval("p/q", "Pay?"))
    path = f"/v1/streams/{quote(id, safe='')}"
    assert (await site.get(path)).json()["id"] == id
    assert (await site.post(f"{path}/approvals/p%2Fq", json={"approved": True})).status_code == 204
    assert (await site.delete(path)).json() == {"id": id, "aborted": True}
    assert '"delta":"Hi"' in (await site.get(f"{path}/events")).text


async def test_a_mounted_app_asks_its_host_about_the_whole_id(service):
    await service.submit("ann/events", Job([{"role": "user", "content": "Hi"}]))
    app = create_app(service, authorize=lambda request, action, id: id == "ann/events")
    async with served(Starlette(routes=[Mount("/{tenant}/llm", app)]), "/é/llm") as site:
        assert (await site.get("/v1/streams/ann%2fevents")).json()["id"] == "ann/events"
        assert (await site.get("/v1/streams/ann/events")).status_code == 403


async def test_an_approval_is_answered_once_and_only_after_it_is_asked(site, puppets):
    async def answer(approved):
        return (await site.post("/v1/streams/a/approvals/p", json={"approved": approved})).status_code

    await site.submit("a")
    assert await answer(True) == 404
    await puppets["a"].say(ToolCallReady("c", "pay", {"sum": 5}), Approval("p", "Pay?", "c"))
    call = {"id": "c", "name": "pay", "args": {"sum": 5}}
    asked = await site.get("/v1/streams/a/approvals")
    assert asked.json() == {"approvals": [{"id": "p", "title": "Pay?", "call": call}]}
    assert [await answer("yes"), await answer(False), await answer(True)] == [400, 204, 409]
    assert (await until(lambda: puppets["a"].sink.memo.get("approval:p")))["approved"] is False
    assert (await site.get("/v1/streams/a/approvals")).json() == {"approvals": []}


async def test_of_opposite_answers_at_once_only_the_one_that_stands_is_accepted(site, service, puppets):
    async def slow_tell(*args, tell=service.tell):
        await anyio.sleep(0.1)
        return await tell(*args)

    async def answer(approved):
        response = await site.post("/v1/streams/a/approvals/p", json={"approved": approved})
        codes.append((response.status_code, approved))

    codes, service.tell = [], slow_tell
    await site.submit("a")
    await puppets["a"].say(Approval("p", "Pay?"))
    async with anyio.create_task_group() as group:
        for approved in (False, True) * 3:
            group.start_soon(answer, approved)
    stands = (await until(lambda: puppets["a"].sink.memo.get("approval:p")))["approved"]
    assert {approved for code, approved in codes if code == 204} == {stands}
    assert codes.count((409, not stands)) == 3


async def test_params_may_only_shape_the_answer(site):
    for name in ("model", "Model", "headers", "context_window_fallbacks", "aws_role_name", "conversation"):
        response = await site.post("/v1/streams", json={"prompt": "x", "params": {name: "other"}})
        assert (response.status_code, f"cannot set {name}" in response.text) == (400, True)
    for params in ({"service_tier": "priority"}, {"tools": [{"type": "file_search"}]}):
        assert (await site.post("/v1/streams", json={"prompt": "x", "params": params})).status_code == 400
    assert (await site.get("/v1/streams")).json()["streams"] == []
    params = {"temperature": 0, "max_tokens": 5, "system": "Be brief."}
    assert (await site.post("/v1/streams", json={"prompt": "x", "params": params})).status_code == 201


async def test_listing_pages_and_filters(site, puppets):
    for id in "abcde":
        await site.submit(id)
    await puppets["c"].say(Error("no", retryable=False))
    await site.row("c", "error")
    pages, query = [], {"limit": 2, "after": ""}
    while query["after"] is not None:
        page = (await site.get("/v1/streams", params=query)).json()
        pages.append("".join(each["id"] for each in page["streams"]))
        query["after"] = page["next"]
    assert pages == ["ab", "cd", "e"]
    assert (await site.get("/v1/streams?after=e")).json() == {"streams": [], "next": None}
    assert (await site.get("/v1/streams?after=expired")).status_code == 404  # not the end of the list
    failed = (await site.get("/v1/streams?status=error")).json()["streams"]
    assert failed == [{"id": "c", "status": "error", "attempts": 1}]
    for query in ("limit=0", "limit=1001", "limit=x", "status=lost", "state=done"):
        assert (await site.get(f"/v1/streams?{query}")).status_code == 400


async def test_prometheus_reads_the_metrics(site, puppets):
    await site.submit("a")
    await puppets["a"].say(Text("Hi"), Usage(3, 7))
    puppets["a"].sink.retrying(Error("cut", "ConnectionLost").exception())
    await puppets["a"].say(Text("!"), Done())

    async def counted():
        families = text_string_to_metric_families((await site.get("/metrics")).text)
        found = {(s.name, s.labels.get("status")): s.value for family in families for s in family.samples}
        return found.items() >= {
            (("streamkit_streams", "done"), 1),
            (("streamkit_streams", "error"), 0),
            (("streamkit_workers", None), 1),
            (("streamkit_output_tokens_total", None), 7),
            (("streamkit_retries_total", None), 1),
        }

    assert await until(counted)


async def test_health_follows_the_store_and_does_not_quote_it(site, service, monkeypatch):
    async def broken(**options):
        raise JournalError("/private/path")

    assert (await site.get("/health")).json() == {"status": "ok"}
    monkeypatch.setattr(service.store, "list", broken)
    response = await site.get("/health")
    assert response.status_code == 503
    assert "private" not in response.text
    monkeypatch.setattr(service.store, "list", lambda **options: anyio.sleep_forever())
    monkeypatch.setattr("streamkit_engine.server.monitor._HEALTH_WAIT", 0.01)
    assert (await site.get("/health")).status_code == 503


async def test_a_label_moves_and_goes_with_its_stream(redis_url):
    async with RedisService(redis_url, retention=0.01) as service:
        for id in ("old", "new"):
            await service.submit(id, Job([{"role": "user", "content": id}]))
            await service.store.label("chat", id)
        for id, left in [("old", "new"), ("new", None)]:
            await service.abort(id)

            async def expired(id=id):
                return id not in [each.id for each in await service.store.list()]

            await until(expired)
            assert await service.store.labelled("chat") == left
