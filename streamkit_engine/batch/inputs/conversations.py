"""A row's messages: checked, and converted if they are in ShareGPT's shape."""

import re
from typing import Any

from .records import BadRow, shown

_ROLE = re.compile("[a-z_]+")
_SPEAKERS = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
}


def as_messages(messages: Any) -> list[dict[str, Any]]:
    if type(messages) is not list or not messages:
        raise BadRow(f"messages must be a list of at least one message, not {shown(messages)}")
    if _is_turn(messages[0]):
        return as_conversation(messages)
    for number, message in enumerate(messages, 1):
        # Items of the Responses format may have a type instead.
        if type(message) is not dict or type(message.get("role", message.get("type"))) is not str:
            raise BadRow(f"message {number} must be an object with a role, not {shown(message)}")
        if not _ROLE.fullmatch(message.get("role", "user")):
            role = shown(message["role"])
            raise BadRow(f"message {number} has the role {role}; a role is a lower-case word such as user")
        if message.keys() == {"role"}:
            raise BadRow(f"message {number} has no content")
    return messages


def as_conversation(turns: Any) -> list[dict[str, Any]]:
    """A recorded conversation, up to its last user turn. What follows is the reply that is asked for anew."""
    if type(turns) is not list:
        raise BadRow(f"a conversation must be a list of turns, not {shown(turns)}")
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages:
        raise BadRow("the conversation has no turn from a human")
    return messages


def _is_turn(turn: Any) -> bool:
    return type(turn) is dict and "from" in turn and "role" not in turn


def _message(turn: Any, number: int) -> dict[str, Any]:
    who, what = ("from", "value") if _is_turn(turn) else ("role", "content")
    if type(turn) is not dict or type(turn.get(what)) is not str:
        raise BadRow(f"turn {number} must be an object with the texts from and value, not {shown(turn)}")
    role = _SPEAKERS.get(str(turn.get(who)).strip().lower())
    if role is None:
        raise BadRow(f"turn {number} is from {shown(turn.get(who))}, not from human, gpt or system")
    return {"role": role, "content": turn[what]}
