"""A chat as `useChat` sends it, written as messages that every provider accepts. No I/O.

All of it is history, on the browser's word. Each call is followed by a result, and the last message is the
user's, so nothing here is ever taken for a call to run.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from ..adapters.formats.ai_sdk.messages import parse_ai_sdk_message
from ..adapters.formats.openai_chat.messages import to_openai
from ..agents.outcomes import unknown_outcome
from ..chunks import ToolResult
from ..errors import ConfigError
from ..messages import Message, ToolCall, ToolStatus

Part = dict[str, Any]

_CALL_ID = re.compile(r"[\w-]{1,40}", re.ASCII)  # what all providers take
_FILE_URL = re.compile(r"data:|https?://", re.I)
_NO_RESULT = unknown_outcome("no result was recorded for this call")


class UIChatMessage(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    parts: list[Part]


def chat_messages(chat: list[UIChatMessage]) -> list[dict[str, Any]]:
    """Raises `ConfigError` for a chat that cannot be sent."""
    turns: list[Message] = []
    ids: set[str] = set()
    for number, message in enumerate(chat, 1):
        try:
            said = list(_turns(message, ids))
        except ConfigError as error:
            raise ConfigError(f"message {number}: {error}") from None
        turns += said
    if not (chat and chat[-1].role == "user" and said):
        raise ConfigError(
            "the last message must be the user's, with text or a file; "
            "answer an approval at /v1/streams/{message id}/approvals/{approval id}"
        )
    messages: list[dict[str, Any]] = to_openai(turns)["messages"]
    return messages


def _turns(message: UIChatMessage, ids: set[str]) -> Iterator[Message]:
    steps = [step for step in _steps(message) if step]
    for parts in steps:
        turn = parse_ai_sdk_message({"role": message.role, "parts": parts})[0]
        text = "\n\n".join(part["text"] for part in parts if part["type"] == "text")
        calls = [
            _as_history(call, ids) for call in turn.tool_calls if call.status is not ToolStatus.STREAMING
        ]
        # A replayed message has all its text before its calls, though the answer came after their results.
        is_answer = parts is steps[-1] and all(call.status is not ToolStatus.PENDING for call in calls)
        if calls:
            yield Message("assistant", "" if is_answer or not text.strip() else text, tool_calls=calls)
            yield Message("tool", tool_results=[_result(call) for call in calls])
        if (text.strip() or turn.native) and (is_answer or not calls):
            yield Message(message.role, text, native=turn.native)


def _steps(message: UIChatMessage) -> list[list[Part]]:
    """The parts for the model. We send a whole run as one step, so text after a call begins the next."""
    steps: list[list[Part]] = [[]]
    for part in message.parts:
        kind = part.get("type")
        if not isinstance(kind, str) or (kind == "text" and not isinstance(part.get("text"), str)):
            raise ConfigError("each part needs a type, and a text part its text")
        is_tool = kind.startswith("tool-") or kind == "dynamic-tool"
        if is_tool and message.role != "assistant":
            raise ConfigError("only the assistant's messages hold tool parts")
        if kind == "file" and message.role == "user" and not _FILE_URL.match(str(part.get("url"))):
            raise ConfigError("a file's url must begin with data:, https:// or http://")
        follows_tool = steps[-1] and steps[-1][-1]["type"] not in ("text", "file")
        if kind in ("step-start", "text", "reasoning") and follows_tool:
            steps.append([])
        if is_tool or (kind == "text" and part["text"]) or (kind == "file" and message.role == "user"):
            steps[-1].append(part)
    return steps


def _as_history(call: ToolCall, ids: set[str]) -> ToolCall:
    """Ids are unique only within a turn. And we told the client that the provider ran it, to keep it off."""
    id, number = str(call.id), len(ids)
    while id in ids or not _CALL_ID.fullmatch(id):
        id, number = f"earlier_call_{number}", number + 1
    ids.add(id)
    return replace(call, id=id, server=False)


def _result(call: ToolCall) -> ToolResult:
    return ToolResult(call.id, call.result, _NO_RESULT if call.status is ToolStatus.PENDING else call.error)
