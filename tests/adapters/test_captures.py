"""Every recorded stream gives its expected result, however it is split, and never when it is cut."""

import json
import random
from pathlib import Path

import pytest

from streamkit_engine import adapters
from streamkit_engine.chunks import Done, Error, ToolResult, Usage
from tests.adapters.support import comparable, decode, fold, split
from tests.conftest import CAPTURES

DECODERS = {
    "openai-chat": "OpenAIDecoder",
    "openai-responses": "OpenAIResponsesDecoder",
    "anthropic": "AnthropicDecoder",
    "gemini": "GeminiDecoder",
    "ai-sdk-ui": "AISDKDecoder",
    "ai-sdk-v4": "AISDKDecoder",
    "ai-sdk-full": "AISDKDecoder",
}
FILES = sorted(
    path for folder in DECODERS for path in (CAPTURES / folder).glob("*") if path.suffix != ".json"
)
ABSENT = [pytest.param(Path(), marks=pytest.mark.skip(reason=f"{CAPTURES} is absent"))]
pytestmark = pytest.mark.parametrize(
    "path", FILES or ABSENT, ids=lambda path: f"{path.parent.name}/{path.stem}"
)


def decoder_for(path):
    return getattr(adapters, DECODERS[path.parent.name])()


def expected_for(path):
    return json.loads(path.with_suffix(".json").read_bytes())


def test_expected_result(path):
    expected = expected_for(path)
    chunks = decode(decoder_for(path), [path.read_bytes()])
    state = fold(chunks)
    assert state.text == expected["text"]
    assert state.reasoning == expected["reasoning"]
    assert [(c.name, c.args, c.raw_args, c.kind) for c in state.tool_calls if not c.server] == [
        (c["name"], c["args"], c.get("raw_args"), c.get("kind")) for c in expected["tool_calls"]
    ]
    assert sum(call.server for call in state.tool_calls) == expected["server_tool_calls"]
    if expected["error"]:
        assert state.error.message == expected["error"]
    else:
        assert state.done.raw_finish_reason == expected["finish"]
        assert state.done.finish_reason != "other"
        if "refusal" in expected:
            assert (state.done.finish_reason, state.done.refusal) == ("refusal", expected["refusal"])
    if "tool_results" in expected:
        assert [(c.id, c.result, c.error) for c in chunks if type(c) is ToolResult] == [
            (r["id"], r.get("output"), r.get("error")) for r in expected["tool_results"]
        ]


def test_usage(path):
    expected = expected_for(path)
    usage = fold(decode(decoder_for(path), [path.read_bytes()])).usage
    if expected["input_tokens"] is None:
        assert usage == Usage()
        return
    # The expectations are the provider's own fields, some of which leave these out.
    raw = usage.raw
    apart = ("cache_read_input_tokens", "cache_creation_input_tokens", "toolUsePromptTokenCount")
    assert usage.input_tokens == expected["input_tokens"] + sum(raw.get(key, 0) for key in apart)
    reasoning_apart = path.parent.name == "gemini" or path.stem == "xai-tool-call"
    assert usage.output_tokens == expected["output_tokens"] + reasoning_apart * usage.reasoning_tokens


def test_any_split_and_line_ending(path):
    body = path.read_bytes()
    whole = comparable(decode(decoder_for(path), [body]))
    rng = random.Random(path.name)
    for ending in (b"\n", b"\r\n", b"\r"):
        pieces = split(
            b"\xef\xbb\xbf" + ending.join(body.splitlines()) + ending, rng, rng.choice((9, 90, 900))
        )
        assert comparable(decode(decoder_for(path), pieces)) == whole


def test_dicts_give_what_bytes_give(path):
    lines = [line.removeprefix(b"data:").strip() for line in path.read_bytes().splitlines()]
    if path.parent.name == "ai-sdk-v4" or path.stem == "bare-json-error":
        pieces = [line.decode() + "\n" for line in path.read_bytes().splitlines()]
    else:
        pieces = [json.loads(line) for line in lines if line.startswith(b"{")]
        pieces += [b"data: [DONE]\n\n"] * (b"[DONE]" in lines)
    whole = decode(decoder_for(path), [path.read_bytes()])
    assert comparable(decode(decoder_for(path), pieces)) == comparable(whole)


END_MARKERS = {
    "openai-chat": (b'"finish_reason":"', b'"finish_reason": "', b"[DONE]"),
    "openai-responses": (b'"response.completed"',),
    "anthropic": (b'"stop_reason":"', b'"stop_reason": "'),
    "gemini": (b'"finishReason"', b'"blockReason"'),
    "ai-sdk-ui": (b'"type":"finish"',),
    "ai-sdk-full": (b'"type":"finish"',),
    "ai-sdk-v4": (b"\nd:",),
}


def test_no_cut_passes_as_complete(path):
    body = path.read_bytes()
    found = [body.find(marker) for marker in END_MARKERS[path.parent.name] if marker in body]
    marker = min(found, default=len(body.rstrip()) - 1)
    end = len(body[:marker] + body[marker:].lstrip().splitlines()[0].rstrip())  # of the marker's line
    rng = random.Random(path.name)
    boundaries = [at + 1 for at in range(end - 1) if body[at] == 10]
    cuts = {*rng.sample(boundaries, min(25, len(boundaries))), *boundaries[-6:], end - 1}
    for cut in cuts | {rng.randrange(end) for _ in range(15)}:
        decoder = decoder_for(path)
        chunks = decoder.feed(body[:cut])
        assert not decoder.complete
        last = (chunks + decoder.finish())[-1]
        assert type(last) is Error, cut
        assert last.retryable or last.message == expected_for(path)["error"]
        assert not any(type(chunk) is Done for chunk in chunks)
