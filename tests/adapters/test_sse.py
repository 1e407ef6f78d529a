"""Generic streams, and re-attaching."""

import json

import pytest

from streamkit_engine.adapters import OpenAIResponsesDecoder, SSEDecoder, SSEEvent, parse_sse
from streamkit_engine.chunks import (
    Approval,
    Citation,
    Diff,
    Done,
    Reasoning,
    Rewind,
    Text,
    ToolCallDelta,
    ToolCallReady,
    ToolCallStart,
    ToolProgress,
    ToolResult,
)
from tests.adapters.support import decode, fold, run, sse


@pytest.mark.anyio
async def test_parse_sse():
    body = "id: 1\nretry: 20\nevent: a\ndata: x\ndata\ndata:  y\n\n"
    body += "event: lost\n\ndata:a: b\n\nid\ndata: z\n\ndata: cut\n"
    assert [event async for event in parse_sse(list(body))] == [
        SSEEvent("a", "x\n\n y", "1", 20),
        SSEEvent("message", "a: b", "1"),
        SSEEvent("message", "z"),
    ]


def test_text_in_its_many_shapes():
    events = (
        "a",
        '"b"',
        {"delta": "c"},
        {"content": "d"},
        "42",
        b"event: text\ndata: e\n\nevent: log\ndata: no\n\n",
    )
    assert run(SSEDecoder(), *events, {"other": 1}, "[DONE]").text == "abcd42e"


def test_gateway_shapes():
    events = [
        {"type": "tool-call", "id": "a", "toolName": "f", "args": {"x": 1}, "status": "running"},
        {"type": "tool-result", "callId": "a", "result": 2, "elapsedMs": 500},
        {"type": "tool-call-start", "id": "b", "toolName": "g"},
        {"type": "tool-call-delta", "id": "b", "argsDelta": '{"y":1}'},
        {"type": "tool-call-ready", "id": "b"},
        {"type": "tool-result", "toolCallId": "b", "result": "no", "isError": True},
        {"type": "approval", "id": "p", "title": "Sure?"},
        {"type": "diff", "id": "d", "patch": "+x"},
        {"type": "citation", "sources": [{"url": "u"}]},
        {"type": "done", "summary": "ok", "finishReason": "length"},
    ]
    assert decode(SSEDecoder(), [sse(*events)]) == [
        ToolCallStart("a", "f"),
        ToolCallReady("a", "f", {"x": 1}),
        ToolProgress("a"),
        ToolResult("a", 2, elapsed=0.5),
        ToolCallStart("b", "g"),
        ToolCallDelta("b", '{"y":1}'),
        ToolCallReady("b", "g", {"y": 1}),
        ToolResult("b", "no", "no"),
        Approval("p", "Sure?"),
        Diff("d", patch="+x"),
        Citation([{"url": "u"}]),
        Done("length", "ok", "length"),
    ]


def test_a_map():
    assert decode(SSEDecoder(lambda event: Reasoning(event.data)), [sse("a", "[DONE]")]) == [
        Reasoning("a"),
        Done(),
    ]
    error = run(SSEDecoder(lambda event: 1 / 0), "a").error
    assert (error.kind, error.retryable) == ("SourceError", False)


def test_servers_that_hang_up():
    assert "done_on_close" in run(SSEDecoder(), "a").error.message
    assert decode(SSEDecoder(done_on_close=True), [sse("a")]) == [Text("a"), Done()]
    assert run(SSEDecoder(done_on_close=True), "a", b"data: b").error.kind == "Truncated"


def numbered(words):
    """`1a 2b` is the text `a` with id 1, then `b` with id 2; the id `-` is none."""
    return "".join(f"id: {id}\n" * (id != "-") + f"data: {text}\n\n" for id, text in words.split()).encode()


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        ("1a 2b", "3a 4d", "abad"),
        ("1a 2b", "2b 3c", "abc"),
        ("1a 2b", "1x 2y 3z", "xyz"),
        ("pa qb", "pa qb rc", "abc"),
        ("pa qb", "rc", "abc"),
        ("1a 2b", "-a -b -c", "abc"),
        ("pa qb", "ra sb", None),
        ("1a 2b", "-c", None),
    ],
)
def test_reattach(before, after, text):
    decoder = SSEDecoder()
    chunks = decoder.feed(numbered(before) + b"id: 9\ndata: half")
    assert decoder.cursor == before[-2]
    decoder.reattach()
    state = fold(chunks + decode(decoder, [numbered(after), sse("[DONE]")]))
    assert (state.text, state.error and state.error.retryable) == ((text, None) if text else ("ab", True))


def test_responses_reattach_and_polling():
    def delta(number, text):
        return {"type": "response.output_text.delta", "sequence_number": number, "delta": text}

    def stored(status, text):
        output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
        return json.dumps({"id": "r", "status": status, "output": output}).encode()

    def rejoined(*events):
        decoder = OpenAIResponsesDecoder()
        created = {"type": "response.created", "sequence_number": 0, "response": {"id": "r"}}
        chunks = decoder.feed(sse(created, delta(1, "a"), b'data: {"ty'))
        assert (decoder.response_id, decoder.cursor) == ("r", "1")
        decoder.reattach()
        return fold(chunks + decode(decoder, [sse(*events)]))

    assert rejoined(delta(1, "a"), delta(2, "b"), {"type": "response.completed"}).text == "ab"
    assert rejoined(stored("completed", "abc")).text == "abc"
    assert rejoined(stored("in_progress", "ab")).error.kind == "Truncated"
    assert rejoined(stored("completed", "other")).error.kind == "ProtocolError"


@pytest.mark.parametrize(
    ("events", "text"),
    [
        (["x =", " {}", ";", "{}"], "x = {};{}"),
        (["{}", {"text": "a"}, "{}", {"text": "b"}], "ab"),
        (['"a"', "{}", '"{}"'], "a{}"),
        (["a", b"event: ping\ndata: {}\n\n"], "a"),
    ],
)
def test_empty_braces_are_a_token_among_bare_text_and_else_a_keep_alive(events, text):
    assert run(SSEDecoder(), *events, "[DONE]").text == text


@pytest.mark.parametrize("ending", [["[DONE]"], [{"type": "done"}], []])
def test_the_end_of_a_reply_ends_the_calls_that_were_left_open(ending):
    arguments = {"whole": '{"x":1}', "half": '{"x":', "none": "", "ran": "{}", "runs": "{}"}
    events = [{"type": "tool-call-delta", "id": id, "argsDelta": text} for id, text in arguments.items()]
    events += [{"type": "tool-result", "callId": "ran", "result": 1}, {"type": "tool-progress", "id": "runs"}]
    state = run(SSEDecoder(done_on_close=True), *events, *ending)
    assert [(call.id, call.status, call.args, call.raw_args) for call in state.tool_calls] == [
        ("whole", "pending", {"x": 1}, None),
        ("half", "error", None, '{"x":'),
        ("none", "error", None, ""),
        ("ran", "success", None, None),
        ("runs", "executing", None, None),
    ]


def test_a_maps_open_call_is_ended_too_unless_it_was_taken_back():
    chunks = [ToolCallStart("a", "f"), Rewind(""), ToolCallStart("b", "f"), ToolCallDelta("b", "{}")]
    decoded = decode(SSEDecoder(lambda event: chunks), [sse("x", "[DONE]")])
    assert decoded == [*chunks, ToolCallReady("b", "f", {}), Done()]
