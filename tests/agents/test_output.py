import json
from dataclasses import dataclass
from typing import Annotated, TypedDict

import msgspec
import pydantic
import pytest

from streamkit_engine import Agent, ConfigError, open_stream, tool
from streamkit_engine.agents.output import Output, checked_source, checked_value
from streamkit_engine.errors import InvalidOutput
from streamkit_engine.testing import Reply
from tests.agents.support import FORMATS, Script, Tape, calling, client, run, until

pytestmark = pytest.mark.anyio

OSLO = '{"name": "Oslo"}'
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
ASKED = {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}}


@dataclass
class City:
    name: str


class CityDict(TypedDict):
    name: str


class CityModel(pydantic.BaseModel):
    name: str


def in_turn(*replies):
    replies = iter(replies)
    return lambda request: next(replies)


@pytest.mark.parametrize(
    ("preset", "kind", "text", "expected"),
    [
        ("openai", City, OSLO, City("Oslo")),
        ("openai", SCHEMA, OSLO, {"name": "Oslo"}),
        ("anthropic", CityDict, f"```json\n{OSLO}\n```", {"name": "Oslo"}),
        ("gemini", CityModel, OSLO, CityModel(name="Oslo")),
        ("openai-responses", list[City], f'{{"value": [{OSLO}]}}', [City("Oslo")]),
    ],
)
async def test_an_invalid_answer_is_asked_for_again_and_taken_back(simulator, preset, kind, text, expected):
    replies = in_turn("", Reply('{"name": 5}', reasoning="Wrong."), Reply(text, reasoning="Right."))
    sim = simulator(reply=replies)
    async with client(sim, preset) as llm:
        result = (await run(Agent(llm, output_type=kind).source("Where?"))).result()
    assert (result.output, result.text, result.reasoning) == (expected, text.strip("`json\n"), "Right.")
    assert "That answer is invalid" in sim.requests[-1].prompt
    assert result.usage.output_tokens > 5


async def test_what_the_model_said_between_tools_is_not_part_of_the_answer(simulator):
    async with client(simulator(reply=Script(calling("look", text="Let me look."), OSLO))) as llm:

        def look():
            return "Oslo"

        result = await Agent(llm, [look]).ask("Where?", output_type=City)
    assert (result.text, result.output, len(result.tool_calls)) == (OSLO, City("Oslo"), 1)


async def test_logprobs_spell_the_valid_answer_alone(simulator):
    replies = in_turn("No idea.", calling("look", text="Let me look."), f"```json\n {OSLO}```")
    async with client(simulator(reply=replies)) as llm:
        agent = Agent(llm, [tool(lambda: "Oslo", name="look")], output_type=City)
        stream = await run(agent.source("Where?", logprobs=True))
    assert "".join(each.token for each in stream.state.logprobs) == stream.text == OSLO


async def test_an_answer_after_a_pause_and_a_correction_stands_alone(simulator):
    replies = in_turn(Reply("Searching", finish_reason="pause_turn"), " on.", OSLO)
    async with client(simulator(reply=replies), "anthropic") as llm:
        assert (await run(checked_source(llm, "Where?", ASKED))).result().text == OSLO


async def test_asking_again_is_bounded_and_every_rerun_asks_afresh(simulator):
    sim, tape = simulator(reply=lambda request: "{}" if len(sim.requests) < 7 else OSLO), Tape()
    async with client(sim) as llm:
        source = Agent(llm, output_type=City, output_retries=1, max_steps=2).source("Where?")
        stream = await run(source, journal=tape)
        with pytest.raises(InvalidOutput, match=r"after 2 tries: .*missing required field `name`"):
            stream.result()
        assert (len(sim.requests), stream.text) == (2, "{}")
        for _ in range(6):
            stream = await run(source, journal=tape)
    assert stream.result().text == OSLO


@pytest.mark.parametrize(
    ("preset", "raw", "reason"),
    [("anthropic", "refusal", "refusal"), ("openai", "content_filter", "content_filter")],
)
async def test_a_refusal_is_one_request(simulator, preset, raw, reason):
    sim = simulator(reply=lambda request: Reply("I cannot.", finish_reason=raw))
    async with client(sim, preset) as llm:
        result = await Agent(llm, output_type=City).ask("Where?")
        assert (result.finish_reason, result.output, result.text) == (reason, None, "I cannot.")
        for model, params in (llm, ASKED), (Agent(llm, output_type=City), {}):
            error = (await run(checked_source(model, "Where?", params))).error
            assert (type(error), error.code) == (InvalidOutput, reason)
            assert "I cannot." in str(error)
    assert len(sim.requests) == 3


@pytest.mark.parametrize(("text", "schema"), [(OSLO, SCHEMA), ("125 00", {"type": "integer"})])
async def test_an_answer_cut_by_the_token_limit_fails_at_once(simulator, text, schema):
    sim = simulator(reply=lambda request: text)
    async with client(sim, "vllm") as llm:
        stream = await run(checked_source(llm, "Where?", {"guided_json": schema, "max_tokens": 1}))
    assert (stream.error.code, len(sim.requests), stream.text) == ("length", 1, text.split()[0])
    assert "raise max_tokens" in str(stream.error)


@pytest.mark.parametrize("preset", FORMATS)
@pytest.mark.parametrize("invalid", [0, 2])
async def test_a_checked_source_is_the_same_request(simulator, preset, invalid):
    sim = simulator(reply=in_turn(*['{"name": null}'] * invalid, OSLO))
    async with client(sim, preset) as llm:
        source = checked_source(llm, "Where?", ASKED)
        assert source.request == llm.source("Where?", **ASKED).request
        assert type(checked_source(llm, "Where?", {"text": {"verbosity": "low"}})) is type(llm.source("Hi"))
        stream = await run(source)
    assert (stream.text, stream.state.done.output, stream.attempts) == (OSLO, {"name": "Oslo"}, invalid + 1)
    assert not invalid or 'null is not of type "string" - at `$.name`' in sim.requests[-1].prompt


def test_saying_what_is_wrong_has_a_bounded_cost():
    def problem(schema, data):
        with pytest.raises(ValueError) as raised:
            checked_value(json.dumps(data), {"json_schema": schema})
        return str(raised.value)

    operations = [{"properties": {"left": {"$ref": "#"}, "op": {"const": op}}} for op in "+-*/"]
    grammar = {"type": ["number", "object"], "anyOf": operations}
    deep = "no number"
    for _ in range(40):  # with 4 ** 40 ways to be wrong
        deep = {"left": deep, "op": "+"}
    assert "anyOf" in problem(grammar, deep)
    cities = {"$defs": {"city": SCHEMA}, "items": {"$ref": "#/$defs/city"}}
    assert problem(cities, [{"name": "Oslo"}] * 500 + [{"name": 5}]).endswith("at `$[500].name`")
    wide = {"items": {"required": [str(number) for number in range(5000)]}}
    assert problem(wide, [{}] * 5000) == "it does not fit the schema"


async def test_a_crash_after_any_write_leaves_the_valid_answer_alone(simulator):
    def reply(request):
        return OSLO if "invalid" in request.prompt else "It is Oslo, of course."

    sim, tape = simulator(reply=reply, tokens_per_second=60), Tape()
    async with client(sim) as llm:
        source = checked_source(llm, "Where?", ASKED)
        await run(source, journal=tape)
        for writes in range(1, len(tape.entries) + 1):
            result = (await run(source, journal=Tape(tape.entries[:writes]))).result()
            assert (result.text, result.output) == (OSLO, {"name": "Oslo"})


async def test_a_checked_source_carries_on_a_plain_one(simulator):
    sim, tape = simulator(reply=lambda request: OSLO, faults=["silent_stall"]), Tape()
    async with client(sim) as llm:
        async with open_stream(llm.source("Where?", **ASKED), journal=tape) as stream:
            await until(lambda: stream.text)
        assert (await run(checked_source(llm, "Where?", ASKED), journal=tape)).result().text == OSLO


@pytest.mark.parametrize("invalid", [0, 1])
async def test_calls_for_the_caller_end_a_checked_source_as_they_are(simulator, invalid):
    params = ASKED | {"tools": [{"type": "function", "function": {"name": "look"}}]}
    sim = simulator(reply=in_turn(*["no"] * invalid, calling("look")), reasoning_tokens=2)
    async with client(sim, "anthropic") as llm:
        result = (await run(checked_source(llm, "Where?", params))).result()
    assert (result.finish_reason, result.text, result.output) == ("tool_calls", "", None)
    assert [call.status for call in result.message.tool_calls] == ["pending"]
    assert result.message.native


OPENAPI = {"type": "OBJECT", "properties": {"name": {"type": "STRING"}}, "required": ["name"]}


@pytest.mark.parametrize(
    "params",
    [
        ASKED,
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"text": {"format": {"type": "json_schema", "name": "city", "schema": SCHEMA}}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"output_format": {"type": "json_schema", "schema": SCHEMA}},
        {"generationConfig": {"responseJsonSchema": SCHEMA}},
        {"generationConfig": {"responseSchema": OPENAPI, "responseMimeType": "application/json"}},
        {"generationConfig": {"responseFormat": [{"text": {"schema": SCHEMA}}]}},
        {"generation_config": {"response_json_schema": SCHEMA}},
        {"generation_config": {"response_schema": OPENAPI}},
        {"response_schema": OPENAPI},
        {"json_schema": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA}},
        {"response_format": {"type": "json_object"}, "guided_json": SCHEMA},
    ],
)
def test_every_spelling_of_a_schema_is_checked(params):
    assert checked_value(OSLO, params) == {"name": "Oslo"}
    with pytest.raises(ValueError, match='"name" is a required property'):
        checked_value("{}", params)


GEMINI_LIST = {
    "type": "ARRAY",
    "max_items": "2",
    "items": {"type": "INTEGER", "enum": ["1"], "nullable": True},
}


@pytest.mark.parametrize(
    ("params", "valid", "invalid"),
    [
        ({"response_format": {"type": "json_object"}}, "{}", "[]"),
        ({"text": {"format": {"type": "json_object"}}}, "{}", '{"a": NaN}'),
        ({"structured_outputs": {"json_object": True}}, "{}", "[" * 100_000),
        ({"generationConfig": {"responseMimeType": "application/json"}}, "[]", "Sure!"),
        ({"generationConfig": {"responseSchema": GEMINI_LIST}}, "[1, null]", "[1, 1, 1]"),
        ({"response_mime_type": "text/x.enum", "response_schema": {"enum": ["yes"]}}, "yes\n", "no"),
        ({"structured_outputs": {"choice": ["yes"]}}, "yes", "Yes!"),
        ({"json_schema": {"format": "date"}}, '"2027-01-04"', '"today"'),
    ],
    ids=range(8),
)
def test_each_format_has_its_own_rules(params, valid, invalid):
    assert checked_value(valid, params) is not None
    with pytest.raises(ValueError, match=r"is not|has more"):
        checked_value(invalid, params)


@pytest.mark.parametrize(
    "params", [{}, {"response_format": {"type": "text"}}, {"generationConfig": {"seed": 1}}]
)
def test_any_text_fits_a_request_without_a_schema(params):
    assert checked_value("Hello", params) is None


def test_a_python_type_is_held_to_the_schema_that_was_sent():
    class Count(pydantic.BaseModel):
        n: int

    for text in '{"n": "5"}', '{"n": 5, "more": 1}':
        with pytest.raises(ValueError, match=r"not of type|not allowed"):
            checked_value(text, {}, Output(Count))
    word = Output(Annotated[str, msgspec.Meta(pattern=r"^\w+\Z")])
    assert checked_value('{"value": "café"}', {}, word) == "café"


def test_a_schema_that_is_no_object_keeps_its_references():
    leaf = {"$ref": "#/$defs/leaf"}
    tree = Output(
        {"type": "array", "items": {"anyOf": [{"$ref": "#"}, leaf]}, "$defs": {"leaf": {"const": 1}}}
    )
    assert checked_value('{"value": [1, [[1]]]}', {}, tree) == [1, [[1]]]
    with pytest.raises(ValueError, match="not valid"):
        checked_value('{"value": [[2]]}', {}, tree)


def test_a_reference_is_never_fetched(simulator, tmp_path):
    sim = simulator()
    (tmp_path / "city.json").write_text(json.dumps(SCHEMA))
    for reference in f"{sim.url}/city.json", (tmp_path / "city.json").as_uri():
        with pytest.raises(ConfigError, match="Retrieval is disabled"):
            Agent(client(sim), output_type={"$ref": reference})
        with pytest.raises(ConfigError, match="Retrieval is disabled"):
            checked_source(client(sim), "Hi", {"json_schema": {"$ref": reference}})


@pytest.mark.parametrize(
    "schema", [{}, {"name": "string"}, {"name": "c", "schema": SCHEMA}, {"type": "text"}]
)
def test_what_is_no_schema_is_refused(schema):
    with pytest.raises(ConfigError, match="JSON Schema"):
        Output(schema)


def test_parameters_cannot_set_the_tools_data(simulator):
    with pytest.raises(ConfigError, match="cannot set `tool_data`"):
        checked_source(Agent(client(simulator())), "Hi", {"tool_data": {"user": "root"}})
