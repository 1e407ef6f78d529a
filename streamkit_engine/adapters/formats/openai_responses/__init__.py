"""OpenAI Responses."""

from typing import Any

from ..format import Body, Format
from .decoder import OpenAIResponsesDecoder
from .messages import to_openai_responses

_LOGPROBS = "message.output_text.logprobs"


def _logprobs(settings: Body, top: int | None) -> Body:
    included = [each for each in settings.get("include") or () if each != _LOGPROBS]
    return {"include": [*included, _LOGPROBS], **({} if top is None else {"top_logprobs": top})}


def _rest(params: Body) -> Body:
    """What else a request for Chat Completions may hold."""
    params = dict(params)
    if isinstance(params.get("tools"), list):
        params["tools"] = [_flat(tool) for tool in params["tools"]]
    if "tool_choice" in params:
        params["tool_choice"] = _flat(params["tool_choice"])
    if isinstance(params.get("stream_options"), dict):  # usage always comes
        others = {
            name: value for name, value in params.pop("stream_options").items() if name != "include_usage"
        }
        params |= {"stream_options": others} if others else {}
    return params


def _flat(value: Any) -> Any:
    """Chat nests an object's fields under the name of its type, and Responses does not."""
    kind = value.get("type") if isinstance(value, dict) else None
    if kind not in ("function", "custom", "grammar", "allowed_tools") or not isinstance(
        value.get(kind), dict
    ):
        return value
    flat = {"type": kind, **value[kind]}
    if "format" in flat:
        flat["format"] = _flat(flat["format"])
    if isinstance(flat.get("tools"), list):
        flat["tools"] = [_flat(tool) for tool in flat["tools"]]
    return flat


FORMAT = Format(
    name="openai-responses",
    path="/responses",
    decoder=OpenAIResponsesDecoder,
    write_turns=to_openai_responses,
    turns_field="input",
    moved={
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens"),
        "reasoning_effort": "reasoning.effort",
        "verbosity": "text.verbosity",
    },
    max_tokens=("max_output_tokens",),
    # Unlike Chat, Responses takes a function as strict unless told otherwise.
    write_tools=lambda functions: [{"type": "function", "strict": False, **each} for each in functions],
    write_choice=lambda mode, name: {"tool_choice": {"type": "function", "name": name} if name else mode},
    write_schema=lambda schema: {"text.format": {"type": "json_schema", **schema}},
    write_json_mode=lambda: {"text.format": {"type": "json_object"}},
    write_logprobs=_logprobs,
    write_rest=_rest,
    constraints=("text.format", "tool_choice.name"),
)
