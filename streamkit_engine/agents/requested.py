"""The schemas that a request's parameters ask for, in any format's spelling."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from ..adapters.formats.format import lookup

# Objects with a `type`: OpenAI Chat's, Responses', and Anthropic's two.
_FORMATS = ("response_format", "text.format", "output_config.format", "output_format")
# llama.cpp's and vLLM's, old and new.
_SCHEMAS = ("json_schema", "guided_json", "structured_outputs.json")
_CHOICES = ("guided_choice", "structured_outputs.choice")
_GEMINI_CONFIGS = ("generationConfig", "generation_config")
_GEMINI_FIELDS = ("response_schema", "response_json_schema", "response_mime_type")
PARAMETERS = frozenset(
    place.partition(".")[0] for place in (*_FORMATS, *_SCHEMAS, *_CHOICES, *_GEMINI_CONFIGS, *_GEMINI_FIELDS)
)
"""A request with none of these asks for no schema."""

_AN_OBJECT = {"type": "object"}
_COUNT = re.compile(r"(min|max)(Items|Length|Properties)")


class Requested(NamedTuple):
    place: str
    schema: Any
    bare: bool = False
    """The answer is a word from a list, written as it is and not as JSON."""


def requested_schemas(params: Mapping[str, Any]) -> Iterator[Requested]:
    """A request that is meant for several formats may name one in each."""
    given = dict(params)
    for place in _FORMATS:
        format = lookup(given, place)
        if lookup(format, "type") in ("json_schema", "json_object"):
            schema = lookup(format, "json_schema.schema") or format.get("schema")
            yield Requested(place, schema or (_AN_OBJECT if format["type"] == "json_object" else {}))
    for place in _SCHEMAS:
        if (schema := lookup(given, place)) is not None:
            yield Requested(place, schema)
    if lookup(given, "structured_outputs.json_object"):
        yield Requested("structured_outputs.json_object", _AN_OBJECT)
    for place in _CHOICES:
        if choices := lookup(given, place):
            yield Requested(place, {"enum": choices}, bare=True)
    for place in _GEMINI_CONFIGS:
        yield from _gemini(place, given.get(place))
    yield from _gemini("response_schema", {name: given.get(name) for name in _GEMINI_FIELDS})


def _gemini(place: str, config: Any) -> Iterator[Requested]:
    config = _camel_cased(config)
    media_type, schema = config.get("responseMimeType"), config.get("responseJsonSchema")
    if schema is None and config.get("responseSchema") is not None:
        schema = _from_openapi(config["responseSchema"])
    if schema is not None or media_type == "application/json":
        yield Requested(place, schema or {}, bare=media_type == "text/x.enum")
    formats = config.get("responseFormat")
    for format in formats if isinstance(formats, list) else [formats]:
        text = _camel_cased(lookup(format, "text"))
        if text.get("schema") or str(text.get("mimeType")).lower().endswith("json"):
            yield Requested(place, text.get("schema") or {})


def _camel_cased(fields: Any) -> dict[str, Any]:
    """Gemini takes each field in either case."""
    if not isinstance(fields, dict):
        return {}
    return {re.sub("_([a-z])", lambda found: found[1].upper(), key): value for key, value in fields.items()}


def _from_openapi(given: Any) -> Any:
    """Gemini's `Schema` as a JSON Schema. What is malformed is left so, for the validator to name."""
    if not isinstance(given, dict):
        return given
    schema: dict[str, Any] = {}
    for key, value in _camel_cased(given).items():
        if key in ("properties", "defs") and isinstance(value, dict):
            schema[key] = {name: _from_openapi(part) for name, part in value.items()}
        elif key == "anyOf" and isinstance(value, list):
            schema[key] = [_from_openapi(part) for part in value]
        elif key in ("items", "additionalProperties"):
            schema[key] = _from_openapi(value)
        elif key == "type" and isinstance(value, str):
            schema |= {} if value.upper() == "TYPE_UNSPECIFIED" else {key: value.lower()}
        elif _COUNT.fullmatch(key):
            schema[key] = _number(value)
        elif value is not None:
            schema["$ref" if key == "ref" else key] = value
    if schema.get("type") in ("integer", "number") and isinstance(schema.get("enum"), list):
        schema["enum"] = [_number(each) for each in schema["enum"]]
    if schema.pop("nullable", False):
        definitions = {"defs": schema.pop("defs")} if "defs" in schema else {}
        return {"anyOf": [schema, {"type": "null"}], **definitions}
    return schema


def _number(value: Any) -> Any:
    """Gemini writes counts, and the members of any enum, as strings."""
    try:
        return msgspec.convert(value, int | float, strict=False)
    except ValueError:
        return value
