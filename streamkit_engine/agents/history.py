"""Make any list of messages one that every provider accepts."""

from collections.abc import Iterable

from ..chunks import ToolResult
from ..messages import Message
from .outcomes import unknown_outcome

_NO_RESULT = unknown_outcome("no result was recorded for this call")
_INTERRUPTED = Message("assistant", "(interrupted)")


def is_empty(message: Message) -> bool:
    return not (message.text.strip() or message.tool_calls)


def sendable(messages: Iterable[Message]) -> list[Message]:
    """No empty assistant turn, no call without a result or result without a call, and alternating roles."""
    given = list(messages)
    sent: list[Message] = []
    for message, following in zip(given, [*given[1:], None], strict=True):
        last_role = sent[-1].role if sent else None
        if message.role == "assistant":
            paused = message.native and following and following.role == "assistant"
            if paused or not is_empty(message):
                sent += _answered(message, following.tool_results if following else [])
        elif message.role == "user" and last_role == "user":
            sent[-1] = Message("user", f"{sent[-1].text}\n\n{message.text}")
        elif message.role != "tool":
            # Self-hosted Mistral models may refuse a user's turn straight after a tool's.
            sent += [_INTERRUPTED, message] if last_role == "tool" else [message]
    return sent


def _answered(message: Message, results: list[ToolResult]) -> list[Message]:
    if not message.tool_calls:
        return [message]
    by_id = {result.id: result for result in results}
    answers = [by_id.get(call.id) or ToolResult(call.id, error=_NO_RESULT) for call in message.tool_calls]
    return [message, Message("tool", tool_results=answers)]
