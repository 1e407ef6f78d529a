"""OpenAI's strict mode, without which a schema is only a hint.

It takes a subset of JSON Schema and refuses the rest, so a schema is strict only if all of it is known to be
in that subset. The one change that is made to it is to forbid fields that it does not name, so whatever fits
the strict form also fits the original.
"""

import re
from typing import Any

_TYPED = {"type", "$ref", "anyOf", "enum", "const"}
_KEYWORDS = _TYPED | {
    *("title", "description", "$schema", "$defs", "definitions"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("pattern", "format", "minLength", "maxLength"),
}
_FORMATS = (None, "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")
_DEEPEST = 10


class _NotStrict(Exception):
    pass


def with_strict(params: dict[str, Any], places: tuple[str, ...]) -> dict[str, Any]:
    """A copy of OpenAI Chat parameters in which each schema at `places` says whether it is strict."""
    params = dict(params)
    if "tools" in places and isinstance(params.get("tools"), list | tuple):
        params["tools"] = [_marked(tool, "function", "parameters") for tool in params["tools"]]
    if "response_format" in places and "response_format" in params:
        params["response_format"] = _marked(params["response_format"], "json_schema", "schema")
    return params


def _marked(wrapper: Any, kind: str, schema_field: str) -> Any:
    holder = wrapper.get(kind) if isinstance(wrapper, dict) else None
    if not isinstance(holder, dict) or holder.get("strict") is not None:
        return wrapper
    schema = strict_form(holder.get(schema_field))
    marks = {"strict": False} if schema is None else {schema_field: schema, "strict": True}
    return {**wrapper, kind: {**holder, **marks}}


def strict_form(schema: Any) -> dict[str, Any] | None:
    """The schema as strict mode takes it, or None if that would change what it means."""
    if not isinstance(schema, dict) or schema.get("type") != "object" or "anyOf" in schema:
        return None
    try:
        return _strict(schema, 0)
    except (_NotStrict, TypeError, AttributeError):  # the provider will name what is malformed
        return None


def _strict(schema: dict[str, Any], depth: int) -> dict[str, Any]:
    if depth > _DEEPEST or not _is_in_subset(schema):
        raise _NotStrict
    strict, kind = dict(schema), schema.get("type")
    kinds = kind if isinstance(kind, list) else [kind]
    for group in "properties", "$defs", "definitions":
        if group in schema:
            strict[group] = {name: _strict(part, depth + 1) for name, part in schema[group].items()}
    if "anyOf" in schema:
        strict["anyOf"] = [_strict(part, depth + 1) for part in schema["anyOf"]]
    if "array" in kinds:
        strict["items"] = _strict(schema.get("items", {}), depth + 1)
    if "object" in kinds or "properties" in schema:
        names = list(schema.get("properties", ()))
        # An object that names no fields is meant to hold any.
        is_open = schema.get("additionalProperties", not names) is not False
        if is_open or set(names) != set(schema.get("required", ())):
            raise _NotStrict
        strict.setdefault("properties", {})
        strict.setdefault("required", [])
        strict["additionalProperties"] = False
    return strict


def _is_in_subset(schema: dict[str, Any]) -> bool:
    if "$ref" in schema:
        return len(schema) == 1 and bool(_REFERENCE.fullmatch(schema["$ref"]))
    return (
        _KEYWORDS.issuperset(schema)
        and not _TYPED.isdisjoint(schema)
        and schema.get("format") in _FORMATS
        and not _LOOKAROUND.search(schema.get("pattern", ""))
    )
