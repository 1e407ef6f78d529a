"""A tool's arguments: their schema, from type hints or as given, and their check.

The model can never set a tool's context, or a keyword that `functools.partial` has bound.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, get_args, get_type_hints

import msgspec

from ..errors import ConfigError
from ..runtime.json import snapshot
from .schemas import Schema, Shape

_ABSENT = object()


class Signature:
    """`code` is the part of `function` that has the type hints."""

    def __init__(self, function: Callable[..., Any], code: Any, tool: str, context_type: type) -> None:
        try:
            annotated = get_type_hints(code, include_extras=True)
            parameters = inspect.signature(function).parameters
        except (NameError, ValueError) as error:
            raise ConfigError(f"the signature of the tool {tool} cannot be read: {error}") from None
        bound = function.keywords if isinstance(function, partial) else {}
        self.tool = tool
        self.hints: dict[str, Any] = {}
        """Of the parameters that are the model's to set."""
        self.defaults: dict[str, Any] = {}
        self.context_names: list[str] = []
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for name, parameter in parameters.items():
            hint = annotated.get(name, Any)
            if name in bound or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise ConfigError(f"the tool {tool} must take {name!r} by name")
            if context_type in (hint, *get_args(hint)):
                self.context_names.append(name)
                continue
            self.hints[name] = hint
            if parameter.default is not parameter.empty:
                self.defaults[name] = parameter.default
        self._reserved = {*bound, *self.context_names}

    def takes(self, name: str) -> bool:
        """From the model."""
        return name in self.hints or (self.takes_any and name not in self._reserved)


class Arguments(Protocol):
    schema: dict[str, Any]

    def check(self, args: Any) -> dict[str, Any]: ...


class HintedArguments:
    """They are converted to the types of the hints. `described` has the docstring's words for each."""

    def __init__(self, signature: Signature, described: dict[str, str]) -> None:
        tool, defaults = signature.tool, signature.defaults
        if signature.takes_any:
            raise ConfigError(
                f"the tool {tool} takes **kwargs, which tell a model nothing; name its parameters, or give "
                "their JSON Schema with tool(function, parameters=...)"
            )
        for name, hint in signature.hints.items():
            for extra in (defaults.get(name), *getattr(hint, "__metadata__", ())):
                if type(extra).__module__.startswith(("pydantic.", "annotated_types")):
                    raise ConfigError(
                        f"the {type(extra).__name__} on {name!r} of the tool {tool} would not be "
                        "enforced; use msgspec.Meta, or take a pydantic model"
                    )
        fields: list[Any] = [
            (name, hint, msgspec.field(default_factory=lambda: _ABSENT)) if name in defaults else (name, hint)
            for name, hint in signature.hints.items()
        ]
        arguments = msgspec.defstruct(tool, fields, kw_only=True, forbid_unknown_fields=True)
        self._shape = Shape(arguments, f"the arguments of the tool {tool}")
        self.schema = {key: value for key, value in self._shape.schema.items() if key != "title"}
        self.schema["properties"] = {
            name: schema
            | ({"description": described[name]} if name in described else {})
            | ({"default": defaults[name]} if type(defaults.get(name)) in (str, int, float, bool) else {})
            for name, schema in self.schema["properties"].items()
        }

    def check(self, args: Any) -> dict[str, Any]:
        given = msgspec.structs.asdict(self._shape.read(msgspec.json.encode(args)))
        return {name: value for name, value in given.items() if value is not _ABSENT}


class GivenArguments:
    """They stay JSON data."""

    def __init__(self, signature: Signature, schema: dict[str, Any]) -> None:
        what = f"`parameters` of the tool {signature.tool}"
        if not isinstance(schema, dict) or schema.get("type") != "object":
            raise ConfigError(f'{what} must be a JSON Schema with "type": "object"')
        self.schema: dict[str, Any] = snapshot(schema)
        self._validator = Schema(self.schema, what)
        self._signature = signature
        if extra := [name for name in schema.get("properties", ()) if not signature.takes(name)]:
            raise ConfigError(f"{what} has {extra[0]!r}, which the function does not take from a model")

    def check(self, args: Any) -> dict[str, Any]:
        signature = self._signature
        self._validator.check(args)
        if unknown := [name for name in args if not signature.takes(name)]:
            raise ValueError(f"there is no parameter {unknown[0]!r}")
        if missing := [
            name for name in signature.hints if name not in args and name not in signature.defaults
        ]:
            raise ValueError(f"{missing[0]!r} is required")
        own_copy: dict[str, Any] = snapshot(args)  # the call itself goes back to the model
        return own_copy
