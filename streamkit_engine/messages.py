"""One finished turn of a conversation, whatever provider it came from or goes to."""

from enum import StrEnum
from typing import Any, Literal

import msgspec

from .chunks import Native, ToolResult

UNKNOWN_OUTCOME = "Outcome unknown"
"""How the error of a call begins if it may or may not have taken effect."""


class ToolStatus(StrEnum):
    """Where a tool call stands. It compares equal to its lower-case name."""

    STREAMING = "streaming"
    """Its arguments are still arriving."""
    PENDING = "pending"
    EXECUTING = "executing"
    SUCCESS = "success"
    ERROR = "error"


class ToolCall(msgspec.Struct, omit_defaults=True, repr_omit_defaults=True):
    """A tool call and what became of it. One whose `args` is None must never be run."""

    id: str
    name: str
    args: Any = None
    status: ToolStatus = ToolStatus.PENDING
    raw_args: str | None = None
    """The arguments as they came, where they do not parse."""
    server: bool = False
    """The provider runs it."""
    kind: str | None = None
    result: Any = None
    error: str | None = None
    elapsed: float | None = None

    @property
    def outcome_unknown(self) -> bool:
        """It was cut short by a crash or a timeout, and may or may not have taken effect."""
        return (self.error or "").startswith(UNKNOWN_OUTCOME)


class Message(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """One turn of a conversation. It can be sent to any provider, whichever it came from."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    tool_results: list[ToolResult] = []
    sources: list[dict[str, Any]] = []
    native: Native | None = None
    """Sent instead of the fields above when the request is in the same format."""
