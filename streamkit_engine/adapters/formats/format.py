"""`Format`: all that a client must know of one wire format, apart from who serves it.

A few parameters in OpenAI Chat's spelling are translated, so that one request serves any fallback.
All others reach the provider untouched.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import ConfigError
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
    write_json_mode: Callable[[], Body] | None = None
    """For the `response_format` of type `json_object`, by dotted place."""
    write_logprobs: Callable[[Body, int | None], Body] | None = None
    """From the other settings and `top_logprobs`, by dotted place."""
    write_rest: Callable[[Body], Body] | None = None
    """From the parameters that are left."""
    names_model: bool = True
    constraints: tuple[str, ...]
    """Places in a body that hold the answer to a grammar, which starts from its first rule in each reply."""
    thinking_switches: tuple[str, ...] = ()
    """Parameters that decide whether and how a model thinks, where thinking can be continued."""

    def settings(self, params: Mapping[str, Any], defaults: Mapping[str, Any]) -> Body:
        """All of a body but its model and its turns. `params` and what they hold are not changed."""
        params = dict(params)
        if params.get("top_logprobs"):
            params.setdefault("logprobs", True)
        placed = {place: params.pop(name) for name, place in self.moved.items() if name in params}
        placed = {place: [value] if _is_one_stop(place, value) else value for place, value in placed.items()}
        if self.write_tools and isinstance(params.get("tools"), list | tuple):
            functions = [tool["function"] for tool in params["tools"] if _is_chat_tool(tool)]
            others = [tool for tool in params["tools"] if not _is_chat_tool(tool)]
            params["tools"] = [*(self.write_tools(functions) if functions else ()), *others]
        choice = _chat_choice(params.get("tool_choice"))
        if self.write_choice and choice:
            del params["tool_choice"]
            placed |= self.write_choice(*choice)
        placed |= self._take_response_format(params)
        if self.write_logprobs:
            is_wanted, top = params.pop("logprobs", None), params.pop("top_logprobs", None)
            placed |= self.write_logprobs({**defaults, **params}, top) if is_wanted else {}
        body = {**defaults, **(self.write_rest(params) if self.write_rest else params)}
        for place, value in placed.items():
            body = put(body, place, value)
        return body

    def _take_response_format(self, params: Body) -> Body:
        given = params.get("response_format")
        if self.write_schema and isinstance(lookup(given, "json_schema"), dict):
            return self.write_schema(params.pop("response_format")["json_schema"])
        if self.write_json_mode and given == {"type": "json_object"}:
            del params["response_format"]
            return self.write_json_mode()
        if self.write_schema and given == {"type": "text"}:
            del params["response_format"]
        return {}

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


def _is_one_stop(place: str, value: object) -> bool:
    return "stop" in place and isinstance(value, str)


def _is_chat_tool(tool: object) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("function"), dict)


def _chat_choice(choice: object) -> tuple[str, str | None] | None:
    if name := lookup(choice, "function.name"):
        return "required", name
    return (str(choice), None) if choice in ("auto", "none", "required") else None


def declaration(function: Body, schema_field: str) -> Body:
    named: Body = {key: function[key] for key in ("name", "description") if key in function}
    return {**named, schema_field: function.get("parameters") or {"type": "object", "properties": {}}}
