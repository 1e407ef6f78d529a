"""Made-up JSON, judged by a validator that we did not write."""

import datetime
import decimal
import enum
import json
import uuid
from typing import Annotated, Literal

import jsonschema
import msgspec
import pydantic
import pytest

from streamkit_engine.testing import Simulator
from tests.testing.wire import PATHS, ask, body_for, fetch, text


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: "list[Dog]"
    rival: "Dog | None"


class Record(pydantic.BaseModel):
    mood: Mood
    stars: Annotated[int, pydantic.Field(ge=1, le=5)]
    share: Annotated[float, pydantic.Field(gt=0, lt=1)]
    code: Annotated[str, pydantic.Field(pattern=r"^[A-Z]{2}-\d{3,}(x|yz)?$")]
    title: Annotated[str, pydantic.Field(min_length=30, max_length=31)]
    price: decimal.Decimal
    when: datetime.datetime
    id: uuid.UUID
    pair: tuple[int, bool]
    tags: Annotated[set[Mood], pydantic.Field(min_length=2)]
    counts: Annotated[dict[str, int], pydantic.Field(min_length=2)]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


class Tree(msgspec.Struct):
    children: "list[Tree]"


LABEL = {"type": "object", "properties": {"label": {"enum": ["a", "b", "c"]}}, "required": ["label"]}


@pytest.mark.parametrize(
    "schema",
    [
        Record.model_json_schema(),
        msgspec.json.schema(Tree),
        {},
        {"type": "object", "required": ["unlisted"]},
        {"type": ["integer", "null"], "exclusiveMaximum": -3, "multipleOf": 7},
        {"type": "integer", "minimum": 10**20},
        {"type": "number", "exclusiveMinimum": 0.0001, "exclusiveMaximum": 0.0002},
        {"type": "array", "items": {"type": "null"}, "maxItems": 0},
        {"type": "string", "pattern": r"^(?!a)[^b-y]\w*@[α-ω]+$", "minLength": 12},  # noqa: RUF001
        {"allOf": [LABEL, {"properties": {"n": {"type": "integer"}}, "required": ["n"]}]},
        {"properties": {"a": {"$ref": "#/definitions/a~1b"}}, "definitions": {"a/b": {"const": None}}},
    ],
)
def test_answers_fit(schema):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for number in range(40):
        validator.validate(json.loads(Simulator().answer(f"row {number}", schema)))


def test_answers_pass_the_type_itself_and_vary_with_the_prompt():
    answers = [Simulator().answer(f"row {number}", Record.model_json_schema()) for number in range(40)]
    assert {Record.model_validate_json(answer).stars for answer in answers} == {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("format", "asking"),
    [
        ("chat", {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": LABEL}}}),
        ("chat", {"structured_outputs": {"json": LABEL}}),
        ("responses", {"text": {"format": {"type": "json_schema", "name": "x", "schema": LABEL}}}),
        ("anthropic", {"output_config": {"format": {"type": "json_schema", "schema": LABEL}}}),
        ("gemini", {"generationConfig": {"responseJsonSchema": LABEL}}),
        ("gemini", {"generationConfig": {"response_schema": {**LABEL, "type": "OBJECT"}}}),
    ],
)
def test_every_format_can_ask(simulator, format, asking):
    sim = simulator()
    answer = text(ask(sim, format=format, **asking).data)
    assert answer == sim.answer("hi", LABEL) and json.loads(answer)["label"] in "abc"


def test_json_of_any_shape(simulator):
    assert type(json.loads(text(ask(simulator(), response_format={"type": "json_object"}).data))) is dict


def test_a_share_does_not_fit_and_asking_again_may_help(simulator):
    sim = simulator(invalid_output_rate=0.3)
    fits = [text(ask(sim, json_schema=LABEL).data) == sim.answer("hi", LABEL) for _ in range(100)]
    assert 55 < sum(fits) < 85
    always = simulator(invalid_output_rate=1)
    assert text(ask(always, json_schema=LABEL).data) == "{}"
    assert text(ask(always, json_schema={"type": "integer"}).data) == always.answer("hi")


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"$ref": "other.json"},
        {"type": "string", "minLength": 10**12},
        {"type": "string", "pattern": "("},
        {"type": "string", "pattern": "(a{9999}){9999}"},
        {"type": "object", "properties": 5},
    ],
)
def test_an_impossible_schema_gets_400(simulator, schema):
    response = fetch(simulator(), PATHS["chat"], body_for("chat", json_schema=schema))
    assert response.status == 400 and b"cannot make a value" in response.data
