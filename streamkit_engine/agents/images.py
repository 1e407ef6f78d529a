"""Images in tools' results: lists of OpenAI Chat content parts, some of them inline images.

Each format's writer sends them in its own way. These are for a model, or a terminal, that cannot show them.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ..adapters.formats.conversation import is_inline_image, result_parts
from ..chunks import ToolResult
from ..messages import Message

Turns = Sequence[Message | dict[str, Any]]


def image_part(media_type: str | None, data: str) -> dict[str, Any] | None:
    """From base64. None for what is no image that a model can be shown."""
    part = {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
    return part if is_inline_image(part) else None


def in_words(result: ToolResult, placeholder: str) -> ToolResult:
    """A result with images as its text, with `placeholder` for each of them. Any other as it is."""
    parts = result_parts(result)
    if parts is None:
        return result
    lines = [placeholder if is_inline_image(part) else part["text"] for part in parts]
    return replace(result, result="\n".join(lines))


def without_images(history: Turns) -> Turns:
    """The model is told that they were left out."""
    placeholder = "[An image, which you cannot be shown.]"
    return [
        replace(turn, tool_results=[in_words(each, placeholder) for each in turn.tool_results])
        if isinstance(turn, Message) and turn.native is None  # one in a provider's words goes back as it came
        else turn
        for turn in history
    ]
