"""Anthropic Messages."""

from typing import Any

from ..format import Body, Format, declaration
from .decoder import AnthropicDecoder
from .messages import to_anthropic

_BOUNDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "minItems", "maxItems", "uniqueItems"),
)


def _anthropic_choice(mode: str, name: str | None) -> Body:
    choice = {"type": "tool", "name": name} if name else {"type": "any" if mode == "required" else mode}
    return {"tool_choice": choice}


def _bounds_in_words(schema: Any) -> Any:
    """Anthropic refuses bounds in an output schema, so they go into the description, as its SDK has it."""
    if isinstance(schema, list):
        return [_bounds_in_words(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    # Under `properties`, a field of such a name has a schema as its value, and is no bound.
    bounds = {key: schema[key] for key in _BOUNDS if isinstance(schema.get(key), int | float | str)}
    kept = {
        key: value if key in ("const", "enum", "default") and "type" in schema else _bounds_in_words(value)
        for key, value in schema.items()
        if key not in bounds
    }
    return kept | ({"description": f"{kept.get('description', '')} {bounds}".strip()} if bounds else {})


FORMAT = Format(
    name="anthropic",
    path="/messages",
    decoder=AnthropicDecoder,
    write_turns=to_anthropic,
    turns_field="messages",
    moved={"max_completion_tokens": "max_tokens", "stop": "stop_sequences"},
    max_tokens=("max_tokens",),
    write_tools=lambda functions: [declaration(each, "input_schema") for each in functions],
    write_choice=_anthropic_choice,
    write_schema=lambda schema: {
        "output_config.format": {"type": "json_schema", "schema": _bounds_in_words(schema.get("schema"))}
    },
    constraints=("output_config.format", "output_format", "tool_choice.name"),
)
