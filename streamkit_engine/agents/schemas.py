"""Python types as JSON Schemas, and the checks of a model's JSON against either."""

import json
from itertools import islice
from pathlib import PurePath
from typing import Any

import msgspec

from ..errors import ConfigError

_LONGEST_PROBLEM = 300  # characters; the validator quotes the offending value whole
_MOST_PROBLEMS = 5


class Schema:
    """A JSON Schema. Nothing that it refers to is ever fetched, from the network or from a file.

    With `of_type`, it describes a Python type, which checks patterns and formats itself, by Python's rules.
    """

    def __init__(self, schema: Any, what: str, *, of_type: bool = False) -> None:
        import jsonschema_rs

        try:
            self._validator = jsonschema_rs.validator_for(
                schema,
                offline=True,
                validate_formats=not of_type,
                keywords={"pattern": _Unchecked} if of_type else None,
            )
        except ValueError as error:
            raise ConfigError(f"{what} is not a usable JSON Schema: {_problem(error)}") from None

    def check(self, data: Any) -> None:
        """Raises a `ValueError` that says what is wrong, and where."""
        if not self._validator.is_valid(data):
            errors = islice(self._validator.iter_errors(data), _MOST_PROBLEMS)
            raise ValueError("; ".join(map(_problem, errors)))


class _Unchecked:
    def __init__(self, parent_schema: Any, value: Any, schema_path: Any) -> None:
        pass

    def validate(self, instance: Any) -> None:
        pass


def _problem(error: ValueError) -> str:
    message = getattr(error, "message", str(error))
    if len(message) > _LONGEST_PROBLEM:
        message = f"{message[: _LONGEST_PROBLEM // 2]} ... {message[-_LONGEST_PROBLEM // 2 :]}"
    steps = getattr(error, "instance_path", ())
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return f"{message} - at `${path}`" if path else message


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
