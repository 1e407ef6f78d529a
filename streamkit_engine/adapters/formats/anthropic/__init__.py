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


def _enforceable(schema: Any) -> Any:
    """Anthropic refuses bounds and open objects. As in its SDK, bounds go into the description."""
    if isinstance(schema, list):
        return [_enforceable(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    # Under `properties`, a field of such a name has a schema as its value, and is no bound.
    bounds = {key: schema[key] for key in _BOUNDS if isinstance(schema.get(key), int | float | str)}
    kept = {
        key: value if key in ("const", "enum", "default") and "type" in schema else _enforceable(value)
        for key, value in schema.items()
        if key not in bounds
    }
    if schema.get("type") == "object" and schema.get("properties"):
        kept.setdefault("additionalProperties", False)
    return kept | ({"description": f"{kept.get('description', '')} {bounds}".strip()} if bounds else {})


def _tool(function: Body) -> Body:
    tool = declaration(function, "input_schema")
    if function.get("strict"):
        tool |= {"strict": True, "input_schema": _enforceable(tool["input_schema"])}
    return tool


FORMAT = Format(
    name="anthropic",
    path="/messages",
    decoder=AnthropicDecoder,
    write_turns=to_anthropic,
    turns_field="messages",
    moved={"max_completion_tokens": "max_tokens", "stop": "stop_sequences"},
    max_tokens=("max_tokens",),
    write_tools=lambda functions: [_tool(each) for each in functions],
    write_choice=_anthropic_choice,
    write_schema=lambda schema: {
        "output_config.format": {"type": "json_schema", "schema": _enforceable(schema.get("schema"))}
    },
    constraints=("output_config.format", "output_format", "tool_choice.name"),
)
