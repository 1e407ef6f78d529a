"""Finished messages, as dicts or SDK objects, into `Message`s.

Each parser returns a list, since one of theirs may hold several turns: calls, then their results.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..chunks import Native, ToolResult
from ..errors import ConfigError
from ..messages import Message, ToolCall, ToolStatus
from .anthropic import server_result
from .calls import error_text, new_call_id, parse_arguments
from .values import plain

_ROLES: dict[str, Any] = {
    "developer": "system",
    **{same: same for same in ("system", "user", "assistant", "tool")},
}


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """Make a clear error of a message that lacks a field or has one of the wrong type."""
    try:
        yield
    except KeyError as error:
        raise ConfigError(f"{what} has no {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"{what} cannot be converted: {error}") from None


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


def _joined(parts: list[dict[str, Any]], kind: str, field: str = "text") -> str:
    return "".join(part.get(field) or "" for part in parts if part.get("type") == kind)


def _is_text(parts: list[dict[str, Any]]) -> bool:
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


def parse_openai_message(message: object) -> list[Message]:
    """An OpenAI Chat message."""
    with explaining("the message"):
        fields = plain(message)
        role, parts = role_of(fields), parts_of(fields.get("content"))
        text = _joined(parts, "text") or _joined(parts, "refusal", "refusal") or fields.get("refusal") or ""
        if role == "tool":
            media = None if _is_text(parts) else Native("openai", {"content": parts})
            result = ToolResult(fields["tool_call_id"], parts if media else text)
            return [Message("tool", tool_results=[result], native=media)]
        calls = openai_calls(fields)
        kept = ["reasoning_details", "extra_content", "audio", *["reasoning_content"] * bool(calls)]
        extras = {key: fields[key] for key in kept if fields.get(key)}
        if not _is_text(parts):
            extras["content"] = parts
        for call, given in zip(calls, fields.get("tool_calls") or (), strict=True):
            if given.get("extra_content"):
                extras.setdefault("tool_calls", {})[call.id] = {"extra_content": given["extra_content"]}
        reasoning = fields.get("reasoning_content") or fields.get("reasoning") or ""
        sources = [each["url_citation"] for each in fields.get("annotations") or () if "url_citation" in each]
        native = Native("openai", extras) if extras else None
        return [Message(role, text, reasoning, calls, sources=sources, native=native)]


def parse_anthropic_message(message: object) -> list[Message]:
    """An Anthropic message. A user's `tool_result` blocks become a `tool` message."""
    with explaining("the message"):
        fields = plain(message)
        blocks = parts_of(fields["content"])
        results = [block for block in blocks if block["type"] == "tool_result"]
        blocks = [block for block in blocks if block["type"] != "tool_result"]
        special = any(block["type"] not in ("text", "tool_use") for block in blocks)
        turn = Message(
            role_of(fields),
            _joined(blocks, "text"),
            _joined(blocks, "thinking", "thinking"),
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
        only_text = all(_is_text(parts_of(block.get("content"))) for block in results)
        media = None if only_text else Native("anthropic", results)
        answers = Message("tool", tool_results=[*map(_anthropic_result, results)], native=media)
        return [answers, *[turn] * bool(blocks)]


def _anthropic_result(block: dict[str, Any]) -> ToolResult:
    parts = parts_of(block.get("content"))
    return server_result({**block, "content": _joined(parts, "text") if _is_text(parts) else parts})


def parse_ai_sdk_message(message: object) -> list[Message]:
    """An AI SDK `UIMessage`, v4 or later: a message for each step, each followed by its tools' results."""
    with explaining("the message"):
        fields = plain(message)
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
        _joined(parts, "text"),
        _joined(parts, "reasoning") or _joined(parts, "reasoning", "reasoning"),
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
