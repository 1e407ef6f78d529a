import copy
import json

import pydantic
import pytest

from streamkit_engine import adapters
from streamkit_engine.adapters import (
    parse_ai_sdk_message,
    parse_anthropic_message,
    parse_openai_message,
    to_anthropic,
    to_gemini,
    to_openai,
    to_openai_responses,
    tool_result,
)
from streamkit_engine.chunks import Native, ToolResult
from streamkit_engine.errors import ConfigError
from streamkit_engine.messages import Message, ToolCall
from tests.adapters.support import run
from tests.conftest import CAPTURES

WRITERS = [to_openai, to_openai_responses, to_anthropic, to_gemini]
CALLS = [{"id": id, "type": "function", "function": {"name": "f", "arguments": '{"x":1}'}} for id in "ab"]
CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "a", "content": "1"},
    {"role": "tool", "tool_call_id": "b", "content": "2"},
]


def test_chat_to_anthropic():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    assert to_anthropic(CHAT) == {
        "system": "Be brief",
        "messages": [
            {"role": "user", "content": [image]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": id, "name": "f", "input": {"x": 1}} for id in "ab"],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": id, "content": text} for id, text in ("a1", "b2")
                ],
            },
        ],
    }


def test_chat_to_gemini():
    written = to_gemini(CHAT)
    image, calls, results = written["contents"]
    assert written["systemInstruction"] == {"parts": [{"text": "Be brief"}]}
    assert image["parts"] == [{"inlineData": {"mimeType": "image/png", "data": "AA=="}}]
    assert (calls["role"], calls["parts"][1]) == (
        "model",
        {"functionCall": {"id": "b", "name": "f", "args": {"x": 1}}},
    )
    assert results["parts"][1] == {"functionResponse": {"id": "b", "name": "f", "response": {"output": "2"}}}


def test_chat_to_responses():
    items = to_openai_responses(CHAT)["input"]
    assert items[1]["content"][0]["type"] == "input_image"
    assert items[3] == {"type": "function_call", "call_id": "b", "name": "f", "arguments": '{"x":1}'}
    assert items[5] == {"type": "function_call_output", "call_id": "b", "output": "2"}


@pytest.mark.parametrize("write", WRITERS)
def test_own_shapes_pass_through_and_parsing_loses_nothing(write):
    given = copy.deepcopy(CHAT)
    *_, turns = write(given).values()
    assert given == CHAT
    assert list(write(turns).values()) == [turns]
    assert write([turn for message in CHAT for turn in parse_openai_message(message)]) == write(CHAT)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("message", ["hello", {"content": "no role"}, Message("tool")])
def test_what_cannot_be_converted_is_named(write, message):
    with pytest.raises(ConfigError, match="message 2"):
        write([CHAT[0], message])


@pytest.mark.skipif(not CAPTURES.exists(), reason=f"{CAPTURES} is absent")
@pytest.mark.parametrize(
    ("name", "decoder", "write", "field"),
    [
        ("anthropic/thinking-signature", adapters.AnthropicDecoder, to_anthropic, "signature"),
        ("anthropic/redacted-thinking", adapters.AnthropicDecoder, to_anthropic, "data"),
        ("gemini/partial-args-parallel", adapters.GeminiDecoder, to_gemini, "thoughtSignature"),
        ("openai-chat/openrouter-reasoning-signature", adapters.OpenAIDecoder, to_openai, "signature"),
        (
            "openai-responses/xai-reasoning-function-call",
            adapters.OpenAIResponsesDecoder,
            to_openai_responses,
            "encrypted_content",
        ),
    ],
)
def test_signatures_go_back_to_their_own_provider_only(name, decoder, write, field):
    body = (CAPTURES / f"{name}.sse").read_text(encoding="utf-8")
    signature = next(filter(None, (rest.split('"')[1] for rest in body.split(f'"{field}":')[1:])))
    message = run(decoder(), body.encode()).message()
    assert [each for each in WRITERS if signature in json.dumps(each([message]))] == [write]


def test_anthropic_results_and_errors():
    results = [tool_result("a", "1"), tool_result(ToolCall("b", "f"), error=ValueError("no"))]
    [turn] = to_anthropic([Message("tool", tool_results=results)])["messages"]
    assert parse_anthropic_message(turn) == [
        Message("tool", tool_results=[ToolResult("a", "1"), ToolResult("b", error="no")])
    ]


def test_ai_sdk_messages_of_each_version():
    old = {"state": "result", "toolCallId": "a", "toolName": "f", "args": {"x": 1}, "result": 2}
    new = {"type": "tool-f", "state": "output-available", "toolCallId": "a", "input": {"x": 1}, "output": 2}
    answer = [{"type": "step-start"}, {"type": "text", "text": "Two"}]
    for fields in (
        {"parts": [new, *answer]},
        {"parts": [{"type": "tool-invocation", "toolInvocation": old}, *answer]},
        {"content": "Two", "toolInvocations": [old]},
    ):
        asks, results, says = parse_ai_sdk_message({"role": "assistant", **fields})
        assert [(call.name, call.args) for call in asks.tool_calls] == [("f", {"x": 1})]
        assert (results.tool_results, says.text) == ([ToolResult("a", 2)], "Two")


@pytest.mark.parametrize("write", WRITERS)
def test_a_result_keeps_the_fields_that_have_their_defaults(write):
    class Weather(pydantic.BaseModel):
        degrees: int
        unit: str = "celsius"

    answer = Message("tool", tool_results=[tool_result("a", Weather(degrees=3))])
    assert "celsius" in json.dumps(write([CHAT[2], answer]))


def test_an_image_in_a_tools_result_never_becomes_text():
    chat = {"role": "tool", "tool_call_id": "a", "content": CHAT[1]["content"]}
    assert to_openai(parse_openai_message(chat)) == {"messages": [chat]}
    assert to_anthropic(parse_openai_message(chat)) == to_anthropic([chat])
    [turn] = to_anthropic([chat])["messages"]
    assert to_anthropic(parse_anthropic_message(turn)) == {"messages": [turn]}
    with pytest.raises(ConfigError, match="only anthropic"):
        to_openai(parse_anthropic_message(turn))


def test_a_legacy_function_call_is_refused_rather_than_dropped():
    message = {"role": "assistant", "content": None, "function_call": CALLS[0]["function"]}
    with pytest.raises(ConfigError, match="function_call"):
        parse_openai_message(message)
    with pytest.raises(ConfigError, match="function_call"):
        to_anthropic([message])


@pytest.mark.parametrize(
    "empty",
    [
        Message("assistant"),
        Message("assistant", "\n", reasoning="Hm"),
        Message("assistant", native=Native("anthropic", [{"type": "text", "text": ""}])),
        {"role": "assistant", "content": None},
        {"role": "assistant", "content": [{"type": "text", "text": " "}]},
    ],
)
def test_anthropic_gets_no_empty_assistant_turn(empty):
    asks = {"role": "user", "content": "Hi"}
    assert to_anthropic([asks, empty, asks]) == {"messages": [asks, asks]}


def test_anthropic_gets_no_blank_text_beside_a_call():
    assert to_anthropic([{**CHAT[2], "content": "\n\n"}]) == to_anthropic([CHAT[2]])


def test_images_in_a_result_go_where_each_format_takes_them():
    image = CHAT[1]["content"][0]
    results = [ToolResult("a", [{"type": "text", "text": "Here"}, image]), ToolResult("b", "2")]
    turns = [CHAT[2], Message("tool", tool_results=results)]
    assert to_anthropic(turns)["messages"][1]["content"][0]["content"] == [
        {"type": "text", "text": "Here"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}},
    ]
    assert to_openai_responses(turns)["input"][2]["output"] == [
        {"type": "input_text", "text": "Here"},
        {"type": "input_image", "image_url": image["image_url"]["url"], "detail": "auto"},
    ]
    assert to_gemini(turns)["contents"][1]["parts"][0]["functionResponse"] == {
        "id": "a",
        "name": "f",
        "response": {"output": "Here"},
        "parts": [{"inlineData": {"mimeType": "image/png", "data": "AA=="}}],
    }
    for later in [], [Message("assistant", "Nice")]:
        _, first, second, shown, *rest = to_openai([*turns, *later])["messages"]
        assert (first["content"], second["content"]) == ("Here\n[An image, which follows.]", "2")
        assert (shown["role"], shown["content"][1:], len(rest)) == ("user", [image], len(later))


@pytest.mark.parametrize("write", WRITERS)
def test_an_address_in_a_result_is_not_made_an_image(write):
    result = ToolResult("a", [{"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}])
    written = json.dumps(write([CHAT[2], Message("tool", tool_results=[result])]))
    assert not any(mark in written for mark in ('"source"', "input_image", "fileData", "which follows"))
