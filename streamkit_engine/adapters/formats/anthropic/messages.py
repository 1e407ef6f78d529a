"""Messages to and from Anthropic."""

from collections.abc import Iterator
from typing import Any

from ....chunks import Native, ToolResult
from ....errors import ConfigError
from ....messages import Message, ToolCall
from ....runtime.json import wire_form
from ..conversation import (
    DATA_URL,
    OPENAI_MEDIA,
    Conversation,
    Part,
    chat_parts,
    convert,
    explaining,
    is_text,
    join_results,
    joined_text,
    media_url,
    object_args,
    openai_calls,
    parts_of,
    result_parts,
    result_text,
    role_of,
)
from .decoder import server_result


def to_anthropic(messages: Conversation) -> dict[str, Any]:
    """The `messages` of a Messages request, and its `system` if there is one."""
    system: list[Part] = []

    def write(turn: Any) -> Iterator[Part]:
        if isinstance(turn, ToolResult):
            parts = result_parts(turn)
            result = [_part(part) for part in parts if not _is_blank([part])] if parts else result_text(turn)
            block: Part = {"type": "tool_result", "tool_use_id": turn.id, "content": result}
            if turn.error is not None:
                block.update(content=turn.error, is_error=True)
            yield {"role": "user", "content": [block]}
        elif isinstance(turn, Message) and turn.native:
            yield {"role": turn.role, "content": turn.native.content}
        else:
            role, blocks = role_of(turn), [_part(part) for part in chat_parts(turn)]
            calls = [
                {"type": "tool_use", "id": call.id, "name": call.name, "input": object_args(call)}
                for call in openai_calls(turn)
            ]
            if calls:
                blocks = [block for block in blocks if not _is_blank([block])]
            content = (
                turn["content"] if isinstance(turn.get("content"), str) and not calls else blocks + calls
            )
            if role == "system":
                system.extend(blocks)
            elif role == "tool":
                block = {"type": "tool_result", "tool_use_id": turn["tool_call_id"], "content": content}
                yield {"role": "user", "content": [block]}
            else:
                yield {"role": role, "content": content}

    # The API refuses an empty turn, and joins the user's turns on either side of one that is left out.
    turns = [
        turn
        for turn in convert(messages, "anthropic", write)
        if not (turn["role"] == "assistant" and _is_blank(turn["content"]))
    ]
    fields = {"messages": join_results(turns, "content", lambda block: block["type"] == "tool_result")}
    if len(system) == 1 and system[0].keys() == {"type", "text"}:
        return {"system": system[0]["text"], **fields}
    return {"system": system, **fields} if system else fields


def _is_blank(content: str | list[Part]) -> bool:
    return all(part.get("type") == "text" and not str(part.get("text")).strip() for part in parts_of(content))


def _part(part: Part) -> Part:
    if part["type"] == "refusal":
        return {"type": "text", "text": part["refusal"]}
    if part["type"] not in OPENAI_MEDIA:
        return part
    if part["type"] == "input_audio":
        raise ConfigError("Anthropic takes no audio")
    url = media_url(part)
    source = {"type": "url", "url": url}
    if inline := DATA_URL.match(url):
        source = {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    rest = {key: part[key] for key in ("cache_control",) if key in part}
    return {"type": "image" if part["type"] == "image_url" else "document", "source": source, **rest}


def parse_anthropic_message(message: object) -> list[Message]:
    """An Anthropic message. A user's `tool_result` blocks become a `tool` message."""
    with explaining("the message"):
        fields = wire_form(message)
        blocks = parts_of(fields["content"])
        results = [block for block in blocks if block["type"] == "tool_result"]
        blocks = [block for block in blocks if block["type"] != "tool_result"]
        special = any(block["type"] not in ("text", "tool_use") for block in blocks)
        turn = Message(
            role_of(fields),
            joined_text(blocks, "text"),
            joined_text(blocks, "thinking", "thinking"),
            [
                ToolCall(block["id"], block["name"], block["input"])
                for block in blocks
                if block["type"] == "tool_use"
            ],
            sources=[
                citation
                for block in blocks
                if block["type"] == "text"
                for citation in block.get("citations") or ()
            ],
            native=Native("anthropic", blocks) if special else None,
        )
        if not results:
            return [turn]
        only_text = all(is_text(parts_of(block.get("content"))) for block in results)
        media = None if only_text else Native("anthropic", results)
        answers = Message("tool", tool_results=[*map(_anthropic_result, results)], native=media)
        return [answers, *[turn] * bool(blocks)]


def _anthropic_result(block: dict[str, Any]) -> ToolResult:
    parts = parts_of(block.get("content"))
    return server_result({**block, "content": joined_text(parts, "text") if is_text(parts) else parts})
