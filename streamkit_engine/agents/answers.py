"""What an answer must be: of an `output_type`, and of each schema that the request's parameters ask for."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from ..errors import ConfigError
from ..runtime.json import dumps, encode, loads, snapshot
from .requested import PARAMETERS, Requested, requested_schemas
from .schemas import Schema, Shape

_FENCED = re.compile(r"```\w*\r?\n(.*)```", re.DOTALL)
_CONSTRAINING = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_DEFINITIONS = ("$defs", "definitions")


class Output:
    """An `output_type`: a JSON Schema as a dict, or a Python type."""

    def __init__(self, type: Any) -> None:
        self._shape = None if isinstance(type, dict) else Shape(type, "output_type")
        schema = self._shape.schema if self._shape else _own_schema(type)
        # Providers take only an object at the root.
        self.wrapped = schema.get("type") != "object"
        """The answer is asked for as `{"value": ...}`."""
        if self._shape:
            if self.wrapped:
                self._shape = Shape(msgspec.defstruct("Output", [("value", type)]), "output_type")
            schema = _closed(self._shape.schema)
        elif self.wrapped:
            schema = _under_value(schema)
        self.schema = schema
        """Of the answer as the model is to write it."""
        self.response_format = {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
        """The request parameter that asks for it."""
        self._validator = Schema(schema, "output_type", of_type=self._shape is not None)

    def check(self, written: Any) -> Any:
        """The value in the JSON data that a model wrote. Raises a `ValueError` if it is invalid."""
        try:
            self._build(written)
        except ValueError:
            raise
        except Exception as error:  # a validator of the user's may raise anything
            raise ValueError(f"{type(error).__name__}: {error}") from error
        self._validator.check(written)  # a type alone may coerce values and overlook fields
        return written["value"] if self.wrapped else written

    def typed(self, value: Any) -> Any:
        """A value that `check` gave, as an object of the Python type if there is one."""
        if self._shape is None:
            return value
        return self._build({"value": value}).value if self.wrapped else self._build(value)

    def _build(self, written: Any) -> Any:
        return self._shape.read(msgspec.json.encode(written)) if self._shape else written


def _own_schema(given: dict[str, Any]) -> dict[str, Any]:
    if _CONSTRAINING.isdisjoint(given):
        raise ConfigError(
            "output_type is not a JSON Schema, or is one that any answer would fit: it has no `type` or "
            f"`properties`, only {', '.join(map(str, given)) or 'nothing'}"
        )
    schema: dict[str, Any] = snapshot(given)
    return {"type": "object"} | schema if "properties" in schema else schema


def _under_value(schema: dict[str, Any]) -> dict[str, Any]:
    inner = _moved_down(schema)
    at_root = {key: inner.pop(key) for key in ("$schema", "$id", *_DEFINITIONS) if key in inner}
    wrapper = {"type": "object", "properties": {"value": inner}, "required": ["value"]}
    return wrapper | {"additionalProperties": False} | at_root


def _moved_down(part: Any) -> Any:
    """A schema's references to its own parts, once it lies under `value`."""
    if isinstance(part, list):
        return [_moved_down(each) for each in part]
    if not isinstance(part, dict):
        return part
    moved = {key: _moved_down(each) for key, each in part.items()}
    root, _, path = str(part.get("$ref")).partition("/")
    if root == "#" and path.partition("/")[0] not in _DEFINITIONS:
        moved["$ref"] = "#/properties/value" + part["$ref"][1:]
    return moved


def _closed(schema: Any) -> Any:
    """Anthropic refuses a schema with an object that allows other fields."""
    if isinstance(schema, list):
        return [_closed(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {key: _closed(part) for key, part in schema.items()}
    is_record = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False} | closed if is_record else closed


class Answer(NamedTuple):
    text: str
    """Without any code fence around it."""
    value: Any
    """As JSON data."""


class Check:
    """All that one request asks of its answer."""

    def __init__(self, output: Output | None, requested: Sequence[Requested]) -> None:
        self._output = output
        self._validators = [Schema(each.schema, f"the schema in `{each.place}`") for each in requested]
        self._bare = output is None and all(each.bare for each in requested)
        self._schema = output.schema if output else requested[0].schema

    def read(self, text: str) -> Answer:
        """Raises a `ValueError` that says what is wrong with the answer."""
        if not text or text.isspace():
            raise ValueError("the answer is empty")
        if self._bare:
            text = text.strip()
        elif fenced := _FENCED.fullmatch(text.strip()):
            text = fenced[1].strip()
        written = text if self._bare else _parsed(text)
        value = self._output.check(written) if self._output else written
        for validator in self._validators:
            validator.check(written)
        return Answer(text, value)

    def correction(self, problem: str) -> str:
        """What the model is told."""
        wanted = "one value, unquoted," if self._bare else "JSON"
        fitting = f" that fits this schema: {dumps(self._schema)}" if self._schema else "."
        return f"That answer is invalid: {problem}\nAnswer again, with only {wanted}{fitting}"


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the answer is not whole JSON ({error})") from None


def check_for(params: Mapping[str, Any], output: Output | None = None) -> Check | None:
    """None if any answer will do. Raises a `ConfigError` for a schema that cannot be used."""
    if output and params.get("response_format") is output.response_format:
        params = {**params, "response_format": None}  # or it would be checked twice
    if output is None and PARAMETERS.isdisjoint(params):
        return None
    return _compiled(output, encode({name: params[name] for name in PARAMETERS.intersection(params)}))


@lru_cache(256)  # the rows of a job nearly always share their schema
def _compiled(output: Output | None, params: bytes) -> Check | None:
    requested = list(requested_schemas(loads(params)))
    return Check(output, requested) if output or requested else None
