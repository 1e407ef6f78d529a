"""Make up values that fit a JSON Schema, or Gemini's older dialect of one.

Keywords that only forbid (`not`, `if`, `contains`, `dependentSchemas` and the like) are not read.
"""

import math
import random
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeVar
from urllib.parse import unquote

from .conversation import Refusal
from .patterns import text_matching

T = TypeVar("T")

_FORMATS = {
    "date": "2026-03-14",
    "date-time": "2026-03-14T09:26:53Z",
    "time": "09:26:53Z",
    "duration": "PT5M",
    "email": "someone@example.com",
    "hostname": "example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uri": "https://example.com/",
    "uuid": "3f2b8c1e-7a4d-4e6f-9b0a-5c1d2e3f4a5b",
}
_FULL_DEPTH = 5  # below it only what is required is made, so that a recursive schema ends
_MAX_SIZE = 1_000_000  # values and characters
_TRIES = 50


class Inventor:
    """Makes one value for `schema`. The first four methods are its free choices."""

    def __init__(self, schema: Any, chance: random.Random, vocabulary: Sequence[str]) -> None:
        self._root = schema
        self._chance = chance
        self._vocabulary = vocabulary
        self._size = 0

    def pick(self, choices: Sequence[T]) -> T:
        return self._chance.choice(choices)

    def text(self) -> str:
        return " ".join(self._chance.choices(self._vocabulary, k=self._chance.randint(1, 4)))

    def number(self, low: float, high: float) -> float:
        """Near 1 to 100 where the bounds, which may be infinite, leave the choice."""
        low = low if low > -math.inf else min(1, high - 100) if high <= 1 else min(1, high / 2)
        return self._chance.uniform(low, min(high, low + 100))

    def length(self) -> int:
        return self._chance.randint(1, 3)

    def invent(self) -> Any:
        try:
            return self._value(self._root, 0)
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise Refusal(400, f"The simulator cannot make a value for this schema: {error!r}.") from error

    def required(self) -> list[str]:
        """The properties that the value must have."""
        return list(self._flatten(self._root, 0).get("required", ()))

    def _value(self, given: Any, depth: int) -> Any:
        self._spend(1)
        schema = self._flatten(given, depth)
        if "const" in schema:
            return schema["const"]
        if schema.get("enum"):
            return self.pick(schema["enum"])
        implied = "object" if "properties" in schema else "array" if "items" in schema else "string"
        kinds = schema.get("type", implied)
        kinds = [kinds.lower()] if isinstance(kinds, str) else kinds
        if depth >= _FULL_DEPTH and ("null" in kinds or schema.get("nullable")):
            return None
        match self.pick([kind for kind in kinds if kind != "null"] or ["null"]):
            case "object":
                return self._object(schema, depth + 1)
            case "array":
                return self._array(schema, depth + 1)
            case "integer":
                return self._number(schema, Fraction(_step(schema, 1).numerator))
            case "number":
                return self._number(schema, _step(schema, 0.01))
            case "boolean":
                return self.pick([True, False])
            case "null":
                return None
        return self._string(schema)

    def _flatten(self, given: Any, depth: int) -> dict[str, Any]:
        """One schema, with the references followed and an alternative chosen."""
        schema = dict(given) if isinstance(given, dict) else {}
        parts = list(schema.pop("allOf", ()))
        if reference := schema.pop("$ref", None) or schema.pop("ref", None):
            parts.append(self._follow(reference))
        if alternatives := schema.pop("anyOf", None) or schema.pop("oneOf", None):
            if depth >= _FULL_DEPTH:
                parts.append(min(alternatives, key=lambda part: str(part).count("ref'")))
            else:
                parts.append(self.pick(_worth_trying(alternatives)))
        for part in parts:
            self._spend(1)
            schema = _merged(self._flatten(part, depth), schema)
        return schema

    def _follow(self, reference: str) -> Any:
        if not re.match("#(/|$)", reference):
            raise ValueError(f"only references such as #/$defs/Name are followed, not {reference}")
        target = self._root
        for name in reference.split("/")[1:]:
            key = unquote(name).replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
        return target

    def _object(self, schema: dict[str, Any], depth: int) -> dict[str, Any]:
        properties, others = schema.get("properties", {}), schema.get("additionalProperties")
        names = [*(properties if depth <= _FULL_DEPTH else ()), *schema.get("required", ())]
        value = {name: self._value(properties.get(name, others), depth) for name in dict.fromkeys(names)}
        while len(value) < int(schema.get("minProperties", 0)):
            value[f"key_{self._size}"] = self._value(others, depth)
        return value

    def _array(self, schema: dict[str, Any], depth: int) -> list[Any]:
        leading, rest = schema.get("prefixItems", []), schema.get("items", {})
        if isinstance(rest, list):  # a tuple, before draft 2020-12
            leading, rest = rest, {}
        fewest = int(schema.get("minItems", 0))
        usual = len(leading) or (self.length() if depth <= _FULL_DEPTH else 0)
        wanted = min(max(usual, fewest), int(schema.get("maxItems", _MAX_SIZE)))
        items: list[Any] = []
        seen: set[str] = set()
        for _ in range(wanted * _TRIES):
            item = self._value(leading[len(items)] if len(items) < len(leading) else rest, depth)
            if not (schema.get("uniqueItems") and repr(item) in seen):
                items.append(item)
                seen.add(repr(item))
            if len(items) == wanted:
                break
        return items

    def _number(self, schema: dict[str, Any], step: Fraction) -> float:
        """A multiple of `step`. The sums are in fractions, since 0.3 / 0.1 is below 3 in floats."""

        def steps(keyword: str, rounded: Any, beyond: int = 0) -> list[float]:
            return [rounded(Fraction(str(schema[keyword])) / step) + beyond] if keyword in schema else []

        low = max([-math.inf, *steps("minimum", math.ceil), *steps("exclusiveMinimum", math.floor, 1)])
        high = min([math.inf, *steps("maximum", math.floor), *steps("exclusiveMaximum", math.ceil, -1)])
        if low > high and schema["type"] == "number" and "multipleOf" not in schema and step > 1e-300:
            return self._number(schema, step / 1000)
        wished = round(self.number(float(low * step), float(high * step)) / step)
        value = min(max(wished, low), high) * step
        return int(value) if value == int(value) else float(value)

    def _string(self, schema: dict[str, Any]) -> str:
        shortest, longest = int(schema.get("minLength", 0)), int(schema.get("maxLength", _MAX_SIZE))
        self._spend(shortest)
        if schema.get("format") in _FORMATS:
            return _FORMATS[schema["format"]]
        if "pattern" in schema:
            return text_matching(schema["pattern"], shortest, longest, self._chance)
        return self.text().ljust(shortest, "a")[:longest]

    def _spend(self, size: int) -> None:
        self._size += size
        if self._size > _MAX_SIZE:
            raise ValueError("the value would be too large")


class TellingInventor(Inventor):
    """Arguments for a tool that tell which prompt and step they belong to."""

    def __init__(self, schema: Any, prompt: str, step: int) -> None:
        super().__init__(schema, random.Random(step), ())
        self._prompt, self._step = prompt, step

    def pick(self, choices: Sequence[T]) -> T:
        return choices[0]

    def text(self) -> str:
        return f"{self._prompt}/{self._step}"

    def number(self, low: float, high: float) -> float:
        return 12500 + self._step

    def length(self) -> int:
        return 1


def _worth_trying(alternatives: list[Any]) -> list[Any]:
    dull = [{"type": "null"}]
    if {"type": "number"} in alternatives:  # pydantic's Decimal is that or a string, but not one of words
        dull.append({"type": "string"})
    return [each for each in alternatives if each not in dull] or alternatives


def _step(schema: dict[str, Any], default: float) -> Fraction:
    return Fraction(str(schema.get("multipleOf", default)))


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    both = first | second
    if "properties" in first and "properties" in second:
        both["properties"] = first["properties"] | second["properties"]
        for name in first["properties"].keys() & second["properties"].keys():
            both["properties"][name] = {"allOf": [first["properties"][name], second["properties"][name]]}
    both["required"] = [*first.get("required", ()), *second.get("required", ())]
    return both
