"""What the formats share for reading and writing messages. OpenAI Chat's shape is their common language.

A dict in the provider's own shape passes through, and one in Chat's shape is converted. A `Message` is first
written in Chat's shape, unless it has a `native` form for this provider.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...chunks import ToolResult
from ...errors import ConfigError
from ...messages import Message, ToolCall, ToolStatus
from ...runtime.json import dumps, wire_form
from ..calls import new_call_id, parse_arguments

Conversation = Sequence[Message | dict[str, Any]]
Part = dict[str, Any]
OPENAI_MEDIA = ("image_url", "file", "input_audio")
DATA_URL = re.compile(r"data:([^;,]++)[^,]*;base64,")
# What every provider takes. An address in a tool's result stays text, since the provider would fetch it.
_INLINE_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,")
_MISSHAPEN = (KeyError, ValueError, TypeError, AttributeError)
_ROLES: dict[str, Any] = {
    "developer": "system",
    **{same: same for same in ("system", "user", "assistant", "tool")},
}


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """Make a clear error of a message that lacks a field or has one of the wrong type."""
    try:
        yield
    except _MISSHAPEN as error:
        raise _explained(what, error) from None


def _explained(what: str, error: Exception) -> ConfigError:
    if isinstance(error, KeyError):
        return ConfigError(f"{what} has no {error}")
    return ConfigError(f"{what} cannot be converted: {error}")


def role_of(message: dict[str, Any]) -> Any:
    if message["role"] not in _ROLES:
        raise ConfigError(f"its role is {message['role']!r}, not one of {', '.join(_ROLES)}")
    return _ROLES[message["role"]]


def parts_of(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    if not isinstance(content, list | None) or not all(isinstance(part, dict) for part in content or ()):
        raise ConfigError("its content must be a string or a list of parts")
    return content or []


def joined_text(parts: list[dict[str, Any]], kind: str, field: str = "text") -> str:
    return "".join(part.get(field) or "" for part in parts if part.get("type") == kind)


def is_text(parts: list[dict[str, Any]]) -> bool:
    return all(part.get("type") == "text" for part in parts)


def openai_calls(message: dict[str, Any]) -> list[ToolCall]:
    if message.get("function_call") and not message.get("tool_calls"):
        raise ConfigError("write its function_call as tool_calls")
    calls = []
    for given in message.get("tool_calls") or ():
        id = given.get("id") or new_call_id()
        if custom := given.get("custom"):
            calls.append(ToolCall(id, custom["name"], custom["input"], kind="custom_tool_call"))
            continue
        arguments = given["function"].get("arguments") or ""
        args, raw_args = parse_arguments(arguments) if isinstance(arguments, str) else (arguments, None)
        status = ToolStatus.ERROR if args is None else ToolStatus.PENDING
        calls.append(ToolCall(id, given["function"]["name"], args, status, raw_args))
    return calls


def media_url(part: Part) -> str:
    if part["type"] == "input_audio":
        return f"data:audio/{part['input_audio']['format']};base64,{part['input_audio']['data']}"
    if part["type"] == "file":
        return str(part["file"]["file_data"])
    return str(part["image_url"]["url"] if isinstance(part["image_url"], dict) else part["image_url"])


def convert(messages: Conversation, format: str, write: Callable[[Any], Iterator[Part]]) -> list[Part]:
    """`write` gets a dict, a `ToolResult`, or a `Message` whose `native` is in `format`."""
    written: list[Part] = []
    for number, message in enumerate(messages, 1):
        try:
            for turn in _turns(message, format) if isinstance(message, Message) else [_as_dict(message)]:
                written += write(turn)
        except _MISSHAPEN as error:
            raise _explained(f"message {number}", error) from None
    return written


def _as_dict(message: object) -> dict[str, Any]:
    fields = message if isinstance(message, dict) else wire_form(message)
    if not isinstance(fields, dict):
        raise ConfigError(f"it is a {type(message).__name__}, not a Message or a dict")
    return fields


def _turns(message: Message, format: str) -> list[Any]:
    native = message.native
    if not (native or message.tool_calls or message.tool_results or message.role == "tool"):
        return [{"role": message.role, "content": message.text}]
    if message.role == "tool":
        if not message.tool_results:
            raise ConfigError("a tool message needs tool_results")
        if native is None:
            return list(message.tool_results)
        if native.format == "openai":
            return [{"role": "tool", "tool_call_id": message.tool_results[0].id, **native.content}]
        if native.format == format:
            return [Message("user", native=native)]
    if native and native.format == format != "openai":
        turn: Any = message
    elif native and native.format != "openai" and message.role != "assistant":
        raise ConfigError(f"it holds content that only {native.format} takes")
    else:
        turn = _chat_message(message)
    if message.role == "assistant":
        return [turn, *message.tool_results]
    return [*message.tool_results, *[turn] * bool(message.text or native or not message.tool_results)]


def arguments_text(call: ToolCall) -> str:
    # Servers refuse a history with arguments that do not parse.
    return "{}" if call.args is None else dumps(call.args)


def _chat_message(message: Message) -> Part:
    extras = message.native.content if message.native and message.native.format == "openai" else {}
    written = {"role": message.role, "content": message.text, **extras}
    calls = []
    for call in message.tool_calls:
        if call.kind == "custom_tool_call":
            body: Part = {"type": "custom", "custom": {"name": call.name, "input": call.args or ""}}
        else:
            body = {"type": "function", "function": {"name": call.name, "arguments": arguments_text(call)}}
        if not call.server:
            calls.append({"id": call.id, **body, **extras.get("tool_calls", {}).get(call.id, {})})
    written.pop("tool_calls", None)
    return {**written, "content": written["content"] or None, "tool_calls": calls} if calls else written


def result_text(result: ToolResult) -> str:
    if result.error is not None:
        return f"Error: {result.error}"
    return result.result if isinstance(result.result, str) else dumps(result.result)


def result_parts(result: ToolResult) -> list[Part] | None:
    """The result, if it is a list of OpenAI Chat content parts with inline images among them."""
    parts = result.result
    if result.error is not None or not isinstance(parts, list):
        return None
    images = sum(map(is_inline_image, parts))
    return parts if images and images + sum(map(_is_text_part, parts)) == len(parts) else None


def is_inline_image(part: Any) -> bool:
    image = part.get("image_url") if isinstance(part, dict) and part.get("type") == "image_url" else None
    url = image.get("url") if isinstance(image, dict) else None
    return isinstance(url, str) and bool(_INLINE_IMAGE.match(url))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def chat_parts(message: Part) -> list[Part]:
    if "content" not in message and not (message.get("tool_calls") or message.get("function_call")):
        raise ConfigError("it has no content")
    return parts_of(message.get("content") or message.get("refusal"))


def object_args(call: ToolCall) -> Any:
    return call.args if isinstance(call.args, dict) else {} if call.args is None else {"input": call.args}


def join_results(turns: list[Part], field: str, is_result: Callable[[Part], bool]) -> list[Part]:
    """The results of parallel calls must share one turn."""
    joined: list[Part] = []
    results: list[Part] | None = None
    for turn in turns:
        parts = turn[field]
        if not (isinstance(parts, list) and parts and all(map(is_result, parts))):
            results = None
            joined.append(turn)
        elif results is None:
            joined.append({**turn, field: (results := list(parts))})
        else:
            results += parts
    return joined
