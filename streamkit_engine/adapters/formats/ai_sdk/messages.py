"""The AI SDK's `UIMessage` as `Message`s."""

from collections.abc import Iterator
from typing import Any

from ....chunks import Native, ToolResult
from ....messages import Message, ToolCall, ToolStatus
from ....runtime.json import wire_form
from ...calls import error_text
from ..conversation import (
    explaining,
    joined_text,
    parts_of,
    role_of,
)


def parse_ai_sdk_message(message: object) -> list[Message]:
    """An AI SDK `UIMessage`, v4 or later: a message for each step, each followed by its tools' results."""
    with explaining("the message"):
        fields = wire_form(message)
        parts = fields.get("parts") or [
            *(
                {"type": "tool-invocation", "toolInvocation": each}
                for each in fields.get("toolInvocations") or ()
            ),
            {"type": "step-start"},
            {"type": "reasoning", "text": fields.get("reasoning")},
            *parts_of(fields.get("content")),
        ]
        steps: list[list[dict[str, Any]]] = [[]]
        for part in parts:
            if part["type"] == "step-start":
                steps.append([])
            else:
                steps[-1].append(part)
        steps[-1] += [
            {"type": "file", "url": each["url"], "mediaType": each.get("contentType", "")}
            for each in fields.get("experimental_attachments") or ()
        ]
        role = role_of(fields)
        turns = [turn for step in steps for turn in _ai_sdk_step(role, step) if turn != Message(role)]
        return turns or [Message(role)]


def _ai_sdk_step(role: Any, parts: list[dict[str, Any]]) -> Iterator[Message]:
    tools = [part for part in parts if part["type"].startswith("tool-") or part["type"] == "dynamic-tool"]
    calls = [_ai_sdk_call(part) for part in tools]
    sources = [part.get("source", part) for part in parts if part["type"].startswith("source")]
    native = None
    if role == "user" and any(part["type"] == "file" for part in parts):
        content = [_openai_part(part) for part in parts if part["type"] in ("text", "file")]
        native = Native("openai", {"content": content})
    yield Message(
        role,
        joined_text(parts, "text"),
        joined_text(parts, "reasoning") or joined_text(parts, "reasoning", "reasoning"),
        calls,
        sources=[{key: each[key] for key in ("url", "title", "filename") if key in each} for each in sources],
        native=native,
    )
    ended = [
        call for call in calls if call.status in (ToolStatus.SUCCESS, ToolStatus.ERROR) and not call.server
    ]
    if ended:
        yield Message("tool", tool_results=[ToolResult(call.id, call.result, call.error) for call in ended])


def _openai_part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    media = part.get("mediaType") or part.get("mimeType") or ""
    url = part.get("url") or f"data:{media};base64,{part['data']}"
    if media.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": part.get("filename", "file"), "file_data": url}}


def _ai_sdk_call(part: dict[str, Any]) -> ToolCall:
    tool = part.get("toolInvocation", part)
    name, state = tool.get("toolName") or part["type"].removeprefix("tool-"), tool.get("state")
    call = ToolCall(tool["toolCallId"], name, server=bool(tool.get("providerExecuted")))
    if state in ("input-streaming", "partial-call"):
        call.status = ToolStatus.STREAMING
        return call
    call.args = tool.get("input", tool.get("args")) or {}
    if state in ("output-available", "result"):
        call.status, call.result = ToolStatus.SUCCESS, tool.get("output", tool.get("result"))
    elif state in ("output-error", "output-denied"):
        call.status = ToolStatus.ERROR
        call.error = error_text(tool.get("errorText") if state == "output-error" else "the call was denied")
    return call
