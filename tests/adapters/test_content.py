"""Text and thinking, from servers that are loose about them or never stop."""

import random

import pytest

from streamkit_engine.adapters import (
    AISDKDecoder,
    AnthropicDecoder,
    GeminiDecoder,
    OpenAIDecoder,
    OpenAIResponsesDecoder,
    SSEDecoder,
    to_openai,
)
from streamkit_engine.errors import ConfigError
from tests.adapters.support import FORMATS, chat, decode, fold, gemini, reply, run, split, sse
from tests.adapters.test_calls import STREAMED, in_chat

every_format = pytest.mark.parametrize("decoder", FORMATS)


@every_format
def test_a_token_that_has_lost_its_quotes(decoder):
    events = reply(decoder, "a", 7, 0, 1.5, True)
    for pieces in ([sse(*events)], events):
        state = fold(decode(decoder(), pieces))
        assert (state.text, state.error) == ("a701.5true", None)


def test_loose_types_leave_a_calls_arguments_alone():
    call = {"index": "0", "id": 5, "function": {"name": "f", "arguments": {"content": 7}}}
    [read] = run(OpenAIDecoder(), chat(content=7, tool_calls=[call]), chat("stop")).tool_calls
    assert (read.id, read.args) == ("5", {"content": 7})


@every_format
@pytest.mark.parametrize("data", ["ping", ": keep-alive", "[KEEPALIVE]", ": PROCESSING", "null", "{}", " "])
def test_a_keep_alive_dressed_as_data(decoder, data):
    reader, (first, *rest) = decoder(), reply(decoder, "a", "b")
    reader.feed(sse(first))
    before, chunks = reader.events, reader.feed(sse(data))
    assert (fold(chunks).text.strip(), reader.events) == ("", before)
    assert run(reader, *rest).done


def test_a_server_of_plain_text_may_say_ping():
    assert run(SSEDecoder(), "a", "ping", "[DONE]").text == "aping"


@pytest.mark.parametrize("decoder", [OpenAIDecoder, OpenAIResponsesDecoder, AnthropicDecoder])
@pytest.mark.parametrize(
    ("sent", "reasoning", "text"),
    [
        ('<think>a < b</think>\n\n{"x": 1}', "a < b", '{"x": 1}'),
        ("\n<think></thin</think>b<think>c</think> ", "</thin", "b<think>c</think> "),
        ("<think>never closed</", "never closed</", ""),
        ("a<think>b</think>", "", "a<think>b</think>"),
        (" <thinker>", "", " <thinker>"),
        ("<thi", "", "<thi"),
        (" " * 70 + "<think>", "", " " * 70 + "<think>"),
    ],
)
def test_think_tags_at_any_split(decoder, sent, reasoning, text):
    chance = random.Random(sent)
    for longest in (1, 2, 3, 5, 8, 99):
        state = run(decoder(), *reply(decoder, *split(sent, chance, longest)))
        assert (state.reasoning, state.text, state.error) == (reasoning, text, None)
    assert run(decoder(think_tags=False), *reply(decoder, sent)).text == sent


def test_tagged_thinking_goes_back_with_the_calls_that_it_led_to():
    state = run(OpenAIDecoder(), chat(content="<think>a</think>b"), *in_chat(0, "x", "{}"), chat("stop"))
    assert to_openai([state.message()])["messages"][0]["content"] == "<think>a</think>b"


def block(text, **more):
    return {"thinking_blocks": [{"type": "thinking", "thinking": text, **more}]}


SIGNED = {"type": "thinking", "thinking": "ab", "signature": "s"}
REDACTED = {"type": "redacted_thinking", "data": "d"}


@pytest.mark.parametrize(
    ("deltas", "reasoning", "kept"),
    [
        ([{"reasoning_content": "a"}, {"reasoning_content": "b"}], "ab", {"reasoning_content": "ab"}),
        ([{"reasoning_content": ""}], "", {"reasoning_content": ""}),
        ([{"reasoning": "a"}, {"reasoning": "b"}], "ab", {"reasoning": "ab"}),
        ([{"reasoning": "", "reasoning_content": None}], "", None),
        ([block("a"), block("b"), block("", signature="s")], "ab", {"thinking_blocks": [SIGNED]}),
        ([block("a"), block("b"), block("ab", signature="s")], "ab", {"thinking_blocks": [SIGNED]}),
        (
            [block("ab", signature="s"), {"thinking_blocks": [REDACTED]}, block("unsigned")],
            "abunsigned",
            {"thinking_blocks": [SIGNED, REDACTED]},
        ),
        (
            [block("ab") | {"reasoning_content": "ab"}, block("", signature="s"), block("", signature="t")],
            "ab",
            {
                "reasoning_content": "ab",
                "thinking_blocks": [SIGNED, SIGNED | {"thinking": "", "signature": "t"}],
            },
        ),
    ],
)
def test_thinking_is_kept_under_the_field_that_it_came_in(deltas, reasoning, kept):
    state = run(OpenAIDecoder(), *(chat(**delta) for delta in deltas), chat(content="x"), chat("stop"))
    assert (state.reasoning, state.done.native and state.done.native.content) == (reasoning, kept)


@every_format
def test_blank_text_is_kept_but_is_no_progress(decoder):
    reader, delta = decoder(), FORMATS[decoder][0]
    reader.feed(sse(delta("a")))
    before = reader.events
    assert fold(reader.feed(sse(delta(" "), delta(""), delta("\n")))).text == " \n"
    assert reader.events == before


def thought(decoder, text):
    return {
        OpenAIDecoder: chat(reasoning_content=text),
        OpenAIResponsesDecoder: {"type": "response.reasoning_text.delta", "delta": text},
        AnthropicDecoder: {
            "type": "content_block_delta",
            "delta": {"type": "thinking_delta", "thinking": text},
        },
        GeminiDecoder: {"candidates": [{"content": {"parts": [{"text": text, "thought": True}]}}]},
        AISDKDecoder: {"type": "reasoning-delta", "delta": text},
        SSEDecoder: {"type": "reasoning", "delta": text},
    }[decoder]


@pytest.mark.parametrize(
    ("decoder", "start", "again"),
    [
        *((each, [], thought(each, blank)) for each in FORMATS for blank in ("", " ")),
        *(
            (each, write(0, "x", "{")[:2], write(0, "x", blank)[1])
            for each, write in STREAMED.items()
            for blank in ("", "\n")
        ),
        (OpenAIDecoder, [chat("stop", content="a")], chat("stop", content=" ")),
        (OpenAIDecoder, [], chat(reasoning_details=[{"type": "reasoning.text", "text": ""}])),
        (OpenAIDecoder, [], {"choices": [{"index": 1, "delta": {"content": " "}}]}),
        (OpenAIResponsesDecoder, [], {"type": "response.in_progress", "response": {}}),
        (GeminiDecoder, [], gemini(" ", "STOP")),
        (GeminiDecoder, [], {"candidates": [{"content": {"parts": [{"thought": True}]}}]}),
    ],
)
def test_other_deltas_that_are_no_progress(decoder, start, again):
    reader = decoder()
    reader.feed(sse(*start, again))
    before = reader.events
    reader.feed(sse(again, again))
    assert (reader.events, reader.ended) == (before, False)


def test_blank_deltas_with_running_usage_are_no_progress_and_no_end():
    decoder = OpenAIDecoder()
    decoder.feed(sse(chat(content="a") | {"usage": {"completion_tokens": 1}}))
    decoder.feed(sse(*(chat(content=" ") | {"usage": {"completion_tokens": count}} for count in (2, 3))))
    assert (decoder.events, run(decoder, "[DONE]").error.kind) == (1, "Truncated")


def test_an_estimate_of_withheld_thinking_is_progress():
    decoder, event = AnthropicDecoder(), thought(AnthropicDecoder, "")
    event["delta"]["estimated_tokens"] = 50
    decoder.feed(sse(event, event))
    assert decoder.events == 2


def until_it_ends(decoder, *events, most):
    """The state after the last of `events` has been repeated until the decoder gives up."""
    chunks, again = decoder.feed(sse(*events)), sse(events[-1])
    for _ in range(most):
        chunks += decoder.feed(again)
    return fold(chunks)


@every_format
def test_output_far_beyond_the_limit_is_given_up(decoder):
    word = FORMATS[decoder][0](" word" * 4)
    state = until_it_ends(decoder(max_tokens=100), word, most=1000)
    assert (state.error.kind, state.error.code, state.error.retryable) == ("TooLarge", "max_tokens", True)
    assert until_it_ends(decoder(max_tokens=2000), word, most=1000).error is None


@every_format
def test_thinking_may_go_further_since_some_vendors_do_not_count_it(decoder):
    more = thought(decoder, "x" * 10_000)
    assert until_it_ends(decoder(max_tokens=100), more, most=50).error is None
    assert until_it_ends(decoder(max_tokens=100), more, most=150).error.code == "max_tokens"


@pytest.mark.parametrize("decoder", STREAMED)
def test_arguments_without_end_are_given_up(decoder):
    events = STREAMED[decoder](0, "x", "1, " * 10)[:2]
    assert until_it_ends(decoder(max_tokens=100), *events, most=1000).error.code == "max_tokens"


def test_a_bad_limit_is_refused():
    with pytest.raises(ConfigError, match="max_tokens"):
        OpenAIDecoder(max_tokens="5")


@every_format
def test_events_given_as_objects_have_size_limits_too(decoder):
    big = FORMATS[decoder][0]("x" * 600)
    assert "max_event_bytes" in fold(decode(decoder(max_event_bytes=500), [big])).error.message
    assert "max_reply_bytes" in fold(decode(decoder(max_reply_bytes=2000), [big] * 4)).error.message


def test_the_snapshots_of_an_sdks_helper_do_not_count_as_size():
    delta, ending = FORMATS[OpenAIResponsesDecoder]
    events = [delta("a") | {"snapshot": "a" * 5000}, *ending]
    assert fold(decode(OpenAIResponsesDecoder(max_reply_bytes=1000), events)).done


@pytest.mark.parametrize(
    ("decoder", "event"),
    [
        (OpenAIDecoder, {"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cache_write_tokens": 7}}}),
        (OpenAIDecoder, {"usage": {"prompt_tokens": 9, "cache_creation_input_tokens": 7}}),
        (
            OpenAIResponsesDecoder,
            {
                "type": "response.completed",
                "response": {"usage": {"input_tokens": 9, "input_tokens_details": {"cache_write_tokens": 7}}},
            },
        ),
        (
            AnthropicDecoder,
            {"type": "message_delta", "usage": {"input_tokens": 2, "cache_creation_input_tokens": 7}},
        ),
        (
            AISDKDecoder,
            {
                "type": "finish-step",
                "usage": {"inputTokens": 9, "inputTokenDetails": {"cacheWriteTokens": 7}},
            },
        ),
        (SSEDecoder, {"type": "usage", "input_tokens": 9, "cache_write_tokens": 7}),
    ],
)
def test_cache_writes_are_a_part_of_the_input(decoder, event):
    usage = run(decoder(), event, *FORMATS[decoder][1]).usage
    assert (usage.input_tokens, usage.cache_write_tokens) == (9, 7)
