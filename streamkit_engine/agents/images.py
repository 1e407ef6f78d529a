"""Images in tools' results.

A result has images if it is a list of OpenAI Chat content parts, some of them inline images. Only some
formats take those in a result, and a fallback may change the format. All take them from the user, so they
are sent in a user's message straight after the results.
"""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ..adapters.formats.format import lookup
from ..chunks import Native, ToolResult
from ..messages import Message

# What every provider takes. An address is never passed on, since the provider would fetch it.
_INLINE_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,")

Turns = Sequence[Message | dict[str, Any]]


def image_part(media_type: str | None, data: str) -> dict[str, Any] | None:
    """From base64. None for what is no image that a model can be shown."""
    part = {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
    return part if _is_image(part) else None


def _is_image(part: Any) -> bool:
    url = lookup(part, "image_url.url")
    return lookup(part, "type") == "image_url" and isinstance(url, str) and bool(_INLINE_IMAGE.match(url))


def _is_text(part: Any) -> bool:
    return lookup(part, "type") == "text" and isinstance(part.get("text"), str)


def images_in(result: Any) -> list[dict[str, Any]]:
    is_parts = isinstance(result, list) and all(_is_image(part) or _is_text(part) for part in result)
    return [part for part in result if _is_image(part)] if is_parts else []


def in_words(result: Any, placeholder: str) -> Any:
    """A result with images as its text, with `placeholder` for each of them. Any other as it is."""
    if not images_in(result):
        return result
    return "\n".join(placeholder if _is_image(part) else part["text"] for part in result)


def has_images(history: Turns) -> bool:
    return any(images_in(each.result) for turn in history for each in _results(turn))


def with_images(history: Turns, *, shown: bool) -> Turns:
    """The history as it is sent. Unless they are `shown`, the model is told that they were left out."""
    placeholder = "[An image, which follows.]" if shown else "[An image, which you cannot be shown.]"
    sent: list[Message | dict[str, Any]] = []
    for turn in history:
        parts = [part for each in _results(turn) for part in _introduced(each)]
        if not parts:
            sent.append(turn)
            continue
        assert isinstance(turn, Message)
        results = [replace(each, result=in_words(each.result, placeholder)) for each in turn.tool_results]
        sent.append(replace(turn, tool_results=results))
        if shown:
            sent.append(Message("user", native=Native("openai", {"content": parts})))
    return sent


def _results(turn: Message | dict[str, Any]) -> list[ToolResult]:
    """One in a provider's own words goes back as it came."""
    return turn.tool_results if isinstance(turn, Message) and turn.native is None else []


def _introduced(result: ToolResult) -> list[dict[str, Any]]:
    images = images_in(result.result)
    origin = f"From the result of the tool call {result.id}, and not from the user:"
    return [{"type": "text", "text": origin}, *images] if images else []
