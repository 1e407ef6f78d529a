"""An answer as a typed object."""

import re
from typing import Any

import msgspec

from .schemas import Shape

_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)


class Output:
    def __init__(self, type: Any) -> None:
        self._shape = Shape(type, "output_type")
        # Providers take only an object at the root.
        self._wrapped = self._shape.schema.get("type") != "object"
        if self._wrapped:
            self._shape = Shape(msgspec.defstruct("Output", [("value", type)]), "output_type")
        self._schema = _closed(self._shape.schema)
        self.response_format = {
            "type": "json_schema",
            "json_schema": {"name": "output", "schema": self._schema},
        }

    def check(self, text: str) -> Any:
        """The JSON data of a valid answer. Raises a `ValueError` for any other."""
        fenced = _FENCED.fullmatch(text.strip())
        data = msgspec.json.decode(fenced[1] if fenced else text)
        self._build(data)
        return data["value"] if self._wrapped else data

    def _build(self, data: Any) -> Any:
        return self._shape.read(msgspec.json.encode(data))

    def typed(self, data: Any) -> Any:
        return self._build({"value": data}).value if self._wrapped else self._build(data)

    def correction(self, error: ValueError) -> str:
        schema = msgspec.json.encode(self._schema).decode()
        return (
            f"That answer is invalid: {error}\nAnswer again, with only JSON that fits this schema: {schema}"
        )


def _closed(schema: Any) -> Any:
    """Anthropic refuses a schema with an object that allows other fields."""
    if isinstance(schema, list):
        return [_closed(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {key: _closed(part) for key, part in schema.items()}
    is_record = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False} | closed if is_record else closed
