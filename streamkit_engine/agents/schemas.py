"""Python types as JSON schemas, and JSON as checked Python values."""

import json
from pathlib import PurePath
from typing import Any

import msgspec

from ..errors import ConfigError


class Shape:
    """A type that a model is to write: anything msgspec knows, a path or a pydantic model."""

    def __init__(self, type: Any, what: str) -> None:
        try:
            self.schema = _schema(type)
            self._decoder = msgspec.json.Decoder(type, dec_hook=_build)
        except (TypeError, NameError) as error:
            raise ConfigError(f"{what} cannot be described as JSON: {error}") from None

    def read(self, text: str | bytes) -> Any:
        """Raises a `ValueError` that says what is wrong, and where."""
        return self._decoder.decode(text)


def _schema(type: Any) -> dict[str, Any]:
    foreign: dict[str, Any] = {}

    def describe(cls: Any) -> dict[str, Any]:
        if cls is object:
            return {}
        if issubclass(cls, PurePath):
            return {"type": "string"}
        if not hasattr(cls, "model_json_schema"):
            raise TypeError(f"{cls.__name__} is no JSON type, dataclass, TypedDict, Struct or pydantic model")
        described: dict[str, Any] = cls.model_json_schema()
        foreign.update(described.pop("$defs", {}))
        return described

    schema = msgspec.json.schema(type, schema_hook=describe)
    definitions = foreign | schema.pop("$defs", {})
    if reference := schema.pop("$ref", None):  # providers want the object itself at the root
        name = reference.rpartition("/")[2]
        recursive = json.dumps(reference) in json.dumps(definitions)
        schema |= definitions[name] if recursive else definitions.pop(name)
    return schema | ({"$defs": definitions} if definitions else {})


def _build(cls: Any, value: Any) -> Any:
    if hasattr(cls, "model_validate_json"):
        return cls.model_validate_json(msgspec.json.encode(value))
    return value if cls is object else cls(value)
