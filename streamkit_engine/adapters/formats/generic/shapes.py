"""The default reading of a generic stream's JSON: our own chunks, and the shapes that gateways send."""

from typing import Any, get_args

import msgspec

from ....chunks import Chunk, Error, Reasoning, Text, ToolCallReady, ToolCallStart, ToolProgress, ToolResult
from ...calls import OpenCall, error_text, new_call_id, parse_arguments
from ...failures import provider_error
from ...values import as_text

KINDS = frozenset(("tool-call", *(kind.__struct_config__.tag for kind in get_args(Chunk))))
_REASON_FIELDS = ("finishReason", "finish_reason", "stopReason", "stop_reason", "done_reason")
_TEXT_FIELDS = ("delta", "text", "content")


def text_in(fields: dict[str, Any]) -> str | None:
    number = None
    for value in map(fields.get, _TEXT_FIELDS):
        if isinstance(value, str):
            return value
        if number is None and isinstance(value, int | float):
            number = as_text(value)
    # In an event of some other type, such as a count of progress, a number is no token.
    return number if fields.get("type") in (None, "text", "reasoning", "token", "delta") else None


def reason_in(fields: dict[str, Any]) -> str | None:
    """The finish reason that an event gives, if any."""
    return next((str(word) for word in map(fields.get, _REASON_FIELDS) if word), None)


def read_typed(kind: str, fields: dict[str, Any], calls: dict[str, OpenCall]) -> list[Chunk]:
    """The chunks for an event whose type is one of `KINDS`. `calls` holds those begun so far."""
    if kind in ("text", "reasoning"):
        if (text := text_in(fields)) is None:
            raise ValueError(f"a {kind} event has no text")
        return [Text(text) if kind == "text" else Reasoning(text)]
    if kind.startswith("tool-") and kind != "tool-progress":
        return _read_tool(kind, fields, calls)
    if kind == "error" and "kind" not in fields and "retryable" not in fields:
        return [Error.of(provider_error(fields))]
    if kind == "logprobs" and "tokens" not in fields:  # not ours
        return []
    if kind == "done" and fields.get("error"):
        return [Error.of(provider_error({"error": fields["error"]}))]
    if kind == "done":
        fields = _as_done(fields)
    if kind == "citation":
        fields = {"sources": [{"url": each} if isinstance(each, str) else each for each in fields["sources"]]}
    if isinstance(fields.get("id"), int):
        fields = {**fields, "id": str(fields["id"])}
    return [msgspec.convert({**fields, "type": kind}, Chunk)]


def _as_done(fields: dict[str, Any]) -> dict[str, Any]:
    """With its reasons where a `Done` has them. They are judged later."""
    word = reason_in(fields)
    if word is None:
        # These may mean anything, so they count only if they name an ending that is known to be worse.
        beside = (fields.get(key) for key in ("raw_finish_reason", "reason", "status"))
        return {**fields, "raw_finish_reason": next((each for each in beside if isinstance(each, str)), None)}
    own_spelling = None if "finish_reason" in fields else word
    return {
        **fields,
        "finish_reason": word,
        "raw_finish_reason": fields.get("raw_finish_reason", own_spelling),
    }


def _read_tool(kind: str, fields: dict[str, Any], calls: dict[str, OpenCall]) -> list[Chunk]:
    given = (fields.get(key) for key in ("callId", "toolCallId", "id"))
    id = next((str(id) for id in given if id not in (None, "")), None) or new_call_id()
    if kind == "tool-result":
        result, error, milliseconds = fields.get("result"), fields.get("error"), fields.get("elapsedMs")
        elapsed = msgspec.convert(
            fields.get("elapsed") if milliseconds is None else milliseconds / 1000, float | None
        )
        if error or fields.get("isError"):
            return [ToolResult(id, result, error_text(error or result), elapsed)]
        return [ToolResult(id, result, None, elapsed)]
    chunks: list[Chunk] = []
    begun = id in calls
    if not begun:
        calls[id] = OpenCall(id, str(fields.get("toolName") or fields.get("name") or ""))
        chunks.append(ToolCallStart(id, calls[id].name, bool(fields.get("server"))))
    call, args = calls[id], fields.get("args")
    if kind == "tool-call-delta":
        call.add(fields.get("argsDelta", fields.get("delta", "")), chunks)
    elif kind == "tool-call-ready" and "name" in fields and "args" in fields:
        chunks.append(msgspec.convert({**fields, "type": kind, "id": id}, ToolCallReady))
    elif kind != "tool-call-start" and args is not None:
        parsed = parse_arguments(args) if isinstance(args, str) else (args, None)
        chunks.append(ToolCallReady(id, call.name, *parsed))
    elif kind == "tool-call-ready" or (kind == "tool-call" and not begun):
        chunks.append(call.ready())
    if fields.get("status") == "running":
        chunks.append(ToolProgress(id))
    return chunks
