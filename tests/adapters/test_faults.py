"""What goes wrong in the bytes, for every format."""

import json
import random

import pytest

from streamkit_engine.adapters import (
    AISDKDecoder,
    AnthropicDecoder,
    GeminiDecoder,
    OpenAIDecoder,
    OpenAIResponsesDecoder,
    SSEDecoder,
)
from streamkit_engine.adapters.framing import SSEParser
from streamkit_engine.chunks import Text
from tests.adapters.support import FORMATS, chat, decode, fold, gemini, reply, run, split, sse

every_format = pytest.mark.parametrize("decoder", FORMATS)


@every_format
def test_a_cut_is_truncated_even_with_a_gateways_marker(decoder):
    first = sse(FORMATS[decoder][0]("Hi"))
    tails = [b"", first[:-9]] + [b"data: [DONE]\n\n"] * (decoder is not SSEDecoder)
    for tail in tails:
        state = run(decoder(), first + tail)
        assert (state.text, state.error.kind, state.error.retryable) == ("Hi", "Truncated", True)


@every_format
def test_a_late_error_is_classified_by_its_body(decoder):
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}
    for prefix in (b"", b"event: error\n"):
        state = run(decoder(), FORMATS[decoder][0]("Hi"), prefix, error)
        assert (state.text, state.error.kind, state.error.message) == ("Hi", "RateLimited", "Busy")


@every_format
@pytest.mark.parametrize(
    ("body", "kind", "quoted"),
    [
        (b"<html>\n<h1>Sign in</h1>", "ProtocolError", "Sign in"),
        (b"", "ProtocolError", "empty"),
        (b'{"hello": 1}', "ProtocolError", "hello"),
        (b'{\n"error": {"code": "invalid_api_key",\n"message": "Bad key"}}', "AuthFailed", "Bad key"),
        (b'{"detail": "No such route"}', "ProviderError", "No such route"),
        (b"[" * 100_000, "Truncated", "[[["),
    ],
    ids=["html", "empty", "json", "error", "detail", "nested"],
)
def test_a_wrong_body_is_quoted(decoder, body, kind, quoted):
    error = fold(decode(decoder(), split(body, random.Random(1), 7))).error
    assert error.kind == kind
    assert quoted in error.message


@pytest.mark.parametrize(
    ("decoder", "body"),
    [
        (OpenAIDecoder, {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}),
        (
            AnthropicDecoder,
            {"type": "message", "content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn"},
        ),
        (
            OpenAIResponsesDecoder,
            {
                "status": "completed",
                "output": [{"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}],
            },
        ),
        (GeminiDecoder, gemini("Hi", "STOP")),
        (GeminiDecoder, [gemini("H"), gemini("i", "STOP")]),
        (SSEDecoder, {"text": "Hi"}),
    ],
)
def test_a_whole_answer_is_that_answer(decoder, body):
    state = run(decoder(), json.dumps(body, indent=1).encode())
    assert (state.text, state.done.finish_reason) == ("Hi", "stop")


@every_format
@pytest.mark.parametrize(
    ("deltas", "text"),
    [
        (["a\ud83d", "\ude00b"], "a😀b"),
        (["a\ud83d", "b", "\ude00"], "a\ufffdb\ufffd"),
        (["end\ud83d"], "end\ufffd"),
        (["é\u2028\x85", "\n\ndata: x"], "é\u2028\x85\n\ndata: x"),
    ],
    ids=["pair", "orphans", "last", "separators"],
)
def test_unicode(decoder, deltas, text):
    events = reply(decoder, *deltas)
    raw = sse(
        *(
            json.dumps(event, ensure_ascii=False).encode(errors="backslashreplace").decode()
            for event in events
        )
    )
    for pieces in (events, split(raw, random.Random(2), 2)):
        state = fold(decode(decoder(), pieces))
        assert (state.text, state.error) == (text, None)


@every_format
def test_framing(decoder):
    body = b"\xef\xbb\xbf" + b"".join(
        b"".join(b"data:%s\r\n: note\r" % line for line in json.dumps(event, indent=1).encode().splitlines())
        + b"\r\n"
        for event in reply(decoder, "a", "b")
    )
    for at in range(len(body)):
        state = fold(decode(decoder(), [body[:at], body[at:]]))
        assert (state.text, state.error) == ("ab", None)


@every_format
def test_unknown_events_are_skipped_but_broken_ones_are_errors(decoder):
    first, *rest = reply(decoder, "a", "b")
    unknown = {"type": "novel", "delta": [1], "index": "x", "text": 5}
    state = run(decoder(), first | {"novel": 1}, unknown, b"event: novel\ndata: ???\n\nnovel: field\n", *rest)
    assert (state.text, state.error) == ("ab", None)
    assert run(decoder(), json.dumps(first)[:-3], *rest).error.kind == "ProtocolError"
    if decoder is not SSEDecoder:
        assert run(decoder(), FORMATS[decoder][0]({"a": 5}), *rest).error.kind == "ProtocolError"


@every_format
def test_keep_alives_are_not_progress(decoder):
    reader, delta = decoder(), FORMATS[decoder][0]
    assert reader.feed(sse(delta("a"), delta("b"))) == [Text("a"), Text("b")]
    before = reader.events
    assert (
        reader.feed(sse(b": wait\n\nevent: ping\n", {"type": "ping"}, {"type": "keepalive"}, delta(""))) == []
    )
    assert reader.events == before >= 2


@every_format
def test_limits(decoder):
    big = sse(FORMATS[decoder][0]("x" * 600))
    for pieces in ([big], [big[:400], big[400:-2]], [b"data: x\n"] * 600, [b"{\n"] * 600):
        assert "max_event_bytes" in fold(decode(decoder(max_event_bytes=500), pieces)).error.message
    assert fold(decode(decoder(max_reply_bytes=2000), [big] * 4)).error.kind == "TooLarge"


def fragment(arguments, name=None, **keys):
    return {**keys, "function": {"name": name, "arguments": arguments}}


A, B = ("f", {"a": 1}), ("f", {"b": 2})
FRAGMENTS = {
    "no index": ([fragment('{"a"', "f", id="x"), fragment(":1}"), fragment('{"b":2}', "f", id="y")], [A, B]),
    "always 0": (
        [fragment('{"a":1}', "f", id="x", index=0), fragment('{"b":2}', "f", id="y", index=0)],
        [A, B],
    ),
    "interleaved": (
        [fragment('{"a"', "f", index=1), fragment('{"b":2}', "f", index=2), fragment(":1}", index=1)],
        [A, B],
    ),
    "empty ids": (
        [fragment('{"a":1}', "f", id="", index=0), fragment('{"b":2}', "f", id="", index=0)],
        [A, B],
    ),
    "one id twice": (
        [fragment('{"a":1}', "f", id="x", index=0), fragment('{"b":2}', "f", id="x", index=1)],
        [A, B],
    ),
    "name repeated": (
        [fragment('{"a":"}', "f", index=0), fragment('{"}', "f", index=0)],
        [("f", {"a": "}{"})],
    ),
    "ids rotate": ([fragment('{"a"', "f", id="x", index=0), fragment(":1}", id="y", index=0)], [A]),
    "no arguments": ([fragment(None, "f", index=0), fragment("null", "g", index=1)], [("f", {}), ("g", {})]),
    "an object": ([fragment({"a": 1}, "f")], [A]),
    "not repaired": ([fragment('{"a":1', "f", index=0), fragment(",}", index=0)], [("f", None)]),
    "split pair": ([fragment('{"a":"\ud83d', "f"), fragment('\ude00"}')], [("f", {"a": "😀"})]),
}


@pytest.mark.parametrize("case", FRAGMENTS)
def test_tool_fragments(case):
    fragments, calls = FRAGMENTS[case]
    for groups in ([fragments], [[each] for each in fragments]):
        state = run(OpenAIDecoder(), *(chat(tool_calls=group) for group in groups), chat("stop"))
        assert [(call.name, call.args) for call in state.tool_calls] == calls
        assert state.done.finish_reason == "tool_calls"


def test_invented_ids_differ_between_replies():
    events = chat(tool_calls=[fragment("{}", "f")]), chat("stop")
    assert len({run(OpenAIDecoder(), *events).tool_calls[0].id for _ in range(3)}) == 3


@pytest.mark.parametrize("arguments", ['{"amount":125', ""])
def test_a_cut_call_never_has_arguments(arguments):
    item = {"type": "function_call", "call_id": "c", "name": "pay", "arguments": ""}
    streams = {
        OpenAIDecoder: ([chat(tool_calls=[fragment(arguments, "pay")])], [chat("length")]),
        AnthropicDecoder: (
            [
                {
                    "type": "content_block_start",
                    "content_block": {"type": "tool_use", "id": "c", "name": "pay", "input": {}},
                },
                {"type": "content_block_delta", "delta": {"partial_json": arguments}},
            ],
            [
                {"type": "content_block_stop"},
                {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}},
            ],
        ),
        OpenAIResponsesDecoder: (
            [
                {"type": "response.output_item.added", "item": item},
                {"type": "response.function_call_arguments.delta", "delta": arguments},
            ],
            [
                {
                    "type": "response.incomplete",
                    "response": {"incomplete_details": {"reason": "max_output_tokens"}},
                }
            ],
        ),
    }
    for decoder, (start, limit) in streams.items():
        cut = run(decoder(), *start)
        assert (cut.error.kind, cut.tool_calls[0].args) == ("Truncated", None)
        state = run(decoder(), *start, *limit)
        [call] = state.tool_calls
        assert (state.done.finish_reason, call.args, call.raw_args) == ("length", None, arguments)


def test_running_usage_does_not_vouch_for_a_cut_stream():
    events = [chat(content="x") | {"usage": {"completion_tokens": count}} for count in (1, 2)]
    state = run(OpenAIDecoder(), *events, "[DONE]")
    assert (state.error.kind, state.usage.output_tokens) == ("Truncated", 2)


@pytest.mark.parametrize(
    ("reasons", "complete"),
    [(["STOP"], False), (["STOP", "STOP"], False), ([None, "STOP"], True), (["MAX_TOKENS"], True)],
)
def test_gemini_is_complete_only_on_evidence(reasons, complete):
    decoder = GeminiDecoder()
    decoder.feed(sse(*(gemini("x", reason) for reason in reasons)))
    assert decoder.complete == complete
    assert run(decoder).done


def test_gemini_cut_after_a_repeated_stop():
    assert run(GeminiDecoder(), gemini("x", "STOP"), b'data: {"cand').error.kind == "Truncated"


def test_ai_sdk_reset_step_approvals_and_abort():
    def call(id):
        return {"type": "tool-input-available", "toolCallId": id, "toolName": "f", "input": {}}

    text, [finish] = FORMATS[AISDKDecoder]
    approval = {"type": "tool-approval-request", "approvalId": "ok", "toolCallId": "kept"}
    dropped = text("wrong"), call("lost"), {"type": "source-url", "url": "u"}, {"type": "reset-step"}
    state = run(
        AISDKDecoder(), text("a"), call("kept"), approval, {"type": "start-step"}, *dropped, text("b"), finish
    )
    assert (state.text, [each.id for each in state.tool_calls]) == ("ab", ["kept"])
    assert [each.call_id for each in state.attachments] == ["kept"]
    assert run(AISDKDecoder(), text("a"), {"type": "abort"}, finish).error.kind == "Truncated"
    assert run(AISDKDecoder(), b'0:"a"\n0:"b').error.kind == "Truncated"


def test_the_token_limit_cuts_only_the_last_call_of_an_unstreamed_anthropic_reply():
    calls = [{"type": "tool_use", "id": id, "name": "pay", "input": {"to": "bob"}} for id in "ab"]
    body = {"type": "message", "content": calls, "stop_reason": "max_tokens"}
    state = run(AnthropicDecoder(), json.dumps(body).encode())
    assert [(call.args, call.raw_args) for call in state.tool_calls] == [
        ({"to": "bob"}, None),
        (None, '{"to":"bob"}'),
    ]


def test_an_ai_sdk_call_that_never_ends_keeps_its_raw_arguments():
    def begun(id):
        return (
            {"type": "tool-input-start", "toolCallId": id, "toolName": "pay"},
            {"type": "tool-input-delta", "toolCallId": id, "inputTextDelta": '{"amount":125'},
        )

    whole = {"type": "tool-input-available", "toolCallId": "whole", "input": {"amount": 125}}
    events = *begun("reset"), {"type": "reset-step"}, *begun("whole"), whole, *begun("cut")
    state = run(AISDKDecoder(), *events, {"type": "finish", "finishReason": "length"})
    assert [(call.id, call.args, call.raw_args, call.status) for call in state.tool_calls] == [
        ("whole", {"amount": 125}, None, "pending"),
        ("cut", None, '{"amount":125', "error"),
    ]


@pytest.mark.parametrize("fields", [{"error": "boom"}, {"finish_reason": "error"}, {"finishReason": "error"}])
def test_a_done_event_that_reports_an_error_is_no_success(fields):
    error = run(SSEDecoder(), {"text": "a"}, {"type": "done", **fields}).error
    assert error.kind == "ProviderError"
    assert fields.get("error", "'error'") in error.message


def test_hanging_up_after_only_skipped_events_is_no_empty_success():
    error = run(SSEDecoder(done_on_close=True), chat(content="a")).error
    assert error.kind == "ProtocolError"
    assert "map" in error.message


def test_framing_is_the_same_by_the_event_and_by_the_byte():
    rng = random.Random(7)
    usual = [b"data: a\n\n", b"event: e\ndata: b\n\n", b"data: \n\n"]
    odd = [b"data: ", b"data:", b"event: e\n", b"event:  f\n", b"id: 1\n", b"\n", b"\r", b"x", b": c\n"]
    for _ in range(2000):
        parts = [rng.choice(usual), rng.choice(usual), *rng.sample(odd, 2)]
        reads = [b"".join(rng.choices(parts, [8, 2, 1, 1], k=rng.randint(1, 3))) for _ in range(6)]
        whole, bytewise = SSEParser(), SSEParser()
        expected = [frame for byte in b"".join(reads) for frame in bytewise.feed(bytes([byte]))]
        assert [frame for read in reads for frame in whole.feed(read)] == expected


def test_a_finish_reason_on_every_event_is_no_sign_of_the_end():
    decoder = OpenAIDecoder()
    chunks = decoder.feed(sse(chat("stop", content="a"), chat("stop", content="b")))
    assert not decoder.complete
    state = fold(chunks + decode(decoder, [sse(chat("stop", content="c"), "[DONE]")]))
    assert (state.text, state.done.finish_reason) == ("abc", "stop")


@pytest.mark.parametrize("rest", [[chat(content="b")], [chat("stop", content="b"), b'data: {"cho']])
def test_a_cut_in_what_follows_a_finish_reason(rest):
    assert run(OpenAIDecoder(), chat("stop", content="a"), *rest).error.kind == "Truncated"


@pytest.mark.parametrize(("texts", "cause"), [("a", "ended before"), ("abc", "several events")])
def test_a_stream_of_whole_messages_is_not_taken_for_its_first(texts, cause):
    events = [{"choices": [{"message": {"content": text}}]} for text in texts]
    assert cause in run(OpenAIDecoder(), *events).error.message


def whole_message(reason, **message):
    return {"choices": [{"message": message, "finish_reason": reason}]}


CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize("reason", ["error", "abort", "length", "content_filter"])
def test_a_closing_stop_does_not_hide_why_the_answer_ended(reason):
    state = run(OpenAIDecoder(), chat(content="half"), chat(reason), chat("stop"), "[DONE]")
    assert (state.done.finish_reason if state.done else state.error.code) == reason


@pytest.mark.parametrize(
    "before", [[chat(reasoning_content="hm")], [chat(content="a")], [whole_message(None, content="")]]
)
def test_a_closing_message_adds_what_the_deltas_lacked(before):
    state = run(OpenAIDecoder(), *before, whole_message("tool_calls", content="a", tool_calls=[CALL]))
    assert (state.text, [call.args for call in state.tool_calls], state.error) == ("a", [{}], None)


def test_a_closing_message_that_is_longer_than_its_deltas():
    assert (
        "more text"
        in run(OpenAIDecoder(), chat(content="a"), whole_message("stop", content="ab")).error.message
    )


def test_an_empty_fragment_after_the_finish_reason_changes_nothing():
    empty = chat(tool_calls=[{"index": 0, "function": {"arguments": ""}}])
    assert run(OpenAIDecoder(), chat(tool_calls=[CALL]), chat("tool_calls"), empty).done


@pytest.mark.parametrize("delta", [{"refusal": "I can"}, {"function_call": {"name": "f", "arguments": "{"}}])
def test_a_cut_in_a_refusal_or_call_that_follows_a_finish_reason(delta):
    assert run(OpenAIDecoder(), chat(content="a"), chat("stop"), chat(**delta)).error.kind == "Truncated"
