"""Refusals that we can do something about: the first call works, and later ones do not meet them again."""

import itertools

import pytest
from tenacity import stop_after_attempt

from streamkit_engine import Agent, Chat, ConfigError, Retry, StreamQueue
from tests.client.asking import ask, client
from tests.client.stub import refusal, stub
from tests.scripts import finished

pytestmark = pytest.mark.anyio
ONCE = Retry(stop=stop_after_attempt(1))
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": CITY}}]


def look(city: str):
    return "sunny"


def as_current_openai(request):
    if "chat" in request.path and "tools" in request.body and request.body.get("reasoning_effort") != "none":
        return refusal(
            "Function tools with reasoning_effort are not supported for m in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
            param="reasoning_effort",
        )
    return None


def paths(server):
    return [request.path.rpartition("/")[2] for request in server.requests]


async def test_tools_go_to_responses_with_their_parameters_and_that_is_remembered(simulator, at_vendor):
    params = {
        "tools": [*TOOLS, {"type": "custom", "custom": {"name": "free"}}],
        "tool_choice": {"type": "function", "function": {"name": "look"}},
        "max_tokens": 99,
        "reasoning_effort": "low",
        "verbosity": "low",
        "response_format": {"type": "json_object"},
        "stream_options": {"include_usage": True},
        "system": "Be brief.",
    }
    with stub(as_current_openai, simulator()) as server:
        async with client(at_vendor("openai", server), retry=ONCE) as llm:
            identity = llm.source("hi", **params).request
            for _ in range(2):
                result = (await finished(llm.source("hi", **params))).result()
                assert (result.tool_calls[0].name, result.model) == ("look", "openai:m")
            assert llm.source("hi", **params).request == identity
            await llm.ask("hi", seed=1)
            await llm.ask("hi", tools=TOOLS, reasoning_effort="none", seed=1)
            with pytest.raises(ConfigError, match=r"only through the Responses API.*`seed`"):
                await llm.ask("hi", **params, seed=1)
    assert paths(server) == ["completions", "responses", "responses", "completions", "completions"]
    closed = CITY | {"additionalProperties": False}
    assert server.requests[1].body == {
        "model": "m",
        "stream": True,
        "input": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "tools": [
            {"type": "function", "name": "look", "parameters": closed, "strict": True},
            {"type": "custom", "name": "free"},
        ],
        "tool_choice": {"type": "function", "name": "look"},
        "max_output_tokens": 99,
        "reasoning": {"effort": "low"},
        "text": {"verbosity": "low", "format": {"type": "json_object"}},
    }


async def test_an_agents_steps_and_a_saved_chat_keep_their_reasoning(simulator, tmp_path):
    sim = simulator(tool_steps=2, reasoning_tokens=3, tokens=3)
    with stub(as_current_openai, sim) as server:
        async with client(server) as llm, Chat(Agent(llm, [look])) as chat:
            assert len((await chat.send("one").wait()).result().tool_calls) == 2
        chat.save(tmp_path / "chat")
        async with client(server) as llm, Chat(Agent(llm, [look])) as chat:
            chat.load(tmp_path / "chat")
            assert (await chat.send("two").wait()).result().text == sim.answer("two")
    assert paths(server) == ["completions", *["responses"] * 3] * 2
    sent = server.requests[-1].body["input"]
    assert sum(bool(item.get("encrypted_content")) for item in sent) == 5


def dislikes_stream_options(request):
    return refusal("Unknown field: stream_options") if "stream_options" in request.body else None


async def test_our_own_stream_options_are_left_out_and_the_users_are_not(simulator):
    with stub(dislikes_stream_options, simulator(tokens=3)) as server:
        async with client(server, retry=ONCE) as llm:
            for _ in range(2):
                await llm.ask("hi")
            assert len(server.requests) == 3
            stream = await finished(llm.source("hi", stream_options={"include_usage": True}))
    assert (stream.error.status, stream.attempts) == (400, 1)


async def test_an_error_that_only_quotes_stream_options_costs_other_requests_nothing(simulator):
    def quotes(request):
        return refusal(f"Invalid input: {request.body}") if "odd" in request.body else None

    with stub(quotes, simulator(tokens=3)) as server:
        async with client(server) as llm:
            assert (await finished(llm.source("hi", odd=1))).error.status == 400
            assert (await llm.ask("hi")).usage.output_tokens == 3


@pytest.mark.parametrize(
    ("words", "limits"),
    [
        (
            "max_tokens: 64000 > 4096, which is the maximum allowed number of output tokens",
            [64000, 4096, 4096],
        ),
        ("input length and `max_tokens` exceed context limit: 190000 + 64000 > 200000", [64000, 8192] * 2),
    ],
)
async def test_the_default_token_limit_gives_way_and_the_users_does_not(simulator, words, limits):
    with stub(
        lambda r: refusal(words) if r.body["max_tokens"] > 9000 else None, simulator(tokens=3)
    ) as server:
        async with client(server, "anthropic", retry=ONCE) as llm:
            for _ in range(2):
                await llm.ask("hi")
            assert [request.body["max_tokens"] for request in server.requests] == limits
            stream = await finished(llm.source("hi", max_tokens=64000))
    assert (stream.error.status, stream.attempts) == (400, 1)


async def test_a_gateway_to_openai_gets_the_token_limits_new_name(simulator):
    words = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    with stub(lambda r: refusal(words) if "max_tokens" in r.body else None, simulator()) as server:
        assert (await ask(server, params={"max_tokens": 3})).result().usage.output_tokens == 3


async def test_a_schema_that_is_refused_as_strict_is_sent_as_it_was_given(simulator):
    def dislikes(request):
        function = request.body["tools"][0]["function"]
        return (
            refusal("Invalid schema for function 'look'")
            if function["name"] == "look" and "strict" in function
            else None
        )

    with stub(dislikes, simulator(tokens=3)) as server:
        async with client(server, retry=ONCE) as llm:
            for name in "look", "look", "other":
                await llm.ask(
                    "hi", tools=[{"type": "function", "function": {"name": name, "parameters": CITY}}]
                )
    marks = [request.body["tools"][0]["function"].get("strict") for request in server.requests]
    assert marks == [True, None, None, True] and server.requests[1].body["tools"] == TOOLS


async def test_a_server_that_always_asks_for_a_change_is_given_up():
    ceilings = itertools.count(9000, -1)
    with stub(lambda _: refusal(f"max_tokens: 64000 > {next(ceilings)}, which is the maximum")) as server:
        stream = await ask(server, "anthropic")
    assert (stream.error.status, stream.attempts) == (400, 6)


async def test_a_crowd_that_meets_a_refusal_casts_no_doubt_on_the_endpoint(simulator):
    with stub(as_current_openai, simulator(tokens=2)) as server:
        async with client(server, retry=ONCE) as llm, StreamQueue(20) as queue:
            streams = [queue.enqueue(llm.source(str(n), tools=TOOLS)) for n in range(40)]
    assert {stream.status for stream in streams} == {"done"} and paths(server).count("completions") <= 20
    assert not any("x-streamkit-probe" in request.headers for request in server.requests)
