"""What is sent for each parameter. A client that is never opened only shows the body that it would send."""

import logging

import pytest

from streamkit_engine import Client, ConfigError, Message
from streamkit_engine.adapters.formats.strict import strict_form
from streamkit_engine.chunks import Native
from streamkit_engine.errors import ProviderError, TooLarge, Truncated, UnknownFinishReason
from tests.client.asking import FORMATS, ask, client
from tests.client.stub import chat_event, sse, stub

pytestmark = pytest.mark.anyio
HI = [Message("user", "hi")]
LOOPBACK = "http://127.0.0.1:1"


@pytest.fixture(autouse=True)
def clouds(no_real_settings, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "mine")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.openai.azure.com")


def endpoint(model, base_url=None):
    return Client(model if ":" in model else f"{model}:m", base_url=base_url, api_key="k")._endpoints[0]


def body(model, base_url=None, turns=HI, **params):
    return endpoint(model, base_url).body(turns, params)


@pytest.mark.parametrize(
    ("model", "given", "sent"),
    [
        ("openai", {"max_tokens": 5}, {"max_completion_tokens": 5}),
        ("azure", {"max_tokens": 5}, {"max_completion_tokens": 5}),
        ("mistral", {"seed": 1, "max_completion_tokens": 5}, {"random_seed": 1, "max_tokens": 5}),
        ("deepseek", {"max_completion_tokens": 5}, {"max_tokens": 5}),
        ("ollama", {"max_completion_tokens": 5, "tool_choice": "auto"}, {"max_tokens": 5}),
        ("anthropic", {"stop": "x", "logprobs": False, "n": 1}, {"stop_sequences": ["x"]}),
        ("vllm", {"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ("gemini", {"top_logprobs": 2}, {"generationConfig": {"responseLogprobs": True, "logprobs": 2}}),
        (
            "gemini",
            {"response_format": {"type": "json_object"}},
            {"generationConfig": {"responseMimeType": "application/json"}},
        ),
        (
            "openai-responses",
            {"logprobs": True, "include": ["other"]},
            {"include": ["other", "message.output_text.logprobs"]},
        ),
    ],
)
def test_portable_parameters_are_translated(model, given, sent):
    assert body(model, **given) == body(model) | sent


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("openai", "top_k"),
        ("azure", "top_k"),
        ("openai-responses", "top_k seed stop"),
        ("anthropic", "seed logprobs top_logprobs"),
        ("bedrock:anthropic.claude-sonnet-5-6", "seed"),
        ("bedrock:openai.gpt-6.1-sol", "seed stop"),
        ("vertex:claude-sonnet-5-6", "seed"),
        ("groq", "top_k logprobs"),
        ("deepseek", "top_k seed"),
        ("ollama", "top_k tool_choice"),
    ],
)
def test_one_with_no_counterpart_is_refused_by_name_but_another_server_gets_it(model, names):
    for name in names.split():
        with pytest.raises(ConfigError, match=f"`{name}`"):
            body(model, **{name: 3})
        assert body(model, LOOPBACK, **{name: 3})[name] == 3


async def test_a_refused_parameter_sends_nothing_even_to_a_fallback(simulator, at_vendor):
    first, second = at_vendor("anthropic", simulator()), simulator()
    stream = await ask(first, "anthropic", {"seed": 0}, fallback=[client(second)])
    assert isinstance(stream.error, ConfigError) and first.requests == second.requests == []


async def test_a_fallback_that_lacks_a_parameter_is_passed_over(simulator, at_vendor, caplog):
    first, second, third = simulator(faults=[400] * 2), at_vendor("anthropic", simulator()), simulator()
    with caplog.at_level(logging.WARNING, "streamkit"):
        fallback = [client(second, "anthropic"), client(third, "vllm")]
        assert (await ask(first, params={"seed": 1}, fallback=fallback)).result().model == "vllm:m"
    assert isinstance((await ask(first, params={"seed": 1}, fallback=fallback[:1])).error, ProviderError)
    assert second.requests == [] and "`seed`" in caplog.text


@pytest.mark.parametrize(
    "params",
    [
        {"n": 2},
        {"n": "2"},
        {"n_cmpl": 3},
        {"candidate_count": 2},
        {"generationConfig": {"candidateCount": 2}},
        {"generation_config": {"candidate_count": 2}},
    ],
)
def test_several_choices_are_refused(params):
    with pytest.raises(ConfigError, match="samples"):
        Client("sim:fast").source("hi", **params)


@pytest.mark.parametrize("preset", FORMATS)
def test_none_is_not_sent_but_is_still_part_of_the_request(preset):
    nothing = dict.fromkeys(
        ("max_tokens", "system", "tools", "seed", "stop", "n", "response_format", "other")
    )
    assert body(preset, **nothing) == body(preset)
    assert "stream_options" not in body(preset, stream_options=None)
    assert Client(f"{preset}:m", api_key="k").source("hi", **nothing).request["params"] == nothing


@pytest.mark.parametrize("preset", ["openai", "openai-responses", "gemini"])
async def test_logprobs_come_back(simulator, preset):
    result = (await ask(simulator(tokens=5), preset, {"logprobs": True, "top_logprobs": 2})).result()
    assert "".join(each.token for each in result.logprobs) == result.text
    assert {len(each.top_logprobs) for each in result.logprobs} == {2}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


TEXT = {"type": "string"}


def test_strict_is_sent_explicitly_and_the_request_is_unchanged():
    loose = record(a=TEXT) | {"required": []}
    functions = [
        {"name": "a", "parameters": record(a=TEXT)},
        {"name": "b", "parameters": loose},
        {"name": "c", "parameters": record(a=TEXT), "strict": False},
    ]
    params = {
        "tools": [{"type": "function", "function": each} for each in functions],
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": record(a=TEXT)}},
    }
    before = repr(params)
    chat, responses = body("openai", **params), body("openai-responses", **params)
    closed = record(a=TEXT) | {"additionalProperties": False}
    for tools in [tool["function"] for tool in chat["tools"]], responses["tools"]:
        assert [tool["strict"] for tool in tools] == [True, False, False]
        assert [tool["parameters"] for tool in tools] == [closed, loose, record(a=TEXT)]
    for format in chat["response_format"]["json_schema"], responses["text"]["format"]:
        assert (format["strict"], format["schema"]) == (True, closed)
    assert repr(params) == before and "strict" not in repr(body("anthropic", **params))


@pytest.mark.parametrize(
    ("field", "allowed"),
    [
        ({"anyOf": [record(b=TEXT), {"type": "null"}]}, True),
        ({"type": "array", "items": {"$ref": "#"}}, True),
        (record(default=TEXT, oneOf={"enum": [1]}), True),
        ({"type": "object"}, False),
        ({"type": "object", "properties": {}}, False),
        (record(b=TEXT) | {"additionalProperties": TEXT}, False),
        ({"type": "array"}, False),
        ({"type": "array", "items": record(b=TEXT) | {"required": []}}, False),
        ({"oneOf": [TEXT]}, False),
        ({"$ref": "#/properties/b"}, False),
        (TEXT | {"format": "uri"}, False),
        (TEXT | {"pattern": "(?!a)"}, False),
        ({}, False),
        (True, False),
    ],
)
def test_which_schemas_can_be_strict(field, allowed):
    assert (strict_form(record(a=field)) is not None) == allowed


THOUGHTS = [
    Message("assistant", "a", "one", native=Native("openai", {"reasoning_content": "one"})),
    Message("assistant", "b", "two", native=Native("openai", {"reasoning": "two"})),
    Message("assistant", "c", "continued"),
    Message("assistant", "d", "signed", native=Native("anthropic", [])),
    {"role": "assistant", "content": "e"},
]


@pytest.mark.parametrize(
    ("model", "base_url", "field", "sent"),
    [
        ("deepseek", None, "reasoning_content", ["one", "two", "continued", "", ""]),
        ("llamacpp", None, "reasoning_content", ["one", "two", "continued", None, None]),
        ("vllm", None, "reasoning", ["one", "two", "continued", None, None]),
        ("ollama", None, "reasoning", ["one", "two", "continued", None, None]),
        ("groq", None, "reasoning", [None, "two", None, None, None]),
        ("groq", None, "reasoning_content", [None] * 5),
        ("mistral", None, "reasoning_content", [None] * 5),
        ("openai", None, "reasoning", [None] * 5),
        ("openai", LOOPBACK, "reasoning_content", ["one", None, None, None, None]),
    ],
)
def test_thinking_goes_back_as_the_endpoint_needs_it(model, base_url, field, sent):
    assert [turn.get(field) for turn in body(model, base_url, THOUGHTS)["messages"]] == sent


async def test_signed_thinking_goes_back_through_a_gateway():
    blocks = [{"type": "thinking", "thinking": "Hm", "signature": "s"}]
    with stub(
        lambda _: (200, sse(chat_event(thinking_blocks=blocks), chat_event("stop", content="a")))
    ) as gateway:
        message = (await ask(gateway)).result().message
        await ask(gateway, prompt=[*HI, message, *HI])
    assert gateway.requests[1].body["messages"][1]["thinking_blocks"] == blocks


@pytest.mark.parametrize(
    ("model", "variables", "url"),
    [
        ("bedrock:anthropic.claude-opus-5-6", {}, "bedrock-mantle.us-east-1.api.aws/anthropic/v1/messages"),
        ("bedrock:openai.gpt-6.1-sol", {}, "bedrock-mantle.us-east-1.api.aws/openai/v1/responses"),
        ("bedrock:openai.gpt-oss-120b", {}, "bedrock-mantle.us-east-1.api.aws/v1/chat/completions"),
        (
            "vertex:gemini-3.8-flash",
            {},
            "aiplatform.googleapis.com/v1beta1/projects/mine/locations/global"
            "/publishers/google/models/gemini-3.8-flash:streamGenerateContent?alt=sse",
        ),
        (
            "vertex:claude-haiku-4-5@20251001",
            {"CLOUD_ML_REGION": "us-east5"},
            "us-east5-aiplatform.googleapis.com/v1/projects/mine/locations/us-east5"
            "/publishers/anthropic/models/claude-haiku-4-5@20251001:streamRawPredict",
        ),
        ("vertex:m", {"GOOGLE_CLOUD_LOCATION": "eu"}, "aiplatform.eu.rep.googleapis.com/v1beta1/"),
        (
            "vertex:m",
            {"GOOGLE_VERTEX_BASE_URL": "https://own.invalid/v1/projects/p/locations/l"},
            "own.invalid/v1/projects/p/locations/l/publishers/",
        ),
    ],
)
def test_the_clouds_addresses(monkeypatch, model, variables, url):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert endpoint(model).request({}).url.startswith(f"https://{url}")


@pytest.mark.parametrize(
    ("model", "variable", "value"),
    [
        ("bedrock", "AWS_REGION", ""),
        ("bedrock", "AWS_REGION", "x.invalid/"),
        ("vertex", "GOOGLE_CLOUD_PROJECT", ""),
    ],
)
def test_a_missing_or_odd_cloud_setting_is_named(monkeypatch, model, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=variable):
        endpoint(model)


async def test_a_finish_reason_of_the_servers_own_can_be_given_a_meaning():
    with stub(lambda _: (200, sse(chat_event("finito", content="a")))) as server:
        assert isinstance((await ask(server)).error, UnknownFinishReason)
        assert (await ask(server, finish_reasons={"finito": "length"})).result().finish_reason == "length"
    with pytest.raises(ConfigError, match="finish_reasons"):
        client(server, finish_reasons={"finito": "fine"})


async def test_output_far_beyond_the_token_limit_is_given_up(simulator):
    endless = sse(*[chat_event(content="word " * 200)] * 1000)
    with stub(lambda r: None if "x-streamkit-probe" in r.headers else (200, endless), simulator()) as server:
        assert isinstance((await ask(server, params={"max_tokens": 5})).error, TooLarge)
        assert isinstance((await ask(server)).error, Truncated)
