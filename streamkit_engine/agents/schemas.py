"""Python types as JSON Schemas, and the checks of a model's JSON against either."""

import json
from itertools import count, islice
from pathlib import PurePath
from typing import Any

import msgspec

from ..errors import ConfigError
from ..runtime.json import encode, loads

_LONGEST_PROBLEM = 300  # characters; the validator quotes the offending value whole
_MOST_PROBLEMS = 5
_MOST_COMPARISONS = 10**6  # of a part of a schema with a part of an answer, to say what is wrong with it
_MOST_REFERENCES = 100
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


class Schema:
    """A JSON Schema. Nothing that it refers to is ever fetched, from the network or from a file.

    With `of_type`, it describes a Python type, which checks patterns and formats itself, by Python's rules.
    """

    def __init__(self, schema: Any, what: str, *, of_type: bool = False) -> None:
        self._of_type = of_type
        try:
            self._validator = self._compile(schema, {})
        except ValueError as error:
            raise ConfigError(f"{what} is not a usable JSON Schema: {_problem(error)}") from None
        self._json = schema.encode() if isinstance(schema, str) else encode(schema)

    def _compile(self, schema: Any, keywords: dict[str, Any]) -> Any:
        import jsonschema_rs

        keywords = keywords | ({"pattern": _Unchecked} if self._of_type else {})
        return jsonschema_rs.validator_for(
            schema, offline=True, validate_formats=not self._of_type, keywords=keywords or None
        )

    def check(self, data: Any) -> None:
        """Raises a `ValueError` that says what is wrong, and where."""
        if not self._validator.is_valid(data):
            raise ValueError("; ".join(self._problems(data)) or "it does not fit the schema")

    def _problems(self, data: Any) -> list[str]:
        """The first few, or none if finding them would cost too much.

        The library's verdict is quick, but it lists errors along every path through the references, and all
        at once. For a grammar of expressions and an answer ten levels deep, that takes gigabytes.
        """
        allowed = min(_MOST_COMPARISONS // (_parts(self._json) * _parts(encode(data))), _MOST_REFERENCES)
        followed = count(1)

        class Ration(_Unchecked):
            def validate(self, instance: Any) -> None:
                if next(followed) > allowed:
                    raise ValueError("this part does not fit its schema")

        try:
            rationed = self._compile(_rationed(loads(self._json)), {"x-ration": Ration})
        except (ValueError, TypeError):  # something that only looks like a reference
            return []
        return [*map(_problem, islice(rationed.iter_errors(data), _MOST_PROBLEMS))] if allowed else []


def _parts(json: bytes) -> int:
    return 1 + json.count(b",") + len(json) // 100


def _rationed(part: Any) -> Any:
    """The same schema, in which a reference that fails is looked into only while `x-ration` passes."""
    if isinstance(part, list):
        return [_rationed(each) for each in part]
    if not isinstance(part, dict):
        return part
    reference = {key: part[key] for key in _REFERENCES if isinstance(part.get(key), str)}
    rest = {key: _rationed(each) for key, each in part.items() if key not in reference}
    if reference:
        failing = {"if": {"x-ration": True}, "then": reference, "else": {"x-ration": True}}
        rest["allOf"] = [*rest.get("allOf", ()), {"if": reference, "else": failing}]
    return rest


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
