"""Request bodies for each wire format.

A few parameters in OpenAI Chat's spelling are translated, so that one request serves any fallback.
All others reach the provider untouched.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import adapters
from ..errors import ConfigError
from ..messages import Message

Body = dict[str, Any]
Turns = Sequence[Message | dict[str, Any]]

_BOUNDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "minItems", "maxItems", "uniqueItems"),
)


@dataclass(frozen=True, kw_only=True)
class Format:
    path: str
    decoder: type[adapters.Decoder]
    write_turns: Callable[[Turns], Body]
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

    def body(self, model: str, turns: Turns, params: Mapping[str, Any], defaults: Mapping[str, Any]) -> Body:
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


def _anthropic_choice(mode: str, name: str | None) -> Body:
    choice = {"type": "tool", "name": name} if name else {"type": "any" if mode == "required" else mode}
    return {"tool_choice": choice}


def _gemini_choice(mode: str, name: str | None) -> Body:
    only = {"allowedFunctionNames": [name]} if name else {}
    return {
        "toolConfig.functionCallingConfig": {"mode": "ANY" if mode == "required" else mode.upper(), **only}
    }


def _declaration(function: Body, schema_field: str) -> Body:
    named: Body = {key: function[key] for key in ("name", "description") if key in function}
    return {**named, schema_field: function.get("parameters") or {"type": "object", "properties": {}}}


def _bounds_in_words(schema: Any) -> Any:
    """Anthropic refuses bounds in an output schema, so they go into the description, as its SDK has it."""
    if isinstance(schema, list):
        return [_bounds_in_words(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    # Under `properties`, a field of such a name has a schema as its value, and is no bound.
    bounds = {key: schema[key] for key in _BOUNDS if isinstance(schema.get(key), int | float | str)}
    kept = {
        key: value if key in ("const", "enum", "default") and "type" in schema else _bounds_in_words(value)
        for key, value in schema.items()
        if key not in bounds
    }
    return kept | ({"description": f"{kept.get('description', '')} {bounds}".strip()} if bounds else {})


def _moved_max_tokens(place: str) -> dict[str, str]:
    return dict.fromkeys(("max_tokens", "max_completion_tokens"), place)


FORMATS = {
    "openai": Format(
        path="/chat/completions",
        decoder=adapters.OpenAIDecoder,
        write_turns=adapters.to_openai,
        turns_field="messages",
        max_tokens=("max_completion_tokens", "max_tokens", "n_predict"),
    ),
    "openai-responses": Format(
        path="/responses",
        decoder=adapters.OpenAIResponsesDecoder,
        write_turns=adapters.to_openai_responses,
        turns_field="input",
        moved=_moved_max_tokens("max_output_tokens"),
        max_tokens=("max_output_tokens",),
        # Unlike Chat, Responses takes a function as strict unless told otherwise.
        write_tools=lambda functions: [{"type": "function", "strict": False, **each} for each in functions],
        write_choice=lambda mode, name: {"tool_choice": {"type": "function", "name": name} if name else mode},
        write_schema=lambda schema: {"text.format": {"type": "json_schema", **schema}},
    ),
    "anthropic": Format(
        path="/messages",
        decoder=adapters.AnthropicDecoder,
        write_turns=adapters.to_anthropic,
        turns_field="messages",
        moved={"max_completion_tokens": "max_tokens", "stop": "stop_sequences"},
        max_tokens=("max_tokens",),
        write_tools=lambda functions: [_declaration(each, "input_schema") for each in functions],
        write_choice=_anthropic_choice,
        write_schema=lambda schema: {
            "output_config.format": {"type": "json_schema", "schema": _bounds_in_words(schema.get("schema"))}
        },
    ),
    "gemini": Format(
        path="/models/{model}:streamGenerateContent?alt=sse",
        decoder=adapters.GeminiDecoder,
        write_turns=adapters.to_gemini,
        turns_field="contents",
        moved={
            **_moved_max_tokens("generationConfig.maxOutputTokens"),
            "temperature": "generationConfig.temperature",
            "top_p": "generationConfig.topP",
            "top_k": "generationConfig.topK",
            "seed": "generationConfig.seed",
            "stop": "generationConfig.stopSequences",
        },
        max_tokens=("generationConfig.maxOutputTokens",),
        write_tools=lambda functions: [
            {"functionDeclarations": [_declaration(each, "parametersJsonSchema") for each in functions]}
        ],
        write_choice=_gemini_choice,
        write_schema=lambda schema: {
            "generationConfig.responseMimeType": "application/json",
            "generationConfig.responseJsonSchema": schema.get("schema"),
        },
        names_model=False,
    ),
}
