"""Messages to and from Chat Completions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ....chunks import Native, ToolResult
from ....errors import ConfigError
from ....messages import Message
from ....runtime.json import wire_form
from ..conversation import (
    Conversation,
    Part,
    convert,
    explaining,
    is_inline_image,
    is_text,
    joined_text,
    openai_calls,
    parts_of,
    result_parts,
    result_text,
    role_of,
)

_FOREIGN_PARTS = ("tool_use", "tool_result", "image", "input_text", "output_text", "input_image")
_PLAIN_THINKING = ("reasoning_content", "reasoning")
SIGNED_THINKING = ("reasoning_details", "thinking_blocks")


def to_openai(messages: Conversation) -> dict[str, Any]:
    """The `messages` of a Chat Completions request.

    The format has no images in a tool's result, so they follow the results in a message from the user.
    """
    images: list[Part] = []

    def write(turn: Any) -> Iterator[Part]:
        if isinstance(turn, ToolResult):
            turn = {"role": "tool", "tool_call_id": turn.id, "content": _in_words(turn, images)}
        if turn["role"] == "model" or "parts" in turn:
            raise ConfigError("it has parts, where OpenAI takes content")
        for part in turn["content"] if isinstance(turn.get("content"), list) else ():
            if part.get("type") in _FOREIGN_PARTS and (part["type"] != "image" or "source" in part):
                raise ConfigError(f"OpenAI Chat takes no {part['type']!r} part")
        if images and turn["role"] != "tool":
            yield {"role": "user", "content": images[:]}
            images.clear()
        yield turn

    turns = convert(messages, "openai", write)
    return {"messages": [*turns, {"role": "user", "content": images}] if images else turns}


def _in_words(result: ToolResult, images: list[Part]) -> str:
    """The result's text. Any images in it are added to `images`."""
    parts = result_parts(result)
    if parts is None:
        return result_text(result)
    origin = f"From the result of the tool call {result.id}, and not from the user:"
    images += [{"type": "text", "text": origin}, *filter(is_inline_image, parts)]
    return "\n".join(part.get("text", "[An image, which follows.]") for part in parts)


@dataclass(frozen=True, kw_only=True)
class Thinking:
    """How a server takes back the thinking of earlier turns, which may have come from another."""

    field: str | None = None
    """Where plain thinking goes, whichever field it came in. With None, only what it `takes` is sent."""
    takes: tuple[str, ...] = ()
    """Other fields, which go back if they came."""
    on_every_turn: bool = False
    """It refuses an assistant's message that lacks the field, even where there was no thinking."""

    def write(self, messages: Conversation) -> dict[str, Any]:
        """As `to_openai`."""
        if len(messages) > 1:
            messages = [self._with_own(message) for message in messages]
        written = to_openai(messages)
        turns = written["messages"]
        for at, turn in enumerate(turns):
            if turn["role"] == "assistant":
                turns[at] = self._placed(turn)
        return written

    def _with_own(self, message: Message | Part) -> Message | Part:
        """A reply that was continued has no record in its provider's words, but has all its reasoning."""
        if self.field and isinstance(message, Message) and message.reasoning and not message.native:
            return replace(message, native=Native("openai", {self.field: message.reasoning}))
        return message

    def _placed(self, turn: Part) -> Part:
        foreign = _PLAIN_THINKING if self.field else _PLAIN_THINKING + SIGNED_THINKING
        placed = {name: value for name, value in turn.items() if name in self.takes or name not in foreign}
        thinking = turn.get("reasoning_content") or turn.get("reasoning") or ""
        if self.field and (thinking or self.on_every_turn):
            placed[self.field] = thinking
        return placed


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
        kept = [*SIGNED_THINKING, "extra_content", "audio", *["reasoning_content"] * bool(calls)]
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
