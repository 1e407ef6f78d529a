"""Each tool call once and whole, from servers that repeat themselves and lose count."""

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
from streamkit_engine.chunks import ToolCallStart
from streamkit_engine.runtime.json import loads
from tests.adapters.support import FORMATS, chat, decode, fold, run, sse


def in_chat(index, id, *fragments):
    start = {"index": index, "id": id, "function": {"name": "f"}}
    more = [{"index": index, "function": {"arguments": each}} for each in fragments]
    return [chat(tool_calls=[each]) for each in (start, *more)]


def item(id, arguments):
    return {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": "f", "arguments": arguments}


def in_responses(index, id, *fragments):
    at = {} if index is None else {"output_index": index}
    kind = "response.function_call_arguments.delta"
    return [
        {"type": "response.output_item.added", "item": item(id, ""), **at},
        *({"type": kind, "item_id": f"fc_{id}", "delta": each, **at} for each in fragments),
        {"type": "response.output_item.done", "item": item(id, "".join(fragments)), **at},
    ]


def in_anthropic(index, id, *fragments):
    block = {"type": "tool_use", "id": id, "name": "f", "input": {}}
    return [
        {"type": "content_block_start", "index": index, "content_block": block},
        *(
            {"type": "content_block_delta", "index": index, "delta": {"partial_json": each}}
            for each in fragments
        ),
        {"type": "content_block_stop", "index": index},
    ]


def in_gemini(index, id, arguments):
    part = {"functionCall": {"id": id, "name": "f", "args": loads(arguments)}, "thoughtSignature": "s"}
    return [{"candidates": [{"content": {"parts": [part]}}]}]


def in_ai_sdk(index, id, arguments):
    return [{"type": "tool-input-available", "toolCallId": id, "toolName": "f", "input": loads(arguments)}]


def in_sse(index, id, *fragments):
    more = [{"type": "tool-call-delta", "id": id, "argsDelta": each} for each in fragments]
    return [{"type": "tool-call-start", "id": id, "toolName": "f"}, *more]


STREAMED = {OpenAIDecoder: in_chat, OpenAIResponsesDecoder: in_responses, AnthropicDecoder: in_anthropic}
WRITERS = STREAMED | {GeminiDecoder: in_gemini, AISDKDecoder: in_ai_sdk}


def arguments_of(decoder, *events):
    chunks = decode(decoder(), [sse(*events, *FORMATS[decoder][1])])
    state = fold(chunks)
    assert state.error is None
    assert sum(type(chunk) is ToolCallStart for chunk in chunks) == len(state.tool_calls)
    if state.done.native:  # what goes back must name the same calls
        ids = [part["functionCall"]["id"] for part in state.done.native.content]
        assert ids == [call.id for call in state.tool_calls]
    return [call.args for call in state.tool_calls]


@pytest.mark.parametrize("decoder", WRITERS)
@pytest.mark.parametrize(
    ("id", "arguments", "expected"),
    [
        ("x", '{"b": 2, "a": 1}', []),
        ("x", '{"a":2}', [{"a": 2}]),
        ("y", '{"a":1,"b":2}', [{"a": 1, "b": 2}]),
    ],
    ids=["the same", "other arguments", "another id"],
)
def test_a_call_sent_twice(decoder, id, arguments, expected):
    write = WRITERS[decoder]
    events = *write(0, "x", '{"a":1,"b":2}'), *write(1, id, arguments), *write(2, id, arguments)
    assert arguments_of(decoder, *events) == [{"a": 1, "b": 2}, *expected]


@pytest.mark.parametrize("decoder", [*STREAMED, SSEDecoder])
@pytest.mark.parametrize(
    ("fragments", "args"),
    [
        (["{}", '{"a"', ":1}"], {"a": 1}),
        (['{}{"a":1}'], {"a": 1}),
        (['{"a', '{"a":', '{"a":1}'], {"a": 1}),
        (["{}", '{"a', '{"a":1}'], {"a": 1}),
        (['{"a"', ":1}", '{"a": 1}'], {"a": 1}),
        (['{"a"', ":1", '{"a":12}'], {"a": 12}),
        (['{"a":', '{"a":1}', "}"], {"a": {"a": 1}}),
        (['{"a":1}', '{"a":2}'], None),
        (['{"a":1}', '{"a":true}'], None),
        (['{"a":1}', "{}"], None),
        (['{"a":1}', '{"a"'], None),
        (["{}", '{"a":1'], None),
        (['{"b":', '{"a":1}'], None),
    ],
    ids=str,
)
def test_arguments_sent_again(decoder, fragments, args):
    assert arguments_of(decoder, *(STREAMED | {SSEDecoder: in_sse})[decoder](0, "x", *fragments)) == [args]


def test_what_only_looks_sent_again_because_the_limit_cut_it():
    fragments = '{"a":', '{"a":1}'
    limit = {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}}
    for state in (
        run(OpenAIDecoder(), *in_chat(0, "x", *fragments), chat("length")),
        run(AnthropicDecoder(), *in_anthropic(0, "x", *fragments), limit),
    ):
        assert [(call.args, call.raw_args) for call in state.tool_calls] == [(None, "".join(fragments))]


@pytest.mark.parametrize("decoder", STREAMED)
@pytest.mark.parametrize("index", [0, None])
def test_every_call_at_one_index_or_at_none(decoder, index):
    events = [*STREAMED[decoder](index, "x", '{"a"', ":1}"), *STREAMED[decoder](index, "y", '{"b":2}')]
    events = [{key: value for key, value in event.items() if value is not None} for event in events]
    assert arguments_of(decoder, *events) == [{"a": 1}, {"b": 2}]


def test_a_call_whose_index_counts_up_with_its_fragments():
    fragments = [
        {"index": index, "id": "x", "function": {"name": "f", "arguments": each}}
        for index, each in enumerate(["", '{"a"', ":1}"])
    ]
    assert arguments_of(OpenAIDecoder, chat(tool_calls=fragments)) == [{"a": 1}]


def message(id, text):
    return {"type": "message", "id": id, "content": [{"type": "output_text", "text": text}]}


def test_responses_items_are_matched_by_id_before_position():
    chance = random.Random(3)
    for _ in range(300):
        index = chance.choice([None, 0])
        at = {} if index is None else {"output_index": index}
        text = [
            {"type": "response.output_item.added", "item": message("m", ""), **at},
            *({"type": "response.output_text.delta", "item_id": "m", "delta": each, **at} for each in "ab"),
            {"type": "response.output_item.done", "item": message("m", "abc"), **at},
        ]
        left = [text, in_responses(index, "x", '{"a"', ":1}"), in_responses(index, "y", '{"b"', ":2}")]
        left = [each[: chance.choice([None, -1])] for each in left]
        events = []
        while left := [each for each in left if each]:
            events.append(chance.choice(left).pop(0))
        output = chance.sample([message("m", "abc"), item("x", '{"a":1}'), item("y", '{"b":2}')], 3)
        state = run(
            OpenAIResponsesDecoder(), *events, {"type": "response.completed", "response": {"output": output}}
        )
        assert (state.text, {call.id: call.args for call in state.tool_calls}) == (
            "abc",
            {"x": {"a": 1}, "y": {"b": 2}},
        )


def test_a_call_that_only_the_final_response_lists():
    output = [item("y", '{"b":2}'), item("x", '{"a":1}')]
    ending = {"type": "response.completed", "response": {"output": output}}
    state = run(OpenAIResponsesDecoder(), *in_responses(0, "x", '{"a":1}'), ending)
    assert {call.id: call.args for call in state.tool_calls} == {"x": {"a": 1}, "y": {"b": 2}}


def test_anthropic_text_that_begins_again_is_not_doubled():
    start = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "a"}}
    assert run(AnthropicDecoder(), start, {"type": "content_block_stop"}, start).error.kind == "ProtocolError"


def under(index, event):
    return {"choices": [event["choices"][0] | {"index": index}]}


@pytest.mark.parametrize("words", [1, 3, 200])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("ends_at_zero", [False, True])
def test_a_choice_whose_index_counts_up(words, first, ends_at_zero):
    events = [*[chat(content="a")] * words, *in_chat(0, "x", "{}"), chat("tool_calls")]
    events = [under(index, event) for index, event in enumerate(events, first)]
    if ends_at_zero:
        events[-1:] = chat("tool_calls"), "[DONE]"
    state = run(OpenAIDecoder(), *events)
    assert (state.text, len(state.tool_calls), state.done.finish_reason) == ("a" * words, 1, "tool_calls")


def test_nothing_is_held_back_when_one_choice_was_asked_for():
    assert fold(OpenAIDecoder(one_choice=True).feed(sse(under(1, chat(content="a"))))).text == "a"


def test_several_choices_are_never_mixed_wherever_they_are_cut():
    chance = random.Random(4)
    for _ in range(300):
        left = [
            [under(index, event) for event in (*[chat(content=letter)] * chance.randint(1, 3), chat("stop"))]
            for index, letter in enumerate("abc")
        ]
        expected, events = "a" * (len(left[0]) - 1), []
        while left := [each for each in left if each]:  # they are generated side by side
            events += [each.pop(0) for each in left]
        assert run(OpenAIDecoder(), *events, "[DONE]").text == expected
        state = run(OpenAIDecoder(), *events[: chance.randrange(len(events))])
        assert state.text == expected if state.done else expected.startswith(state.text)
