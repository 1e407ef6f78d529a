"""Gemini's continuation tokens, and a background response whose cursor is dead."""

import itertools

import pytest
from tenacity import stop_after_attempt

from streamkit_engine import Retry, StreamQueue
from streamkit_engine.errors import Unfinished
from streamkit_engine.journal import SQLiteJournal
from tests.client.asking import ask, client
from tests.client.stub import refusal, sse, stub
from tests.scripts import finished

pytestmark = pytest.mark.anyio


def event(text, reason=None, token=None):
    return {
        "candidates": [
            {"content": {"parts": [{"text": text}]}, "finishReason": reason, "continuationToken": token}
        ]
    }


def by_token(replies):
    def reply(request):
        events = replies.get(request.body.get("continuationToken"))
        return (200, sse(*events)) if events else refusal("The token is not valid.")

    return reply


def tokens_sent(server):
    return [request.body.get("continuationToken") for request in server.requests]


@pytest.mark.parametrize("resume", ["auto", "restart"])
async def test_the_rest_is_asked_for_after_continuation_at_no_cost_in_attempts(resume):
    replies = {
        None: [event("one ", "CONTINUATION", "a")],
        "a": [event("", "CONTINUATION", "b")],
        "b": [event("two", "STOP")],
    }
    with stub(by_token(replies)) as server:
        stream = await ask(
            server, "gemini", {"max_tokens": 50}, resume=resume, retry=Retry(stop=stop_after_attempt(1))
        )
    assert (stream.result().text, stream.result().finish_reason) == ("one two", "stop")
    first = server.requests[0].body
    assert [request.body for request in server.requests[1:]] == [
        first | {"continuationToken": t} for t in "ab"
    ]


CUT = {None: [event("one ", token="a"), event("ten")], "a": [event("two", "STOP")]}


async def test_a_cut_goes_back_to_the_last_checkpoint():
    with stub(by_token(CUT)) as server:
        assert (await ask(server, "gemini")).result().text == "one two"
    assert tokens_sent(server) == [None, "a"]


async def test_the_next_process_goes_on_from_the_checkpoint(tmp_path):
    with stub(by_token(CUT)) as server:
        for on_retry in (lambda attempt: queue.hand_over("id")), None:
            async with (
                SQLiteJournal(tmp_path / "journal") as journal,
                client(server, "gemini", on_retry=on_retry) as llm,
                StreamQueue(journal=journal) as queue,
            ):
                stream = queue.enqueue(llm.source("hi"), id="id")
            assert tokens_sent(server) == ([None] if on_retry else [None, "a"])
    assert stream.result().text == "one two"


async def test_a_refused_token_means_asking_afresh_once():
    with stub(by_token({None: [event("one ", "CONTINUATION", "a")]})) as server:
        assert (await ask(server, "gemini")).error.status == 400
    assert tokens_sent(server) == [None, "a", None, "a"]


async def test_a_reply_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr("streamkit_engine.providers.routes._MOST_HOPS", 3)
    numbers = itertools.count()
    with stub(lambda _: (200, sse(event("", "CONTINUATION", f"t{next(numbers)}")))) as server:
        stream = await ask(server, "gemini")
    assert isinstance(stream.error, Unfinished) and stream.attempts == 4


@pytest.mark.parametrize(("empty", "posts"), [("stream=true", 1), ("/responses/", 2)])
async def test_an_empty_reattach_is_polled_or_else_asked_afresh(simulator, empty, posts):
    sim = simulator(faults=["eof"])
    with stub(lambda r: (200, b"") if r.method == "GET" and empty in r.path else None, sim) as server:
        async with client(server, "openai-responses") as llm:
            stream = await finished(llm.source("hi", background=True, store=True))
    assert stream.result().text == sim.answer("hi")
    assert sum("background" in request.body for request in server.requests) == posts
    assert sum("stream=true" in request.path for request in server.requests) == 1
