"""Messages to and from Chat Completions."""

from collections.abc import Iterator
from typing import Any

from ....chunks import Native, ToolResult
from ....errors import ConfigError
from ....messages import Message
from ....runtime.json import wire_form
from ..conversation import (
    Conversation,
    Part,
    convert,
    explaining,
    is_text,
    joined_text,
    openai_calls,
    parts_of,
    result_text,
    role_of,
)

_FOREIGN_PARTS = ("tool_use", "tool_result", "image", "input_text", "output_text", "input_image")


def to_openai(messages: Conversation) -> dict[str, Any]:
    """The `messages` of a Chat Completions request."""

    def write(turn: Any) -> Iterator[Part]:
        if isinstance(turn, ToolResult):
            turn = {"role": "tool", "tool_call_id": turn.id, "content": result_text(turn)}
        if turn["role"] == "model" or "parts" in turn:
            raise ConfigError("it has parts, where OpenAI takes content")
        for part in turn["content"] if isinstance(turn.get("content"), list) else ():
            if part.get("type") in _FOREIGN_PARTS and (part["type"] != "image" or "source" in part):
                raise ConfigError(f"OpenAI Chat takes no {part['type']!r} part")
        yield turn

    return {"messages": convert(messages, "openai", write)}


def parse_openai_message(message: object) -> list[Message]:
    """An OpenAI Chat message."""
    with explaining("the message"):
        fields = wire_form(message)
        role, parts = role_of(fields), parts_of(fields.get("content"))
        text = (
            joined_text(parts, "text")
            or joined_text(parts, "refusal", "refusal")
            or fields.get("refusal")
            or ""
        )
        if role == "tool":
            media = None if is_text(parts) else Native("openai", {"content": parts})
            result = ToolResult(fields["tool_call_id"], parts if media else text)
            return [Message("tool", tool_results=[result], native=media)]
        calls = openai_calls(fields)
        kept = ["reasoning_details", "extra_content", "audio", *["reasoning_content"] * bool(calls)]
        extras = {key: fields[key] for key in kept if fields.get(key)}
        if not is_text(parts):
            extras["content"] = parts
        for call, given in zip(calls, fields.get("tool_calls") or (), strict=True):
            if given.get("extra_content"):
                extras.setdefault("tool_calls", {})[call.id] = {"extra_content": given["extra_content"]}
        reasoning = fields.get("reasoning_content") or fields.get("reasoning") or ""
        sources = [each["url_citation"] for each in fields.get("annotations") or () if "url_citation" in each]
        native = Native("openai", extras) if extras else None
        return [Message(role, text, reasoning, calls, sources=sources, native=native)]
