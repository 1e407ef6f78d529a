"""Run thousands of LLM streams at once over flaky connections, and finish every one correctly."""

from importlib import import_module
from typing import TYPE_CHECKING

from .chunks import (
    Approval,
    Chunk,
    Citation,
    Diff,
    Done,
    Error,
    Reasoning,
    Rewind,
    Text,
    ToolCallDelta,
    ToolCallReady,
    ToolCallStart,
    ToolProgress,
    ToolResult,
    Usage,
)
from .errors import ConfigError, StreamError, StreamkitError
from .messages import Message, ToolCall, ToolStatus
from .policies import Limits, Retry, Timeouts
from .queue import Budget, Result, Stream, StreamQueue, Update, open_stream
from .resumable import resumable
from .routes import Attempt
from .source import Source
from .state import StreamState
from .status import Status

_LAZY = {  # so that the command starts quickly
    **dict.fromkeys(("Client", "SSEClient"), "providers"),
    **dict.fromkeys(("Agent", "Chat", "ToolContext", "ToolRunner", "tool"), "agents"),
}

if TYPE_CHECKING:
    from .agents import Agent, Chat, ToolContext, ToolRunner, tool
    from .providers import Client, SSEClient
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_LAZY[name]}", __name__), name)


__all__ = [
    "Agent",
    "Approval",
    "Attempt",
    "Budget",
    "Chat",
    "Chunk",
    "Citation",
    "Client",
    "ConfigError",
    "Diff",
    "Done",
    "Error",
    "Limits",
    "Message",
    "Reasoning",
    "Result",
    "Retry",
    "Rewind",
    "SSEClient",
    "Source",
    "Status",
    "Stream",
    "StreamError",
    "StreamQueue",
    "StreamState",
    "StreamkitError",
    "Text",
    "Timeouts",
    "ToolCall",
    "ToolCallDelta",
    "ToolCallReady",
    "ToolCallStart",
    "ToolContext",
    "ToolProgress",
    "ToolResult",
    "ToolRunner",
    "ToolStatus",
    "Update",
    "Usage",
    "open_stream",
    "resumable",
    "tool",
]
