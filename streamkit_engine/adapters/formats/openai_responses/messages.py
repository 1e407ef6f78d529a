"""Messages as the input of a Responses request."""

from collections.abc import Iterator
from typing import Any

from ....chunks import ToolResult
from ....errors import ConfigError
from ....messages import Message
from ..conversation import (
    Conversation,
    Part,
    arguments_text,
    chat_parts,
    convert,
    media_url,
    openai_calls,
    result_parts,
    result_text,
    role_of,
)

_RESULT_ITEMS = ("custom_tool_call", "shell_call", "local_shell_call", "apply_patch_call", "computer_call")


def to_openai_responses(messages: Conversation) -> dict[str, Any]:
    """The `input` of a Responses request."""
    kinds: dict[str, str] = {}

    def result(id: str, output: Any, whole: Any = None) -> Part:
        kind = kinds.get(id)
        if kind == "tool_search_call":
            return {"type": "tool_search_output", "call_id": id, "execution": "client", "tools": whole or []}
        item = {"type": f"{kind if kind in _RESULT_ITEMS else 'function_call'}_output", "call_id": id}
        if kind == "apply_patch_call":
            item["status"] = "failed" if str(output).startswith("Error: ") else "completed"
        return {**item, "output": whole if whole and kind in ("shell_call", "computer_call") else output}

    def items(turn: Any) -> Iterator[Part]:
        if isinstance(turn, ToolResult):
            shown = [_part(part, "tool") for part in result_parts(turn) or ()]
            yield result(turn.id, shown or result_text(turn), turn.result)
        elif isinstance(turn, Message) and turn.native:
            yield from turn.native.content
        elif "type" in turn:
            yield turn
        else:
            role, content = role_of(turn), turn.get("content")
            parts = [_part(part, role) for part in chat_parts(turn)]
            content = content if isinstance(content, str) else parts
            if role == "tool":
                yield result(turn["tool_call_id"], content)
                return
            calls = openai_calls(turn)
            if content or not calls:
                yield {**{key: turn[key] for key in ("role", "phase") if key in turn}, "content": content}
            for call in calls:
                body = {"input": call.args} if call.kind else {"arguments": arguments_text(call)}
                yield {"type": call.kind or "function_call", "call_id": call.id, "name": call.name, **body}

    def write(turn: Any) -> Iterator[Part]:
        for item in items(turn):
            if "call_id" in item:
                kinds.setdefault(item["call_id"], item["type"])
            yield item

    return {"input": convert(messages, "openai-responses", write)}


def _part(part: Part, role: str) -> Part:
    match part["type"]:
        case "text":
            return {"type": "output_text" if role == "assistant" else "input_text", "text": part["text"]}
        case "image_url":
            detail = part["image_url"].get("detail") if isinstance(part["image_url"], dict) else None
            return {"type": "input_image", "image_url": media_url(part), "detail": detail or "auto"}
        case "file":
            return {"type": "input_file", **part["file"]}
        case kind if kind.startswith(("input_", "output_")) or kind == "refusal":
            return part
    raise ConfigError(f"OpenAI Responses takes no {part['type']!r} part")
