"""Only a finish reason that is known to be a success ends a reply well."""

import importlib
import re
import typing
from enum import Enum

import pytest

from streamkit_engine import Agent, Client, ConfigError, resumable, tool
from streamkit_engine.adapters import (
    AISDKDecoder,
    AnthropicDecoder,
    GeminiDecoder,
    OpenAIDecoder,
    OpenAIResponsesDecoder,
    SSEDecoder,
    from_openai,
)
from streamkit_engine.adapters.endings import USUAL_ENDINGS
from streamkit_engine.chunks import Done
from streamkit_engine.errors import UnknownFinishReason
from tests.adapters.support import FORMATS, chat, decode, fold, gemini, replaying, run, sse
from tests.scripts import finished

ENDINGS = {
    OpenAIDecoder: lambda word: [chat(word), "[DONE]"],
    OpenAIResponsesDecoder: lambda word: [
        {"type": "response.incomplete", "response": {"incomplete_details": {"reason": word}}}
    ],
    AnthropicDecoder: lambda word: [
        {"type": "message_delta", "delta": {"stop_reason": word}},
        {"type": "message_stop"},
    ],
    GeminiDecoder: lambda word: [gemini("", word)],
    AISDKDecoder: lambda word: [{"type": "finish", "finishReason": word}],
    SSEDecoder: lambda word: [{"type": "done", "finish_reason": word}],
}
every_format = pytest.mark.parametrize("decoder", FORMATS)


def ended(decoder, word, **options):
    return run(decoder(**options), FORMATS[decoder][0]("half"), *ENDINGS[decoder](word))


@every_format
def test_an_unknown_reason_fails_keeps_the_text_and_names_the_option(decoder):
    state = ended(decoder, "Out-Of-Tea")
    assert (state.text, state.done) == ("half", None)
    error = state.error.exception()
    assert (type(error), error.code, error.retryable) == (UnknownFinishReason, "Out-Of-Tea", False)
    assert 'finish_reasons={"Out-Of-Tea": "stop"}' in error.message
    assert "--finish-reason Out-Of-Tea=stop" in error.message


@every_format
def test_the_option_gives_a_word_any_meaning(decoder):
    done = ended(decoder, "OUT_OF_TEA", finish_reasons={"out-of-tea": "length"}).done
    assert (done.finish_reason, done.raw_finish_reason) == ("length", "OUT_OF_TEA")
    assert ended(decoder, "tea", finish_reasons={"tea": "retry"}).error.retryable
    assert ended(decoder, "timeout", finish_reasons={"timeout": "stop"}).done.finish_reason == "stop"


@pytest.mark.parametrize("given", [{"tea": "fine"}, {"tea": None}, {1: "stop"}, ["tea"], "tea=stop"])
def test_a_bad_option_is_refused(given):
    with pytest.raises(ConfigError, match="finish_reasons"):
        from_openai([], finish_reasons=given)


def test_a_strange_word_stays_out_of_the_command_that_is_suggested():
    assert "--finish-reason WORD=stop" in ended(OpenAIDecoder, "a; b").error.message


@every_format
@pytest.mark.parametrize(
    ("word", "retried"),
    [
        *((word, True) for word in ("timeout", "ERROR", "schema_enforcement_failed", "server_timeout")),
        *((word, False) for word in ("cancelled", "MISSING_THOUGHT_SIGNATURE", "TOO_MANY_TOOL_CALLS")),
        *((word, False) for word in ("reasoning_deadline_exceeded", "CONTINUATION", "other")),
    ],
)
def test_a_known_failure(decoder, word, retried):
    for spelling in (word, word.swapcase()):
        state = ended(decoder, spelling)
        assert (state.text, state.error.kind, state.error.code) == ("half", "ProviderError", spelling)
        assert state.error.retryable == retried


@every_format
@pytest.mark.parametrize(
    ("word", "meaning"), [("Stop", "stop"), ("LENGTH", "length"), ("spii", "content_filter")]
)
def test_a_success_in_any_case(decoder, word, meaning):
    assert ended(decoder, word).done.finish_reason == meaning


def words_in(hint):
    if isinstance(hint, type) and issubclass(hint, Enum):
        return {member.value for member in hint}
    if typing.get_origin(hint) is typing.Literal:
        return set(typing.get_args(hint))
    return set().union(*map(words_in, typing.get_args(hint)))


@pytest.mark.parametrize(
    "place",
    [
        "openai.types.chat.chat_completion_chunk:Choice.finish_reason",
        "openai.types.chat.chat_completion:Choice.finish_reason",
        "openai.types.completion_choice:CompletionChoice.finish_reason",
        "openai.types.responses.response:IncompleteDetails.reason",
        "openai.types.responses:ResponseStatus",
        "anthropic.types:StopReason",
        "anthropic.types.beta:BetaStopReason",
        "google.genai.types:FinishReason",
        "groq.types.chat.chat_completion_chunk:Choice.finish_reason",
        "mistralai.client.models.chatcompletionchoice:ChatCompletionChoiceFinishReason",
        "mistralai.client.models.completionresponsestreamchoice:CompletionResponseStreamChoiceFinishReason",
    ],
)
def test_every_reason_in_the_sdks_types_is_mapped(place):
    module, name, field = re.fullmatch(r"(.+):(\w+)\.?(\w*)", place).groups()
    pytest.importorskip(module.partition(".types")[0].partition(".client")[0])
    hint = getattr(importlib.import_module(module), name)
    words = words_in(hint.model_fields[field].annotation if field else hint)
    assert len(words) >= 3
    no_ending = {"FINISH_REASON_UNSPECIFIED", "queued", "in_progress"}
    assert [word for word in words - no_ending if USUAL_ENDINGS.meaning(word) is None] == []


def test_every_reason_for_blocking_a_prompt_is_a_content_filter():
    for reason in pytest.importorskip("google.genai.types").BlockedReason:
        state = run(GeminiDecoder(), {"promptFeedback": {"blockReason": reason.value}})
        assert state.done.finish_reason == "content_filter"


def beside(word, **fields):
    return {"choices": [{"delta": {}, "finish_reason": word, **fields}]}


@pytest.mark.parametrize(
    ("decoder", "ending"),
    [
        (OpenAIDecoder, [beside("stop", native_finish_reason="network_error")]),
        (OpenAIDecoder, [chat("stop"), beside(None, native_finish_reason="NETWORK_ERROR")]),
        (OpenAIDecoder, [beside("tool_calls", provider_specific_fields={"native_finish_reason": "error"})]),
        (OpenAIDecoder, [chat("error"), chat("tool_calls")]),
        (OpenAIResponsesDecoder, [{"type": "response.completed", "response": {"status": "failed"}}]),
        (AnthropicDecoder, ENDINGS[AnthropicDecoder]("error")[:1] + ENDINGS[AnthropicDecoder]("end_turn")),
        (GeminiDecoder, [gemini("", "MALFORMED_RESPONSE"), gemini("x", "STOP")]),
        (AISDKDecoder, [{"type": "finish", "finishReason": "stop", "rawFinishReason": "network_error"}]),
        (AISDKDecoder, [{"type": "finish-step", "finishReason": "error"}, {"type": "finish"}]),
        (AISDKDecoder, [{"type": "finish", "finishReason": "unknown"}]),
        (SSEDecoder, [{"type": "done", "status": "failed"}]),
        (SSEDecoder, [{"text": "", "finish_reason": "error"}, "[DONE]"]),
    ],
)
def test_a_failure_named_beside_a_stop_is_retried(decoder, ending):
    error = run(decoder(), FORMATS[decoder][0]("half"), *ending).error
    assert (error.kind, error.retryable) == ("ProviderError", True)


@pytest.mark.parametrize(
    ("upstream", "meaning"), [("MAX_TOKENS", "length"), ("new_word", "stop"), (7, "stop")]
)
def test_a_gateway_is_overruled_only_by_a_word_that_is_known_to_be_worse(upstream, meaning):
    state = run(OpenAIDecoder(), chat(content="a"), beside("stop", native_finish_reason=upstream))
    assert state.done.finish_reason == meaning


def test_a_response_that_is_incomplete_for_no_reason_is_no_success():
    ending = {"type": "response.completed", "response": {"status": "incomplete"}}
    assert "finish_reasons" in run(OpenAIResponsesDecoder(), ending).error.message


def test_a_map_cannot_end_in_an_unknown_word_either():
    assert run(SSEDecoder(lambda event: Done(event.data)), "tea").error.kind == "UnknownFinishReason"
    assert decode(SSEDecoder(lambda event: Done(event.data)), [sse("length")]) == [Done("length")]


USAGE = {"choices": [], "usage": {"completion_tokens": 2}}


@pytest.mark.parametrize("word", ["stop", "null"])
def test_a_reason_on_every_event_needs_a_sign_of_the_end(word):
    events = chat(word, content="a"), chat(word, content="b")
    assert run(OpenAIDecoder(), *events).error.kind == "Truncated"
    assert run(OpenAIDecoder(), chat(word, role="assistant"), events[0]).error.kind == "Truncated"
    for ending in ("[DONE]", USAGE):
        state = run(OpenAIDecoder(), *events, chat("stop"), ending)
        assert (state.text, state.done.finish_reason) == ("ab", "stop")


def test_a_reason_before_any_content_does_not_start_the_wait_for_a_trailer():
    decoder = OpenAIDecoder()
    decoder.feed(sse(chat("stop", role="assistant")))
    assert not decoder.complete


def test_gemini_saying_stop_on_every_event_is_cut_if_it_never_counted_its_output():
    events = [gemini(text, "STOP") | {"usageMetadata": {"promptTokenCount": 3}} for text in "ab"]
    assert run(GeminiDecoder(), *events).error.kind == "Truncated"
    last = gemini("c", "STOP") | {"usageMetadata": {"promptTokenCount": 3, "candidatesTokenCount": 3}}
    assert run(GeminiDecoder(), *events, last).done


@pytest.mark.anyio
async def test_an_unknown_reason_is_not_retried_when_the_connection_then_breaks():
    async def body():
        yield sse(chat(content="half"), chat("tea"))
        raise ConnectionResetError

    stream = await finished(resumable(lambda: from_openai(body())))
    assert (type(stream.error), stream.attempts, stream.text) == (UnknownFinishReason, 1, "half")


def test_the_usage_of_a_failed_reply_is_kept():
    assert (
        fold(decode(OpenAIDecoder(), [sse(chat(content="a"), chat("tea"), USAGE)])).usage.output_tokens == 2
    )


@pytest.mark.anyio
async def test_an_unknown_reason_is_one_request_and_runs_no_tool():
    paid = []

    @tool
    def pay() -> None:
        """Pay."""
        paid.append(1)

    call = {"index": 0, "id": "c", "function": {"name": "pay", "arguments": "{}"}}
    body = sse(chat(content="half"), chat(tool_calls=[call]), chat("tea"), "[DONE]")
    with replaying(lambda request: body) as (url, requests):
        async with Client("vllm:m", base_url=url) as llm:
            stream = await finished(Agent(llm, tools=[pay]).source("Go"))
    assert (type(stream.error), stream.text, len(requests), paid) == (UnknownFinishReason, "half", 1, [])
