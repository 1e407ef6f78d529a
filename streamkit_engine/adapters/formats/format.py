"""`Format`: all that a client must know of one wire format, apart from who serves it.

A few parameters in OpenAI Chat's spelling are translated, so that one request serves any fallback.
All others reach the provider untouched.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import ConfigError
from ...messages import Message
from ..decoder import Decoder
from .conversation import Conversation

Body = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    path: str
    decoder: type[Decoder]
    write_turns: Callable[[Conversation], Body]
    turns_field: str
    moved: Mapping[str, str] = field(default_factory=dict)
    """A parameter's dotted place in the body, where that is not its own name."""
    max_tokens: tuple[str, ...]
    write_tools: Callable[[list[Body]], list[Body]] | None = None
    """From the `function` objects of OpenAI Chat tools."""
    write_choice: Callable[[str, str | None], Body] | None = None
    """From an OpenAI Chat `tool_choice`, as its mode and the function that it names, by dotted place."""
    write_schema: Callable[[Body], Body] | None = None
    """From the `json_schema` object of an OpenAI Chat `response_format`, by dotted place."""
    names_model: bool = True
    constraints: tuple[str, ...]
    """Places in a body that hold the answer to a grammar, which starts from its first rule in each reply."""

    def body(
        self, model: str, turns: Conversation, params: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> Body:
        params = dict(params)
        if isinstance(params.get("system"), str):
            turns = [Message("system", params.pop("system")), *turns]
        body: Body = {"model": model, "stream": True} if self.names_model else {}
        body |= {**self.write_turns(turns), **defaults}
        placed = {place: params.pop(name) for name, place in self.moved.items() if name in params}
        if self.write_tools and isinstance(tools := params.get("tools"), list):
            functions = [tool["function"] for tool in tools if _is_chat_tool(tool)]
            others = [tool for tool in tools if not _is_chat_tool(tool)]
            params["tools"] = [*(self.write_tools(functions) if functions else ()), *others]
        if self.write_choice and (choice := _chat_choice(params.get("tool_choice"))):
            del params["tool_choice"]
            placed |= self.write_choice(*choice)
        if self.write_schema and isinstance(lookup(params, "response_format.json_schema"), dict):
            placed |= self.write_schema(params.pop("response_format")["json_schema"])
        body |= params
        for place, value in placed.items():
            body = put(body, place, [value] if "stop" in place and isinstance(value, str) else value)
        return body

    def can_continue(self, body: Body) -> bool:
        """Whether the answer to `body` could be carried on by another request."""
        turns = body.get(self.turns_field)
        if not (isinstance(turns, list) and turns):
            return False
        own_prefill = lookup(turns[-1], "role") in ("assistant", "model")
        # `{"type": "text"}` is the default, spelt out.
        constraints = (lookup(body, place) for place in self.constraints)
        return not (own_prefill or any(each and each != {"type": "text"} for each in constraints))

    def extended(self, body: Body, turns: Conversation) -> Body:
        """A copy of `body` with more turns at its end."""
        field = self.turns_field
        return {**body, field: [*body[field], *self.write_turns(turns)[field]]}

    def token_limit(self, body: Body) -> tuple[str, int] | None:
        """Where the body limits the answer's length, and to what."""
        for place in self.max_tokens:
            if type(limit := lookup(body, place)) is int and limit > 0:
                return place, limit
        return None


def lookup(body: Any, place: str) -> Any:
    for key in place.split("."):
        body = body.get(key) if isinstance(body, dict) else None
    return body


def put(body: Body, place: str, value: Any) -> Body:
    """A copy with `value` at the dotted `place`; the caller's own dicts are never changed."""
    key, _, rest = place.partition(".")
    if rest and not isinstance(inner := body.get(key) or {}, dict):
        raise ConfigError(f"the parameter {key} must be an object, not {type(inner).__name__}")
    return {**body, key: put(inner, rest, value) if rest else value}


def _is_chat_tool(tool: object) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("function"), dict)


def _chat_choice(choice: object) -> tuple[str, str | None] | None:
    if name := lookup(choice, "function.name"):
        return "required", name
    return (str(choice), None) if choice in ("auto", "none", "required") else None


def declaration(function: Body, schema_field: str) -> Body:
    named: Body = {key: function[key] for key in ("name", "description") if key in function}
    return {**named, schema_field: function.get("parameters") or {"type": "object", "properties": {}}}
