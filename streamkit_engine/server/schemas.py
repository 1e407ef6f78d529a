"""Limits on the JSON Schema that a caller sends. It is compiled and applied on the event loop."""

from collections.abc import Mapping
from typing import Any

import jsonschema_rs

from ..agents.requested import PARAMETERS, requested_schemas
from ..errors import ConfigError
from ..runtime.json import encode

_LARGEST = 100_000  # bytes
_MOST_PATTERNS = 100
# Each level of the first two doubles the cost of a check, and the third would hide patterns from the count.
_COSTLY = ("unevaluatedProperties", "unevaluatedItems", "patternProperties")
_LINEAR_TIME = jsonschema_rs.RegexOptions(size_limit=10**6)


def check_schemas(params: Mapping[str, Any]) -> None:
    """Raises `ConfigError` if checking an answer against what `params` ask for could hold others up."""
    names = sorted(PARAMETERS.intersection(params))
    if sum(len(encode(params[name])) for name in names) > _LARGEST:
        raise ConfigError(f"{' and '.join(names)} may take up to {_LARGEST:,} bytes")
    for place, schema, _ in requested_schemas(params):
        if why := _refusal(schema):
            raise ConfigError(f"this server does not take the schema in `{place}`: {why}")


def _refusal(schema: Any) -> str | None:
    if not isinstance(schema, dict):
        return "it must be an object"
    written = encode(schema).decode()
    for keyword in _COSTLY:
        if f'"{keyword}":' in written:
            return f"it uses {keyword}"
    patterns = written.count('"pattern":')
    if patterns > _MOST_PATTERNS:
        return f"it has more than {_MOST_PATTERNS} patterns"
    if patterns:
        try:
            jsonschema_rs.validator_for(schema, offline=True, pattern_options=_LINEAR_TIME)
        except ValueError as error:
            problem = str(error).partition("\n")[0]
            return f"{problem}. A pattern must be small, with no lookaround or backreference"
    return None
